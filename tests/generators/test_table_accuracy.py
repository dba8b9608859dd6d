"""Table generators against true counterfactuals."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from sklearn.ensemble import HistGradientBoostingRegressor

import cfjax
from cfjax.generators.tabular.choice import Planner
from cfjax.tables import Layout
from experiments import generators
from experiments._problems import tables
from tests.helpers import assert_mean

RNG = np.random.default_rng(0)
A, U = RNG.choice(3, 6000, p=[0.5, 0.3, 0.2]), RNG.normal(size=(6000, 2))


def table(x, a=A):
    return pd.DataFrame(x, columns=["p", "q"]).assign(a=a)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "method", "most"), [("chain", "triangular", 0.5), ("one_latent", "ild_linear", 1 / 3)]
)
def test_auto_finds_the_structure_and_beats_quantiles(name, method, most, tmp_path):
    run = generators.Settings((name,), ("quantile", "auto"), seeds=1, out=str(tmp_path))
    generators.main(run)
    results = (
        pd.read_csv(tmp_path / "results.csv").query("model == 'splines'").set_index("generator")
    )
    assert results["used"]["auto"] == method
    assert results["te"]["auto"] < most * results["te"]["quantile"]
    assert results["rmse_ratio"]["auto"] < 1.03
    assert results["te"]["oracle"] == 0


@pytest.mark.long
def test_the_true_order_removes_95_percent():
    train, test = (tables.simulate(tables.TABLES["chain"], RNG, 10_000) for _ in range(2))
    generator = cfjax.CounterfactualGenerator("group", order=train.order)
    fair = cfjax.PCF(lambda rows: rows[train.order].sum(axis=1), generator=generator)
    fair.fit(train.observed)
    before, after = (
        abs(f(test.worlds[0]) - f(test.worlds[1])).mean() for f in (fair.model, fair.predict)
    )
    assert after < 0.05 * before


def test_auto_claims_no_structure_where_columns_change_one_by_one():
    x = np.column_stack([U[:, 0] + A, np.exp((U[:, 0] ** 2 + U[:, 1]) * 0.2 * (1 + A))])
    plan = Planner(0, Layout.continuous(2), (x - x.mean(0)) / x.std(0), A).auto()
    assert plan.method == "transport"
    assert "column by column" in plan.reason


@pytest.mark.long
def test_transport_is_optimal_for_gaussians_and_composes():
    roots = np.array([[[1, 0], [0.8, 0.6]], [[2, 0], [-0.5, 1]], [[1, 0], [0, 1]]])
    a = A % 2
    frame = table(np.einsum("nij,nj->ni", roots[a], U) + a[:, None], a)
    generator = cfjax.CounterfactualGenerator("a", method="transport").fit(frame)
    spreads = frame[["p", "q"]].std().to_numpy()  # distance is measured in these units
    first, second = (root @ root.T / np.outer(spreads, spreads) for root in roots[:2])
    half = linalg.sqrtm(first)
    optimal = linalg.inv(half) @ linalg.sqrtm(half @ second @ half) @ linalg.inv(half)
    expected = frame[a == 0][["p", "q"]].to_numpy() / spreads @ optimal * spreads + 1
    error = generator.counterfactual(frame[a == 0], to=1)[["p", "q"]] - expected
    assert abs(error).mean().max() < 0.1  # three standard errors of a mean, and of a slope

    frame = table(np.einsum("nij,nj->ni", roots[A], U) + A[:, None])
    move = generator.fit(frame).counterfactual
    pd.testing.assert_frame_equal(
        move(move(frame[A == 0], 1), 2), move(frame[A == 0], 2), atol=1e-3
    )


def test_a_generator_that_does_not_fit_is_caught():
    frame = table(U * (1 + 2 * A[:, None]))
    with pytest.warns(UserWarning, match="does not fit this table well"):
        assert not cfjax.CounterfactualGenerator("a", method="shift").fit(frame).check_.passed
    assert cfjax.CounterfactualGenerator("a", method="transport").fit(frame).check_.passed


@pytest.mark.long
def test_auto_falls_back_on_a_flow_where_transport_fails():
    def world(a):  # the unaffected column sets the spread, which transport takes as constant
        return table(
            np.column_stack([U[:, 0], U[:, 1] * np.exp((a - 0.5) * 2 * np.tanh(U[:, 0]))]), a
        )

    generator = cfjax.CounterfactualGenerator("a", unaffected="p").fit(frame := world(A % 2))
    assert (generator.method_, generator.check_.passed) == ("triangular", True)
    assert "transport failed the check" in generator.reason_
    error, change = (
        abs(x["q"] - world(1)["q"]).mean() for x in (generator.counterfactual(frame, 1), frame)
    )
    assert error < 0.15 * change


@pytest.mark.long
def test_unaffected_columns_are_adjusted_for_and_weight_pcf():
    chance = 1 / (1 + np.exp(-1.5 * U[:, 0]))
    a = (RNG.random(len(U)) < chance).astype(int)
    frame = table(np.column_stack([U[:, 0], 2 * U[:, 0] + a + U[:, 1]]), a)
    generator = cfjax.CounterfactualGenerator("a", unaffected="p").fit(frame)
    change = (generator.counterfactual(frame, to=1) - frame)[a == 0]
    assert (change["p"] == 0).all()
    assert change["q"].mean() == pytest.approx(1, abs=4 * 0.03)  # the groups differ by 3.1
    assert generator.check_.auc < 0.5 + 3 * generator.check_.stderr
    weights = cfjax.PCF(lambda rows: rows["a"], generator=generator).fit(frame).predict(frame)
    assert abs(weights - chance).mean() < 0.02


@pytest.mark.parametrize("decimals", [0, 9])
@pytest.mark.parametrize("outlier", [150, 99_999])
def test_an_outlier_neither_spreads_nor_is_lost(decimals, outlier):
    frame = table((40 + 3 * U + 6 * A[:, None]).round(decimals))
    frame.loc[np.argmax(A == 0), "p"] = outlier
    moved = (
        cfjax.CounterfactualGenerator("a", method="transport").fit(frame).counterfactual(frame, 1)
    )
    change = (moved - frame)["p"][A == 0]
    assert change.mean() == pytest.approx(6, abs=4 * 0.09)
    assert change.between(-3, 9).all()


@pytest.mark.long
def test_a_small_distant_group_is_no_outlier():
    a = (np.arange(len(U)) % 30 == 0).astype(int)
    frame = table(U + 500 * a[:, None], a)
    change = cfjax.CounterfactualGenerator("a").fit(frame).counterfactual(frame, 0) - frame
    assert change["p"][a == 1].mean() == pytest.approx(-500, abs=4 * 0.07)


def test_missing_cells_do_not_shrink_the_effect():
    frame = table(U @ [[1, 0.8], [0, 0.6]] + 3 * A[:, None])
    frame["p"] = frame["p"].mask(RNG.random(len(U)) < 0.3)
    change = cfjax.CounterfactualGenerator("a").fit(frame).counterfactual(frame, to=1) - frame
    np.testing.assert_allclose(change[A == 0][["p", "q"]].mean(), 3, atol=4 * 0.035)


@pytest.mark.long
def test_a_small_tables_flag_keeps_the_groups_whole_difference():
    a = A[:400] % 2
    frame = pd.DataFrame({"a": a, "flag": U[:400, 0] < 0.5 * a})
    fair = cfjax.PCF(lambda rows: 1.0 * rows["flag"], "a").fit(frame).predict(frame)
    assert frame.groupby("a")["flag"].mean().diff()[1] > 0.12
    assert abs(fair[a == 1].mean() - fair[a == 0].mean()) < 1 / 32  # one of PCF's draws


@pytest.mark.long
def test_discrete_cells_follow_their_exact_counterfactual_distribution():
    a = A % 2
    frame = pd.DataFrame(
        {"a": a, "flag": U[:, 0] < a - 0.5, "level": np.digitize(U[:, 1] + a, [0, 1])}
    )
    fair = cfjax.PCF(lambda rows: 1.0 * rows[["flag", "level"]], "a").fit(frame)
    rows = pd.DataFrame({"a": 0, "flag": [False, True], "level": [0, 1]})
    # As a = 1: P(flag | none) = 0.383 / 0.691, P(level 1 | 0) = 0.341 / 0.5, and 1 becomes 2.
    exact = rows[["flag", "level"]] * (1 - a.mean()) + a.mean() * np.array([[0.554, 0.683], [1, 2]])
    np.testing.assert_allclose(fair.predict(rows), exact.astype(float), atol=0.025)
    for method in (cfjax.CFE, cfjax.CFR):  # the mean of a cell's noise would give the group away
        guess = method(HistGradientBoostingRegressor(max_iter=30), generator=fair.generator_)
        assert guess.fit(frame, a).predict(frame[:200]).std() < 0.05
    moved = fair.generator_.counterfactual(frame[a == 0], to=1)
    assert_mean(moved[["flag", "level"]], frame[a == 1][["flag", "level"]].mean())
