"""ILD's counterfactual error against sparsity and variant, on its authors' benchmark.

python -m experiments.ild
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from cfjax import datasets, fairness, generators
from cfjax.generators import Counterfactuals, Generator
from cfjax.generators.ild_flow import Mixing
from cfjax.generators.mechanisms import Variant
from cfjax.nn import DivergenceError, Training
from cfjax.tables import Layout
from experiments._common import flags, output, plots
from experiments._common.flags import flag
from experiments._common.job import start

_HELD_OUT = 1000  # rows of each group for validation, and as many for the test
_PAPER = Training(epochs=500, batch_size=500, learning_rate=1e-3, momentum=0.5, decay=False)
SUMMARY = output.Summary(("model", "sparsity", "variant"), ("error",))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    variant: tuple[Variant, ...] = flag(get_args(Variant), "The variants.", get_args(Variant))
    sparsity: tuple[int, ...] = flag(
        None, "Mechanisms that may differ. By default 1 to 4.", minimum=1
    )
    model: str = flag(
        None,
        "The flow's mixing, or the VAE. By default smooth, or leaky_relu with --settings=paper.",
        [*get_args(Mixing), "vae"],
    )
    settings: str = flag("ours", "How the models are started and trained.", ["ours", "paper"])
    size: int = flag(6, "The number of latent nodes, and of columns.", minimum=2)
    groups: int = flag(3, "The number of groups.", minimum=2)
    intervened: tuple[int, ...] = flag(
        None, "The nodes that truly differ, counted from 0. By default the last two.", minimum=0
    )
    rows: int = flag(100_000, "Training rows in each group.", minimum=2)
    seeds: int = flag(10, "The number of random models.", minimum=1)
    out: str = flag("results/ild", "The folder to write to.")


def _generator(run: Settings, variant: Variant, sparsity: int) -> Generator:
    paper, layout = run.settings == "paper", Layout.continuous(run.size)
    options: dict[str, Any] = {"variant": variant, "sparsity": sparsity}
    if paper:
        options.update(training=_PAPER)
    if run.model != "vae":
        options.update(mixing=run.model, precondition=not paper)
        return generators.ILDFlow(layout, run.groups, **options)
    if paper:
        options.update(hidden=(10, 6), residual="dropped", scale=0.5**0.5)
    return generators.ILDVAE(layout, run.groups, latent_size=run.size, **options)


@functools.partial(jax.jit, static_argnums=0)
def _simulate(run: Settings, keys: jax.Array) -> list[Counterfactuals]:
    """The training, validation and test rows of one random model for each key."""
    draw = functools.partial(
        datasets.ild_benchmark,
        size=run.size,
        num_groups=run.groups,
        intervened=run.intervened,
        rows_per_group=run.rows + 2 * _HELD_OUT,
    )
    edges = run.groups * np.cumsum([run.rows, _HELD_OUT])
    parts = (jnp.split(array, edges, axis=1) for array in jax.lax.map(draw, keys))
    return [Counterfactuals(*part) for part in zip(*parts, strict=True)]


def _errors(
    keys: jax.Array, generator: Generator, data: list[Counterfactuals], label: str
) -> np.ndarray:
    train, held_out, test = data
    params = generators.fit(
        keys, generator, train.x, train.a, validation=(held_out.x, held_out.a), progress=label
    )

    def error(key: jax.Array, params: object, truth: Counterfactuals) -> jax.Array:
        rows = generators.counterfactuals(key, generator, params, truth.x, truth.a)
        return fairness.counterfactual_error(rows, truth).value

    errors = np.asarray(jax.jit(jax.vmap(error))(keys, params, test))
    if not np.isfinite(errors).all():
        raise DivergenceError(f"{label} gave counterfactuals that are not finite")
    return errors


def _plot(path: Path, results: pd.DataFrame, run: Settings) -> None:
    title = f"ILD ({run.model}), true sparsity {len(run.intervened)}: mean ± standard error"
    figure, (ax,) = plots.panels(title, 1, 1)
    for colour, (name, runs) in zip(plots.COLOURS, results.groupby("variant"), strict=False):
        if name in ("dense", "shift"):  # these have no sparsity to vary
            mean, spread = runs["error"].mean(), runs["error"].sem() if len(runs) > 1 else 0
            ax.axhline(mean, color=colour, linestyle="--", label=name)
            ax.axhspan(mean - spread, mean + spread, color=colour, alpha=0.12, linewidth=0)
        else:
            errors = runs.groupby("sparsity")["error"]
            mean, spread = errors.mean(), errors.sem().fillna(0)
            ax.errorbar(mean.index, mean, spread, color=colour, marker="o", capsize=3, label=name)
    ax.set(xlabel="sparsity of the model", ylabel="squared counterfactual error")
    ax.set(xticks=run.sparsity, ylim=(0, None))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


def main(settings: Settings) -> None:
    """Writes `results.csv`, `error_vs_sparsity.png` and `settings.json`."""
    run = dataclasses.replace(
        settings,
        model=settings.model or ("leaky_relu" if settings.settings == "paper" else "smooth"),
        sparsity=settings.sparsity or tuple(range(1, min(settings.size, 4) + 1)),
        intervened=settings.intervened or (settings.size - 2, settings.size - 1),
    )
    models = {("shift", 0): generators.make("shift", Layout.continuous(run.size), run.groups)}
    for variant in run.variant:
        for sparsity in (run.size,) if variant == "dense" else run.sparsity:
            models[variant, sparsity] = _generator(run, variant, sparsity)
    data_keys, fit_keys = (jax.random.split(jax.random.key(i), run.seeds) for i in (0, 1))
    with start(run, run.out) as job:
        data = _simulate(run, data_keys)

        def score(variant: str, sparsity: int) -> pd.DataFrame:
            errors = _errors(fit_keys, models[variant, sparsity], data, f"{variant} {sparsity}")
            names = {"model": run.model, "variant": variant, "sparsity": sparsity}
            return pd.DataFrame(names | {"seed": range(run.seeds), "error": errors})

        results = job.table(score, models, together=True)
        print(f"\n{output.summary(results, ['variant', 'sparsity'], ['error'])}")
        medians = results.groupby(["variant", "sparsity"], sort=False)["error"].median()
        print(f"\nMedians, since a few bad fits decide the means:\n{medians.round(4).to_string()}")
        results.to_csv(job.folder / "results.csv", index=False)
        _plot(job.folder / "error_vs_sparsity.png", results, run)
        output.write_settings(job.folder, run, {f"{n} {k}": m for (n, k), m in models.items()})


if __name__ == "__main__":
    flags.run(main, Settings)
