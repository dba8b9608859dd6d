"""ILD and the CVAE turn handwritten digits, with convolutional networks of the user's own.

python -m experiments.digits
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from cfjax import generators
from cfjax.generators import Generator
from cfjax.nn import Training
from cfjax.tables import Layout
from experiments._common import flags, output
from experiments._common.flags import flag
from experiments._common.job import Tables, start

Move = Callable[[np.ndarray, np.ndarray], np.ndarray]  # rows and groups, to (rows, groups, pixels)

ANGLES, _SIDE, _LATENTS, _TRAINED, _DRAWS, _SHOWN = (0, 15, 30, 45, 60), 16, 12, 1_400, 8, 3
_NOTHING, _MEAN, _TIE = "doing nothing", "the mean picture", 0.8
SUMMARY = output.Summary(("classifier", "generator"), ("squared_error", "te", "error"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    sparsity: int = flag(5, "ILD's latent mechanisms that the angle may change.", minimum=1)
    epochs: int = flag(30, "Of 100 steps each.", minimum=1)
    seeds: int = flag(3, "Random splits and fits.", minimum=1)
    out: str = flag("results/digits", "The folder to write to.")


class Encoder(nn.Module):
    """From pixels, and for the CVAE the group, to the latents' means and log-variances."""

    @nn.compact
    def __call__(self, x: jax.Array, *group: jax.Array) -> jax.Array:
        h = x.reshape(*x.shape[:-1], _SIDE, _SIDE, 1)
        for width in (12, 24):
            h = nn.silu(nn.Conv(width, (3, 3), strides=2)(h))
        h = jnp.concatenate([h.reshape(*x.shape[:-1], -1), *group], axis=-1)
        return nn.Dense(2 * _LATENTS)(nn.silu(nn.Dense(64)(h)))


class Decoder(nn.Module):
    """From latents, and for the CVAE the group, to pixels between 0 and 1."""

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        h = jnp.concatenate(inputs, axis=-1)
        for width in (64, 128):
            h = nn.silu(nn.Dense(width)(h))
        return nn.sigmoid(nn.Dense(_SIDE**2)(h))


def rotated_digits() -> tuple[np.ndarray, np.ndarray]:
    """The scikit-learn digits, of shape (digits, angles, pixels), and their labels."""
    digits = load_digits()
    images = np.pad(
        ndimage.zoom(digits.images / 16, (1, 1.5, 1.5), order=1), [(0, 0), (2, 2), (2, 2)]
    )
    turned = [ndimage.rotate(images, angle, (1, 2), reshape=False, order=1) for angle in ANGLES]
    return np.stack(turned, axis=1, dtype=np.float32).reshape(
        len(images), len(ANGLES), -1
    ), digits.target


def _generators(run: Settings) -> dict[str, Generator]:
    training = Training(epochs=run.epochs, batch_size=128, learning_rate=3e-3, keep_best=False)
    # What the decoder misses of a digit would not turn with it, so the residual is dropped.
    shared: dict = {
        "latent_size": _LATENTS,
        "residual": "dropped",
        "scale": 0.4,
        "training": training,
    }
    shared |= {"encoder": Encoder(), "decoder": Decoder()}
    rows = Layout.continuous(_SIDE**2), len(ANGLES)
    return {
        "CVAE": generators.CVAE(*rows, **shared),
        "ILD": generators.ILDVAE(*rows, sparsity=run.sparsity, **shared),
    }


def _fit(name: str, seed: int, generator: Generator | None, x: np.ndarray, a: np.ndarray) -> Move:
    if name == _MEAN:
        means = np.stack([x[a == group].mean(axis=0) for group in range(len(ANGLES))])
        return lambda rows, _: np.broadcast_to(means, (len(rows), *means.shape))
    if generator is None:
        return lambda rows, _: rows[:, None].repeat(len(ANGLES), axis=1)
    params = generators.fit(key := jax.random.key(seed), generator, x, a)

    def move(rows: np.ndarray, own: np.ndarray) -> np.ndarray:
        found = generators.counterfactuals(key, generator, params, rows, own, draws=_DRAWS)
        return np.asarray(found.worlds.mean(axis=1))

    return move


def _trial(name: str, seed: int, generator: Generator | None) -> Tables:
    """The generator sees each training digit at one random angle, and with no label."""
    (worlds, y), rng = rotated_digits(), np.random.default_rng(seed)
    a = rng.integers(len(ANGLES), size=len(y))
    train, test = np.split(rng.permutation(len(y)), [_TRAINED])
    move = _fit(name, seed, generator, worlds[train, a[train]], a[train])
    # By each digit's true picture at each angle: what it would be at every angle.
    moved = np.stack([move(worlds[test, g], np.full(len(test), g)) for g in range(len(ANGLES))], 1)
    own, others = (np.arange(len(test)), a[test]), np.arange(len(ANGLES)) != a[test, None]
    squared_error, records = np.mean((moved[own] - worlds[test])[others] ** 2), []
    tied = np.where(rng.random(len(y)) < _TIE, y % len(ANGLES), a)
    for classifier, angles in {"angle tied to digit": tied, "random angles": a}.items():
        model = LogisticRegression(max_iter=1000).fit(worlds[train, angles[train]], y[train])
        values = model.predict_proba(moved.reshape(-1, _SIDE**2)).reshape(*moved.shape[:-1], -1)
        fair = values.mean(axis=2)  # PCF, since the angles are equally likely
        figures = {
            "squared_error": squared_error,
            "te": np.mean(abs(fair - fair[own][:, None]).sum(axis=-1)[others]) / 2,
            "error": np.mean(fair[own].argmax(axis=1) != y[test]),
        }
        records.append({"classifier": classifier, "generator": name, "seed": seed} | figures)
    shown = test[np.sort(np.unique(y[test], return_index=True)[1])[:_SHOWN]]
    pictures = np.stack([worlds[shown], move(worlds[shown, 0], np.zeros(_SHOWN, int))])
    return {
        "results": pd.DataFrame(records),
        "pixels": pd.DataFrame({"generator": name, "seed": seed, "value": pictures.ravel()}),
    }


def _plot(path: Path, pixels: pd.DataFrame) -> None:
    first = pixels[(pixels["seed"] == 0) & ~pixels["generator"].isin([_NOTHING, _MEAN])]
    each = {
        name: own.to_numpy().reshape(2, _SHOWN, len(ANGLES), _SIDE, _SIDE)
        for name, own in first.groupby("generator")["value"]
    }
    rows = {"truth": each["ILD"][0]} | {name: own[1] for name, own in each.items()}
    figure = Figure(figsize=(10, 2.45), dpi=110, layout="constrained")
    figure.suptitle("Unseen digits, given at 0°, as they would be at other angles")
    for digit, ax in enumerate(figure.subplots(1, _SHOWN)):
        ax.imshow(
            np.vstack([np.hstack(own[digit]) for own in rows.values()]),
            cmap="gray_r",
            vmin=0,
            vmax=1,
        )
        ax.set_xticks(_SIDE * (np.arange(len(ANGLES)) + 0.5), [f"{angle}°" for angle in ANGLES])
        ax.set_yticks(
            _SIDE * (np.arange(len(rows)) + 0.5), [*rows] if not digit else [""] * len(rows)
        )
        ax.tick_params(length=0)
    figure.savefig(path)


def main(run: Settings) -> None:
    """Writes `results.csv`, `digits.png` and `settings.json`."""
    models = _generators(run)

    def trial(name: str, seed: int) -> Tables:
        return _trial(name, seed, models.get(name))

    with start(run, run.out) as job:
        names = _NOTHING, _MEAN, *models
        found = job.tables(trial, [(name, seed) for name in names for seed in range(run.seeds)])
        found["results"] = found["results"].sort_values("classifier", kind="stable")
        print(f"\n{output.summary(found['results'], SUMMARY.by, SUMMARY.metrics)}")
        found["results"].to_csv(job.folder / "results.csv", index=False)
        _plot(job.folder / "digits.png", found["pixels"])
        output.write_settings(job.folder, run, dict(models))


if __name__ == "__main__":
    flags.run(main, Settings)
