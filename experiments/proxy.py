"""Table 2 of Exogenous Matching: proposals on original models, and on proxies fitted to their data.

python -m experiments.proxy
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

import cfjax
from cfjax import exom
from cfjax.exom.processes import Process
from cfjax.scm import SCM, Box
from experiments._baselines import reference
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._studies import proposals, proxies
from experiments._studies.proposals import TOLERANCE, Run
from experiments._studies.proxies import EFFECTS

_DENSITY_MODEL, _EFFECT_MODEL = "simpson_nlin", "fairness"
_OWN_DRAWS = 2**22  # for a proxy's own effects
_PAPER = {
    ("rs", "original"): (0.89, 1, 1, 0.01, 0.01, 0.01, 0.01),
    ("rs", "proxy"): (0.90, 1, 1, 0.01, 0.01, 0.01, 0.01),
    ("exom_maf", "original"): (0.00, 0.02, 0.01, 0.04, 0.06, 0.04, 0.06),
    ("exom_maf", "proxy"): (0.01, 0.40, 0.61, 0.01, 0.01, 0.01, 0.01),
    ("exom_nice", "original"): (0.00, 0.02, 0.01, 0.01, 0.01, 0.01, 0.01),
    ("exom_nice", "proxy"): (0.01, 0.40, 0.61, 0.01, 0.01, 0.01, 0.01),
}
SUMMARY = output.Summary(("query", "model", "method"), ("measured", "true_error"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    method: tuple[str, ...] = flag(
        ("rs", "exom_maf", "exom_nice", "cfjax"),
        "The methods.",
        ["rs", *proposals.PUBLISHED, "cfjax"],
    )
    worlds: tuple[int, ...] = flag((1, 3, 5), "The numbers of worlds.", minimum=1)
    effect: tuple[str, ...] = flag(EFFECTS, "The effects.", EFFECTS)
    training: str = flag("auto", "How proxies are trained.", ["auto", "adversarial"])
    rows: int = flag(32_768, "The rows that a proxy is fitted to.", minimum=50)
    proxies: int = flag(1, "The number of proxies of each model. The paper has 5.", minimum=1)
    seeds: int = flag(1, "The runs of each method on each model. The paper has 5.", minimum=1)
    steps: int = flag(2000, "Each proposal's training steps.", minimum=1)
    events: int = flag(1024, "The number of events.", minimum=2)
    draws: int = flag(1000, "The draws for each event.", minimum=2)
    effect_draws: int = flag(10_000, "The draws for each term of an effect.", minimum=2)
    repeats: int = flag(10, "The estimates of each effect.", minimum=1)
    out: str = flag("results/proxy", "The folder to write to.")


@functools.cache
def _model(settings: Settings, name: str, proxy: int | None) -> SCM:
    """The original model, or its proxy of that number."""
    if proxy is None:
        return cfjax.scm.benchmark(name)
    return proxies.fit(proxy, _model(settings, name, None), settings.rows, settings.training)


@functools.cache
def _events(worlds: int, count: int) -> tuple[Box, np.ndarray]:
    """Events and their true probabilities. They come from the original model, as in the paper."""
    model, process = cfjax.scm.benchmark(_DENSITY_MODEL), exom.Bernoulli(worlds)
    boxes = jax.device_get(exom.sample_boxes(jax.random.key(0), model, process, count, TOLERANCE))
    return boxes, reference.reference(jax.random.key(2), _DENSITY_MODEL, boxes, 2**14)[0]


def _train(settings: Settings, run: Run, model: SCM, process: Process) -> exom.Proposal:
    key = jax.random.fold_in(jax.random.key(1), run.seed)
    return proposals.train(key, run, model, process, settings.steps, minutes=10)


def _densities(settings: Settings, run: Run, model: SCM) -> Iterator[dict]:
    boxes, truth = _events(run.worlds, settings.events)
    key = jax.random.fold_in(jax.random.key(3), run.seed)
    if run.method == "rs":
        found = reference.rejection(key, model, boxes, settings.draws)
    else:
        proposal = _train(settings, run, model, exom.Bernoulli(run.worlds))
        found = proposals.answer(key, run, model, proposal, boxes, settings.draws)[0]
    yield {
        "query": f"K={run.worlds}",
        "measured": np.mean(~(found.hit_rate > 0)),
        "true_error": np.nanmedian(abs(found.value[truth > 0] / truth[truth > 0] - 1)),
    }


def _effects(settings: Settings, run: Run, model: SCM) -> Iterator[dict]:
    original, key, proposal = _model(settings, _EFFECT_MODEL, None), jax.random.key(4), None
    for effect in settings.effect:
        terms, exact = proxies.terms(model, effect), proxies.terms(original, effect)
        own = truth = reference.reference(key, _EFFECT_MODEL, exact, 0)[0]
        if model is not original:
            own = reference.rejection(key, model, terms, _OWN_DRAWS).value
        if run.method != "rs" and not (run.method == "cfjax" and proposal):  # ours serves them all
            proposal = _train(settings, run, model, exom.Effect(effect))  # type: ignore[arg-type]
        estimates = proxies.combine(effect, _terms(settings, run, model, proposal, terms))
        kept = estimates[abs(estimates) <= 1]
        errors = [abs(kept - proxies.combine(effect, x)) for x in (own, truth)]
        yield {
            "query": effect,
            "measured": pd.Series(errors[0]).mean(),
            "true_error": pd.Series(errors[1]).mean(),
            "discarded": len(estimates) - len(kept),
        }


def _terms(
    settings: Settings, run: Run, model: SCM, proposal: exom.Proposal | None, terms: Box
) -> np.ndarray:
    """Estimates of shape (repeats, terms), each from fresh draws."""
    key, draws = jax.random.fold_in(jax.random.key(5), run.seed), settings.effect_draws
    boxes = Box(*(np.concatenate([x] * settings.repeats) for x in terms))
    if proposal is None:
        keys = jax.random.split(key, len(boxes.low))
        each = (Box(*(x[None] for x in row)) for row in zip(*boxes, strict=True))
        found = [
            reference.rejection(k, model, x, draws).value for k, x in zip(keys, each, strict=True)
        ]
    else:
        found = proposals.answer(key, run, model, proposal, boxes, draws)[0].value  # type: ignore[assignment]
    return np.reshape(found, (settings.repeats, -1))


def _show(results: pd.DataFrame, column: str) -> str:
    table = results.pivot_table(column, ["method", "model"], "query", sort=False, dropna=False)
    return table.rename_axis(columns=None).to_string(float_format="{:.3f}".format)


def main(settings: Settings) -> None:
    """Writes `results.csv` and `settings.json`, and prints the tables."""

    def step(case: tuple[str, int], proxy: int | None, method: str, seed: int) -> pd.DataFrame:
        run, start = Run(*case, method, seed, "mb1", "attn"), time.perf_counter()
        measure = _densities if run.scm == _DENSITY_MODEL else _effects
        records = list(measure(settings, run, _model(settings, run.scm, proxy)))
        name = {"model": "original" if proxy is None else "proxy", "proxy": proxy or 0}
        name |= {"method": method, "seed": seed}
        seconds = {"seconds": (time.perf_counter() - start) / len(records)}
        return pd.DataFrame(name | record | seconds for record in records)

    cases = [*((_DENSITY_MODEL, worlds) for worlds in settings.worlds), (_EFFECT_MODEL, 3)]
    proxies, seeds = (None, *range(settings.proxies)), range(settings.seeds)
    with start(settings, settings.out) as job:
        results = job.table(step, itertools.product(cases, proxies, settings.method, seeds))
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, settings, {})
        paper = pd.DataFrame(_PAPER, ["K=1", "K=3", "K=5", *EFFECTS]).T
        print(
            f"K: the share of {_DENSITY_MODEL}'s events with no hit. Effects: the mean absolute "
            f"error on {_EFFECT_MODEL}, against that model's or proxy's own value, less the "
            f"{results['discarded'].sum():.0f} estimates outside [-1, 1].\n"
            f"{_show(results, 'measured')}\n\nAs published:\n{paper.to_string()}\n\n"
            "Against the true model. K: the median relative error. Effects: as above."
            f"\n{_show(results, 'true_error')}\n\n"
            f"Budget: {settings.proxies} proxies × {settings.seeds} seeds (the paper has 5 × 5), "
            f"{settings.rows:,} rows, {settings.steps:,} steps a proposal, {settings.events:,} "
            f"events of {settings.draws:,} draws, {settings.repeats} repeats of "
            f"{settings.effect_draws:,} draws a term; {results['seconds'].sum():,.0f} s."
        )


if __name__ == "__main__":
    flags.run(main, Settings)
