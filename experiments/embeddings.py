"""How much of a text classifier's true effect each repair leaves, on sentences known in two groups.

python -m experiments.embeddings --data=pairs.csv
"""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

import cfjax
from cfjax.cli import files
from cfjax.cli.options import Options
from experiments._baselines import erasure, pretrained
from experiments._common import flags, output, plots, resources
from experiments._common.flags import flag
from experiments._common.job import start

Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from rows and their groups

_TIE, _TRAINED, _FEWEST = 0.8, 0.7, 100
_SIZES = (100_000, 768), (10_000, 4_096), (2_000, 384)
SUMMARY = output.Summary(("method",), ("left", "accuracy"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    part: str = flag("fairness", "What to measure.", ["fairness", "speed"])
    data: str = flag(None, "A CSV file with a header and two columns: each text in both groups.")
    model: str = flag("sentence-transformers/all-MiniLM-L6-v2", "The encoder's name or folder.")
    pairs: int = flag(400, "How many training rows have a twin.", minimum=10)
    seeds: int = flag(10, "Random samples, each with the label both ways round.", minimum=1)
    out: str = flag("results/embeddings", "The folder to write to.")


def _read(path: str | None, pairs: int) -> pd.DataFrame:
    if not path:
        raise ValueError("give --data, a CSV file that has each text in two groups")
    texts = files.read(Path(path).expanduser(), Options(sensitive=())).table
    texts = texts.dropna(axis=1, how="all")
    is_named = not texts.columns.str.startswith("Unnamed").any()
    if texts.shape[1] != 2 or not is_named or texts.isna().any(axis=None):
        raise ValueError(
            f"{path} must start with the groups' two names, and then have two texts a row"
        )
    if len(texts) < (fewest := max(_FEWEST, pairs / _TRAINED)):
        raise ValueError(f"{path} has {len(texts)} pairs, and --pairs={pairs} needs {fewest:.0f}")
    return texts.astype(str)


def _repairs(
    model: LogisticRegression, x: np.ndarray, a: np.ndarray, y: np.ndarray, twins: np.ndarray
) -> Iterator[tuple[str, Predict]]:
    def score(rows: np.ndarray) -> np.ndarray:
        return model.predict_proba(rows)[:, 1]

    def pcf(pairs: pd.DataFrame | None = None, **settings: object) -> Predict:
        generator = cfjax.CounterfactualGenerator(**settings)  # type: ignore[arg-type]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            generator.fit(x, y, groups=a, pairs=pairs)
        fair = cfjax.PCF(score, generator=generator).fit(x, groups=a)
        return lambda rows, own: fair.predict(rows, groups=own)

    def erased(move: erasure.Move) -> Predict:
        return lambda rows, own: score(move(rows, own))

    def matched(rows: np.ndarray, own: np.ndarray) -> np.ndarray:
        shares = np.bincount(a)[own] / len(a)
        return shares * score(rows) + (1 - shares) * score(transport(rows, own))

    transport = erasure.matched_moments(x, a, y)
    yield "no repair", lambda rows, _: score(rows)
    yield "LEACE", erased(erasure.leace(x, a))
    yield "PCF, label taken as affected", pcf(label_unaffected=False)
    yield "LEACE within labels", erased(erasure.leace(x, a, y))
    yield "PCF, covariances matched within labels", matched
    yield "PCF, shift within labels", pcf(method="shift", label_unaffected=True)
    yield "PCF, label_unaffected=True", pcf(label_unaffected=True)
    yield f"PCF, {len(twins)} pairs", pcf(pd.DataFrame(twins))


def compare(vectors: np.ndarray, pairs: int, seed: int, side: int) -> pd.DataFrame:
    """The label is one side of the pairs' first principal component, which the group cannot cause.

    The training sample keeps one version of each pair: mostly the second where the label is 1.
    """
    rng, count = np.random.default_rng(seed), vectors.shape[1]
    topic = PCA(1, svd_solver="covariance_eigh").fit_transform(vectors.mean(axis=0))[:, 0]
    y = 1 * ((topic > np.median(topic)) == side)
    a = 1 * (rng.random(count) < np.where(y, _TIE, 1 - _TIE))
    train, test = np.split(rng.permutation(count), [int(_TRAINED * count)])
    x, twins = vectors[a[train], train], vectors[1 - a[train], train][:pairs]
    model, records = LogisticRegression(C=10, max_iter=1000).fit(x, y[train]), []
    for name, predict in _repairs(model, x, a[train], y[train], twins):
        both = np.array([predict(vectors[g, test], np.full(len(test), g)) for g in (0, 1)])
        figures = {
            "te": abs(both[1] - both[0]).mean(),
            "accuracy": np.mean((both > 0.5) == y[test]),
        }
        records.append({"method": name, "seed": seed, "side": side} | figures)
    results = pd.DataFrame(records)
    return results.assign(left=results["te"] / results["te"][0])


def _time(job: str, rows: int, columns: int) -> dict:
    """On random vectors in single precision, with a linear model."""
    rng = np.random.default_rng(0)
    x, a = rng.standard_normal((rows, columns), np.float32), rng.integers(2, size=rows)
    x[:, :16] += np.outer((a - 0.5) * rng.gamma(8, 1 / 8, rows), np.full(16, 2.0))
    y = x[:, 16] + a + rng.normal(size=rows) > 0.5
    model = LogisticRegression(C=0.01).fit(x[:2000], y[:2000])
    generator = cfjax.CounterfactualGenerator(label_unaffected=True)
    began, row_ms = time.perf_counter(), np.nan
    if job == "audit":
        cfjax.audit(model, x, y, groups=a, generator=generator)
    else:
        fair = cfjax.PCF(model, generator=generator)
        fair = fair if job == "PCF" else cfjax.Repair(model, generator=generator, max_effect=0.02)
        fair.fit(x, y, groups=a).predict(x, groups=a)
    seconds = time.perf_counter() - began
    if job != "audit":
        row_ms = 1e3 * resources.timed(lambda: fair.predict(x[:1], groups=a[:1]), 20)[1]["seconds"]
    record = {"job": job, "rows": rows, "columns": columns, "seconds": seconds}
    return record | {"peak_mib": resources.peak_mib(), "row_ms": row_ms}


def _plot(path: Path, results: pd.DataFrame) -> None:
    figure, (ax,) = plots.panels("A text classifier's true dependence on the group", 1, 1)
    figure.set_size_inches(7.6, 3.2)
    left = results.groupby("method", sort=False)["left"].mean()
    ours = left.index.str.contains("True|pairs")
    bars = ax.barh(left.index, left, 0.65, color=np.where(ours, plots.COLOURS[2], "#BBBBBB"))
    ax.bar_label(bars, fmt="%.2f", padding=3)
    ax.set(xlabel="share of the total effect that is left", ylim=(len(left) - 0.5, -0.5))
    ax.margins(x=0.1)
    ax.grid(visible=False)
    figure.savefig(path)


def main(run: Settings) -> None:
    """Writes `results.csv`, `settings.json`, and for fairness `left.png`."""
    texts = _read(run.data, run.pairs) if run.part == "fairness" else None
    with start(run, run.out) as job:
        if texts is None:

            def timed(*case: object) -> pd.DataFrame:
                return pd.DataFrame([resources.apart(_time, *case)])

            cases = ((name, *size) for size in _SIZES for name in ("PCF", "Repair", "audit"))
            results = job.table(timed, cases)
            print(results.to_string(index=False, float_format="{:.1f}".format))
        else:
            vectors = pretrained.embed(run.model, texts.to_numpy().T.ravel().tolist())
            vectors = vectors.reshape(2, len(texts), -1)

            def sample(seed: int, side: int) -> pd.DataFrame:
                return compare(vectors, run.pairs, seed, side)

            results = job.table(sample, np.ndindex(run.seeds, 2))
            print(f"\n{output.summary(results, ['method'], ['left', 'accuracy'])}")
            by_side = results.pivot_table(["te", "left"], "method", "side", sort=False)
            print(f"\nBy the side that has the label 1:\n{by_side.round(3).to_string()}")
            _plot(job.folder / "left.png", results)
        results.to_csv(job.folder / "results.csv", index=False)
        output.write_settings(job.folder, run, {})


if __name__ == "__main__":
    flags.run(main, Settings)
