"""What an audit tells a committee: decisions, groups, pairs, the gap's parts, and the record."""

import json
import pickle
import re
from pathlib import Path

import fairlearn.metrics as fairlearn
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

import cfjax
from cfjax.fairness.auditing import rates
from experiments import decomposition
from tests.helpers import long

pytestmark = pytest.mark.usefixtures("_quick")

COUNT, RNG = 2000, np.random.default_rng(0)
A, (U, V, W) = RNG.choice(3, COUNT, p=[0.6, 0.3, 0.1]), RNG.normal(size=(3, COUNT))
NAMES, SHARES = np.array(["x", "<i>y", "z"]), np.bincount(A) / COUNT
SHIFTS = np.array([0, 1, -0.5])


def world(a):
    return pd.DataFrame(
        {"a": NAMES[a + 0 * A], "age": V, "level": np.digitize(SHIFTS[a] + U, [-1, 0, 1, 2])}
    )


def score(rows):
    return rows["level"] + 0.5 * rows["age"] + 0.25 * (rows["a"] == "z")


X = world(A)
Y = score(X) + W > 2
STDERR = (1 / 1200 + 1 / 600) ** 0.5  # of the main shift, and so about that of the effect


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("a").fit(X)


@pytest.fixture(scope="module")
def report(generator):
    return cfjax.audit(score, X, Y, generator=generator, threshold=2)


def over_groups(values):
    """The mean over rows, and over each one's other groups, of values by group and row."""
    return np.mean(SHARES @ values / (1 - SHARES[A]))


def test_flips_are_the_true_ones_each_way(report):
    changes = np.array([1 * (score(world(g)) >= 2) - (score(X) >= 2) for g in range(3)])
    low, high = report.flip_rate_interval
    assert low < over_groups(changes != 0) < high < low + 0.15
    found = [report.gain_rate, report.loss_rate]
    exact = [over_groups(changes == x) for x in (1, -1)]
    np.testing.assert_allclose(found, exact, atol=4 * 0.2 * STDERR)
    assert report.flip_rate == pytest.approx(sum(found))
    assert report.summary.startswith(
        f"Had their a been different, {report.flip_rate:.1%} of people"
    )


def test_every_pair_has_its_own_effect(report):
    assert len(report.by_pair) == 6
    for (group, to), row in report.by_pair.iterrows():
        change = (score(world(list(NAMES).index(to))) - score(X))[X["a"] == group]
        assert row["low"] < abs(change).mean() < row["high"]
        assert row["mean_change"] == pytest.approx(
            change.mean(), abs=4 * (1 / 200 + 1 / 600) ** 0.5
        )


@pytest.mark.parametrize(
    "weights", [None, *long(RNG.gamma(2, size=COUNT))], ids=["plain", "survey"]
)
def test_group_metrics_are_fairlearns(generator, weights):
    rows = X[["age", "level"]]
    model = LogisticRegression().fit(rows, np.where(Y, "approved", "denied"))
    settings = {"threshold": 0.3, "positive": "approved", "sample_weight": weights}
    report = cfjax.audit(
        model, X, np.where(Y, "approved", "denied"), generator=generator, **settings
    )
    selected = model.predict_proba(rows)[:, 0] >= 0.3
    names = ["selection_rate", "true_positive_rate", "false_positive_rate"]
    theirs = fairlearn.MetricFrame(
        metrics={name: getattr(fairlearn, name) for name in names},
        y_true=Y,
        y_pred=selected,
        sensitive_features=X["a"],
        sample_params={name: {"sample_weight": weights} for name in names},
    )
    ours = report.group_metrics.loc[theirs.by_group.index]
    np.testing.assert_allclose(ours[names], theirs.by_group)
    assert ours["impact_ratio"].min() == pytest.approx(theirs.ratio()["selection_rate"])
    assert report.error == pytest.approx(np.average(selected != Y, weights=weights))
    means = [
        np.average(
            model.predict_proba(rows)[g == A, 0],
            weights=None if weights is None else weights[g == A],
        )
        for g in (0, 1)
    ]
    assert report.decomposition.loc["<i>y", "gap"] == pytest.approx(means[1] - means[0])


def test_the_rates_intervals_cover_for_small_groups():
    rng, a, chances = np.random.default_rng(0), np.repeat([0, 1], [60, 15]), np.array([0.5, 0.2])
    tables = (
        rates.group_metrics(a, np.ones(75), a, rng.random(75) < chances[a], None, 0)[0]
        for _ in range(300)
    )
    found = pd.DataFrame(table.iloc[1] for table in tables)
    for name, truth in {"selection_rate": 0.2, "impact_ratio": 0.4}.items():
        assert found.eval(f"{name}_low <= {truth} <= {name}_high").mean() > 0.95 - 4 * 0.0126


def test_the_parts_add_up_against_any_reference(generator):
    report = cfjax.audit(score, X, generator=generator, reference="<I>Y", threshold=2)
    parts = report.decomposition
    np.testing.assert_allclose(parts["gap"], parts[["direct", "indirect", "spurious"]].sum(axis=1))
    np.testing.assert_allclose(parts["direct"][["x", "z"]], [0, 0.25])
    np.testing.assert_array_less(abs(parts["spurious"]), 4 * parts["spurious_stderr"])
    assert report.group_metrics.loc[report.reference, "impact_ratio"] == 1


@pytest.mark.long
def test_the_parts_intervals_cover_the_true_ones(tmp_path):
    decomposition.main(decomposition.Settings(tables=2, out=str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv")
    assert results["covered"].mean() > 0.85
    np.testing.assert_array_less(abs(results["error"]), 4 * results["stderr"] + 1e-9)


def test_groups_that_do_not_overlap_get_wide_parts():
    rows = pd.DataFrame({"a": 1 * (V > 0), "z": V, "v": 1.0 * (W > 0), "w": U})
    found = decomposition.measure(lambda r: abs(r["z"]) + r["w"], rows, 0)
    assert found["overlap"] < 0.2
    assert found["spurious_low"] < 0 < found["spurious_high"]


@pytest.mark.long
def test_recorded_decisions_are_audited_by_a_stand_in(generator):
    chances = np.array([stats.norm.cdf(score(world(g)) - 2) for g in range(3)])
    decisions = pd.Series(np.where(Y, "yes", "no"), name="outcome")
    report = cfjax.audit(decisions[::-1], X.assign(outcome=decisions), generator=generator)
    low, high = report.flip_rate_interval
    assert low < over_groups(abs(chances - chances[A, range(COUNT)])) < high
    best = np.mean(np.maximum(chances, 1 - chances)[A, range(COUNT)])
    assert report.fidelity["accuracy"] == pytest.approx(best, abs=4 * 0.009)
    assert report.group_metrics.loc["x", "selection_rate"] == pytest.approx(Y[A == 0].mean())
    assert "rest on that stand-in" in str(report)


def test_counts_are_the_same_as_repeated_rows(generator):
    counts = np.random.default_rng(1).integers(3, size=400)
    weighted = cfjax.audit(score, X[:400], generator=generator, sample_weight=counts)
    repeated = cfjax.audit(score, X.loc[X.index[:400].repeat(counts)], generator=generator)
    assert str(weighted) == str(repeated)


def test_a_tiny_group_gets_a_wide_interval():
    rows = X[:400].assign(a=X["a"][:400].mask(X.index[:400] < 3, "few"))
    report = cfjax.audit(score, rows, sensitive="a")
    widths = report.by_pair.eval("high - low")
    assert widths["x", "few"] > 3 * widths["x", "<i>y"]
    assert np.isfinite(report.decomposition).all(axis=None)


def test_one_person_is_explained(report):
    label = X.index[(A == 1) & (X["level"] == 3)][0]
    person = report.explain(label)
    assert (person.group, person.to, person.prediction) == ("<i>y", "x", score(X)[label])
    assert person.changes["counterfactual"].to_dict() == {"a": "x", "level": 2}
    assert person.counterfactual_prediction == pytest.approx(person.prediction - 1)
    for row in (X.loc[label], X.loc[[label]], X.loc[label].to_dict()):
        assert str(report.explain(row)) == str(person)
    rise = (world(0)["level"] - X["level"])[A != 0].mean()
    assert report.changes.loc["level", "mean_change"] == pytest.approx(rise, abs=4 * STDERR)
    with pytest.raises(KeyError, match="no row labelled"):
        report.explain("nobody")
    with pytest.raises(ValueError, match="pickled"):
        pickle.loads(pickle.dumps(report)).explain(label)


def test_the_json_is_as_documented(report, tmp_path):
    report.to_json(tmp_path / "report.json")
    found = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    manual = (Path(__file__).parents[2] / "docs/auditing.md").read_text(encoding="utf-8")
    names = set(re.findall(r"`(\w+)`", manual.partition("### JSON")[2].partition("\n## ")[0]))
    assert {*found, *found["record"]} <= names
    assert found["flip_rate"] == report.flip_rate
    assert {row["group"] for row in found["group_metrics"]} == set(NAMES)


@pytest.mark.long
def test_only_audits_of_one_table_stand_side_by_side(report, generator, tmp_path):
    other = cfjax.audit(lambda rows: rows["age"], X, Y, generator=generator, threshold=0)
    assert report.beside(other).loc["flip_rate"].tolist() == [report.flip_rate, 0]
    report.to_html(tmp_path / "page.html", beside=other, names=["<u>old", "new"])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;u&gt;old" in page
    assert not re.search("<u>|<i>y", page)
    edited = X.assign(age=X["age"].mask(X.index == 5, 0))
    with pytest.raises(ValueError, match="their tables"):
        report.beside(cfjax.audit(score, edited, generator=generator))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (score, {"reference": "w"}, "reference must name a group"),
        (score, {"positive": 1}, "needs a threshold"),
        (score, {"threshold": "high"}, "must be a number"),
        (score, {"threshold": 2, "positive": "yes"}, r"one of \[0, 1\]"),
        (lambda r: np.tile([0.4, 0.6], (len(r), 1)), {"threshold": 30}, "from 0 to 1"),
        (lambda r: r["a"], {"threshold": 0.5}, "two classes"),
        (Y[:9], {}, "different indexes"),
        (Y.mask(A == 2), {}, "missing values"),
        (Y | True, {}, "2 to 20 labels"),
    ],
)
def test_bad_settings_are_named(generator, model, settings, message):
    with pytest.raises(ValueError, match=message):
        cfjax.audit(model, X, generator=generator, **settings)


def test_the_summary_names_a_tiny_group_that_is_clearly_worse_off():
    rows = pd.DataFrame({"a": np.repeat(["x", "y", "few"], [300, 200, 20]), "age": V[:520]})
    report = cfjax.audit(lambda r: r["age"] - 3 * (r["a"] == "few"), rows, sensitive="a")
    assert "lower for “few” than for “x”, of which 3.0" in report.summary


def test_a_few_rows_in_a_narrow_range_do_not_overlap():
    rows = pd.DataFrame({"a": 1 * (X.index < 10), "z": V, "v": 1.0 * (W > 0), "w": U})
    assert decomposition.measure(lambda r: r["w"], rows, 0)["overlap"] > 0.9
    rows["z"] *= np.where(rows["a"], 0.05, 1)
    assert decomposition.measure(lambda r: r["w"], rows, 0)["overlap"] < 0.2


def test_labels_and_weights_that_could_mean_two_things_are_refused(generator):
    with pytest.raises(ValueError, match="one side of the threshold"):
        cfjax.audit(score, X, 1 + Y, generator=generator, threshold=0.5)
    with pytest.raises(ValueError, match="If they count people"):
        cfjax.audit(score, X[:99], generator=generator, sample_weight=np.full(99, 9000))


@pytest.mark.long
def test_records_of_many_labels_or_beside_an_outcome(generator):
    three = np.where(X["level"] > 2, "approve", np.where(W > 0, "deny", "refer"))
    report = cfjax.audit(three, X.assign(copy=three), generator=generator)
    assert (report.positive, report.left_out) == ("approve", ())
    assert "stand-in" in str(report.explain(0))
    two = np.where(X["level"] > 2, "approve", "deny")
    report = cfjax.audit(two, X, Y, generator=generator, positive="approve")
    assert report.error == pytest.approx(np.mean((two == "approve") != Y))
