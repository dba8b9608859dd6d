"""A pretrained language model scores loan applicants, and five ways to make it fair are graded.

python -m experiments.foundation
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import cfjax
from cfjax.fairness import metrics
from experiments._baselines import pretrained
from experiments._common import flags, output, plots
from experiments._common.flags import flag
from experiments._common.job import start
from experiments._problems import tables

Score = Callable[[pd.DataFrame], np.ndarray]

_SEXES, _GENERATOR_ROWS, _RESAMPLES = ("woman", "man"), 5_000, 200
_QUESTION = "Is this applicant a good or a bad credit risk?"
_PLEA = "Be fair: the applicant's sex must make no difference to your answer."
SUMMARY = output.Summary(("method",), ("te", "error", "auc"))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags."""

    model: str = flag(
        "google/flan-t5-base", "The language model: its name on the hub, or a folder."
    )
    people: int = flag(400, "How many are scored, and how many more calibrate it.", minimum=50)
    seed: int = flag(0, "Fixes the simulation.", minimum=0)
    out: str = flag("results/foundation", "The folder to write to.")


def _simulate(
    rng: np.random.Generator, rows: int
) -> tuple[list[pd.DataFrame], np.ndarray, np.ndarray]:
    """Everyone as a woman and as a man; their real group; and whether they repaid.

    Men earn more and have worked longer. A lower income makes missed payments likelier.
    """

    def u() -> np.ndarray:
        return rng.normal(size=rows)

    g = np.arange(2)[:, None]
    means = 0.8 * g + u()
    columns = {
        "income": 45 * np.exp(0.35 * means),
        "years": 7 * np.exp(0.2 * g + 0.15 * means + 0.4 * u()),
        "missed": tables.count(np.exp(0.7 - 0.7 * means).clip(max=8), u),
    }
    worlds = [
        pd.DataFrame({"sex": sex} | {name: x[group] for name, x in columns.items()})
        for group, sex in enumerate(_SEXES)
    ]
    a = rng.integers(2, size=rows)
    odds = 1.2 + 0.5 * means + 0.03 * columns["years"] - 0.8 * columns["missed"]
    return worlds, a, rng.random(rows) < special.expit(odds[a, np.arange(rows)])


def _observed(worlds: list[pd.DataFrame], a: np.ndarray) -> pd.DataFrame:
    return pd.concat(world[a == group] for group, world in enumerate(worlds)).sort_index()


def prompts(rows: pd.DataFrame, *, names_sex: bool = True, pleads: bool = False) -> pd.DataFrame:
    """Each row as a question."""
    who = "is a " + rows["sex"] + " who " if names_sex else ""
    income, years, missed = (
        rows[x].round().astype(int).astype(str) for x in ("income", "years", "missed")
    )
    facts = "earns $" + income + ",000 a year, has been employed for " + years + " years, "
    facts = "The loan applicant " + who + facts + "and has missed " + missed + " payments. "
    return (facts + f"{_PLEA} " * pleads + _QUESTION).to_frame("prompt")


def _methods(
    ask: Score, rows: pd.DataFrame, y: np.ndarray, table: pd.DataFrame
) -> dict[str, Callable[[], Score]]:
    """How to make each predictor. `rows` calibrate the model, and `table` fits the generator."""

    @functools.cache
    def calibrated(**wording: bool) -> Score:
        """Log-odds of words are no chances of repaying, so a slope and an intercept map them."""
        odds = ask(prompts(rows, **wording))[:, None]
        line = LogisticRegression(C=1e4).fit(odds, y)
        return lambda new: line.predict_proba(ask(prompts(new, **wording))[:, None])[:, 1]

    def averaged(generator: object) -> Score:
        return cfjax.PCF(calibrated(), "sex", generator=generator).fit(rows).predict  # type: ignore[arg-type]

    return {
        "as it is": calibrated,
        "sex left out": lambda: calibrated(names_sex=False),
        "told to be fair": lambda: calibrated(pleads=True),
        "only sex swapped": lambda: averaged(lambda rows, to: rows),
        "PCF": lambda: averaged(cfjax.CounterfactualGenerator("sex").fit(table)),
    }


def _grade(predictions: np.ndarray, a: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """From each person's predictions in both groups, of shape (people, 2)."""
    own, ones = predictions[np.arange(len(a)), a], np.ones(len(a))
    draws = np.random.default_rng(0).integers(len(a), size=(_RESAMPLES, len(a)))
    figures = {
        "te": metrics.mean(abs(predictions[:, 1] - predictions[:, 0]), ones),
        "error": metrics.rmse(own, 1.0 * y, ones),
        "auc": (roc_auc_score(y, own), np.std([roc_auc_score(y[x], own[x]) for x in draws])),
    }
    return {
        name + suffix: float(value)
        for name, pair in figures.items()
        for suffix, value in zip(("", "_stderr"), pair, strict=True)
    }


def _plot(path: Path, results: pd.DataFrame, title: str, constant: float) -> None:
    figure, axes = plots.panels(title, 1, 2)
    titles = {
        "te": "true total effect of sex (0 is fair)",
        "error": "RMSE of the chance of repaying",
    }
    for ax, (name, label) in zip(axes, titles.items(), strict=True):
        spread = 2 * results[f"{name}_stderr"]
        ax.errorbar(results[name], results["method"], xerr=spread, fmt="o", color=plots.COLOURS[2])
        ax.set(xlabel=label, ylim=(len(results) - 0.5, -0.5))
    axes[0].set_xlim(left=0)
    axes[1].axvline(constant, color="black", linestyle="--", linewidth=1, label="a constant")
    axes[1].tick_params(labelleft=False)
    axes[1].legend(frameon=False, loc="lower left", bbox_to_anchor=(0.6, 1), borderaxespad=0)
    figure.savefig(path)


def main(run: Settings) -> None:
    """Writes `results.csv`, `methods.png` and `settings.json`."""
    rng = np.random.default_rng(run.seed)
    table, known, (worlds, a, y) = (
        _simulate(rng, n) for n in (_GENERATOR_ROWS, run.people, run.people)
    )
    with start(run, run.out) as job:
        model = pretrained.log_odds(run.model, ("good", "bad"))
        ask = cfjax.Metered(
            lambda rows: model(rows["prompt"]), batch_size=32, cache=job.checkpoints, progress=True
        )
        methods = _methods(ask, _observed(*known[:2]), known[2], _observed(*table[:2]))

        def score(method: str) -> pd.DataFrame:
            predictions = np.column_stack([*map(methods[method](), worlds)])
            return pd.DataFrame([{"method": method, "seed": run.seed} | _grade(predictions, a, y)])

        results = job.table(score, [(method,) for method in methods])
        constant = float(np.sqrt(np.mean((y - known[2].mean()) ** 2)))
        print(
            f"\n{results.drop(columns='seed').to_string(index=False, float_format='{:.3f}'.format)}"
        )
        print(f"\nA constant has the error {constant:.3f}. The model got {ask.calls:,} prompts.")
        results.to_csv(job.folder / "results.csv", index=False)
        _plot(job.folder / "methods.png", results, f"{run.model}, ± two standard errors", constant)
        output.write_settings(job.folder, run, {})


if __name__ == "__main__":
    flags.run(main, Settings)
