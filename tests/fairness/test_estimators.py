"""PCF, CDA, CFE and CFR, on a table whose answers are known."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
    cross_val_score,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import cfjax

RNG = np.random.default_rng(0)
A, U = (RNG.random(3000) < 0.7).astype(int), RNG.normal(size=(3000, 3))


def world(a):
    return pd.DataFrame({"a": a + 0 * A, "p": a + U[:, 0], "<b>q": 0.5 * U[:, 0] + U[:, 1]})


def truth(rows):
    return rows["a"] + 2 * rows["p"] + rows["<b>q"]  # the total effect is 1 + 2


X = world(A)
Y = truth(X) + U[:, 2]
NOISE = 4 * 2 * (1 / 900 + 1 / 2100) ** 0.5 * 1.35  # four standard errors of the effect


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("a").fit(X)


def effect(predict):
    return abs(predict(world(1)) - predict(world(0))).mean()


def test_pcf_is_the_weighted_mean_over_the_worlds(generator):
    fair = cfjax.PCF(truth, generator=generator).fit(X)
    exact = A.mean() * truth(world(1)) + (1 - A.mean()) * truth(world(0))
    assert abs(fair.predict(X) - exact).mean() < NOISE / 2
    assert effect(fair.predict) < NOISE
    whole = fair.predict(X)
    mixed = fair.set_params(strength=0.25).predict(X)
    np.testing.assert_allclose(mixed, 0.25 * whole + 0.75 * truth(X))
    np.testing.assert_array_equal(fair.set_params(strength=0).predict(X), truth(X))


def test_draws_that_repeat_count_fully_but_cost_one_call():
    rows, calls = pd.DataFrame({"a": A, "flag": U[:, 0] + A > 0.5}), []
    fair = cfjax.PCF(lambda rows: calls.append(len(rows)) or 1.0 * rows["flag"], "a").fit(rows)
    calls.clear()
    predictions = fair.predict(rows)
    assert 2 * len(rows) < sum(calls) <= 3 * len(rows)
    shares = rows.groupby("a")[
        "flag"
    ].mean()  # a flag that is on in group 1 stays so at their ratio
    exact = A.mean() + (1 - A.mean()) * shares[0] / shares[1]
    np.testing.assert_allclose(predictions[(A == 1) & rows["flag"]], exact, atol=0.01)


@pytest.mark.parametrize("method", [cfjax.CDA, cfjax.CFE, cfjax.CFR])
def test_retrained_methods_are_fair_and_accurate(generator, method):
    estimator = LinearRegression()
    fair = method(estimator, generator=generator).fit(X, Y)
    assert effect(fair.predict) < NOISE
    best = (1 + 9 * 0.21) ** 0.5  # the price of fairness is p₀p₁·TE²
    assert np.std(fair.predict(X) - Y) == pytest.approx(best, rel=0.04)
    assert not hasattr(estimator, "coef_")
    assert not hasattr(fair, "predict_proba")


def test_rows_are_independent_and_columns_are_named(generator):
    for fair in (
        cfjax.PCF(lambda rows: rows.to_numpy() @ [1, 2, 3], generator=generator).fit(X),
        cfjax.CFR(LinearRegression(), generator=generator).fit(X, Y),
    ):
        whole, order = fair.predict(X), RNG.permutation(len(X))
        np.testing.assert_allclose(fair.predict(X.iloc[order, ::-1]), whole[order], atol=1e-12)
        alone = [fair.predict(X.iloc[[i]])[0] for i in range(3)]
        np.testing.assert_allclose(alone, whole[:3], atol=1e-12)


@pytest.mark.parametrize("classes", [["no", "yes"], [-1, 1], [0, 2], ["a", "b", "c"]])
def test_labels_are_the_models_own(generator, classes):
    y = np.array(classes)[pd.qcut(Y, len(classes), labels=False)]
    model = LogisticRegression().fit(X, y)
    for fair in (
        cfjax.PCF(model, generator=generator).fit(X),
        cfjax.PCF(LinearSVC().fit(X, y), generator=generator).fit(X),
        cfjax.CFE(model, generator=generator).fit(X, y),
    ):
        assert is_classifier(fair)
        assert fair.classes_.tolist() == sorted(set(fair.predict(X).tolist())) == classes
        np.testing.assert_allclose(fair.predict_proba(X).sum(axis=1), 1)
        assert fair.score(X, y) > 0.6


def test_functions_may_give_labels_or_probabilities(generator):
    labels = cfjax.PCF(lambda rows: np.where(rows["a"], "yes", "no"), generator=generator).fit(X)
    assert set(labels.predict(X)) == {"yes"}
    shares = cfjax.PCF(lambda rows: rows["a"], generator=generator).fit(X).predict_proba(X)
    np.testing.assert_allclose(shares, labels.predict_proba(X))
    np.testing.assert_allclose(shares[:, 1], A.mean())


@pytest.mark.long
def test_two_sensitive_columns_are_one_that_joins_them():
    two = X.assign(b=np.where(U[:, 2] > 0, "x", "y"))
    one = X.assign(a=two["b"] + two["a"].astype(str))
    first, second = (
        cfjax.PCF(lambda rows: rows["p"] ** 2, names).fit(rows)
        for names, rows in ((["a", "b"], two), ("a", one))
    )
    np.testing.assert_array_equal(first.predict(two), second.predict(one))
    moved = first.generator_.counterfactual(two, to=(1, "x"))
    assert moved["p"].equals(second.generator_.counterfactual(one, to="x1")["p"])
    assert first.generator_.counterfactual(two, to={"a": 1})["b"].equals(two["b"])


def test_labels_are_aligned_or_refused(generator):
    fair = cfjax.CFE(LinearRegression(), generator=generator)
    expected = fair.fit(X, Y).predict(X)
    np.testing.assert_array_equal(
        fair.fit(X, Y.sample(frac=1, random_state=0)).predict(X), expected
    )
    for y, message in (
        (Y.set_axis(Y.index + 1), "indexes"),
        (Y.mask(A == 0), "missing"),
        (Y.array[1:], "3000 rows"),
    ):
        with pytest.raises(ValueError, match=message):
            fair.fit(X, y)


def test_the_scikit_learn_protocol(generator):
    model, unfitted = LinearRegression().fit(X, Y), cfjax.CounterfactualGenerator("a")
    copy = clone(cfjax.PCF(model, generator=generator, strength=0.5))
    assert (copy.model, copy.generator, copy.strength) == (model, generator, 0.5)
    assert not hasattr(copy, "predict_proba")
    with pytest.raises(NotFittedError):
        copy.predict(X)
    assert cfjax.PCF(model, generator=unfitted).fit(X).generator_.method_ == "transport"
    assert not hasattr(unfitted, "method_")
    crm = cfjax.PCF(cfjax.CDA(model, generator=generator).fit(X, Y), generator=generator)
    for fair in (crm, cfjax.CFR(model, generator=generator)):
        scores = cross_val_score(make_pipeline(FunctionTransformer(), fair), X, Y, cv=2)
        np.testing.assert_allclose(scores, 1 - 2.89 / Y.var(), atol=0.04)
        assert pickle.loads(pickle.dumps(fair.fit(X, Y))).score(X, Y) == fair.score(X, Y)


@pytest.mark.parametrize(
    ("model", "settings", "error", "message"),
    [
        (LinearRegression(), {}, NotFittedError, "not fitted"),
        (LinearRegression, {}, TypeError, "trained estimator"),
        (lambda rows: rows["p"].mask(rows["a"] == 1), {}, ValueError, "missing or infinite"),
        (lambda rows: 1.0, {}, ValueError, "one prediction for each row"),
        (truth, {"strength": 2}, ValueError, "between 0 and 1"),
        (truth, {"sensitive": "p"}, ValueError, "the generator's is 'a'"),
    ],
)
def test_bad_models_are_named(generator, model, settings, error, message):
    with pytest.raises(error, match=message):
        cfjax.PCF(model, generator=generator, **settings).fit(X)


def test_a_model_sees_each_rows_own_label(generator):
    rows = X.set_axis(X.index + 7)
    fair = cfjax.PCF(lambda part: part.index, generator=generator).fit(rows)
    np.testing.assert_allclose(fair.predict(rows), rows.index)
    with pytest.raises(ValueError, match="already trained"):
        fair.set_params(generator__method="shift")


class OwnCut:
    """Decides by a cut that no attribute reveals, and that may depend on the group."""

    def __init__(self, model, cuts):
        self.predict_proba, self.classes_, self._cuts = model.predict_proba, model.classes_, cuts

    def predict(self, rows):
        return self.predict_proba(rows)[:, 1] >= np.take(self._cuts, rows["a"])


class LeastCost(LogisticRegression):
    COSTS = np.array([[0, 1, 1], [6, 0, 6], [2, 1, 0]])

    def predict(self, rows):
        return self.classes_[(self.predict_proba(rows) @ self.COSTS).argmin(axis=1)]


HIGH, THIRDS = Y + 3 * U[:, 2] > 4, pd.qcut(Y + 3 * U[:, 2], 3, labels=False)
AT_03 = FixedThresholdClassifier(LogisticRegression(), threshold=0.3)
STUMP = DecisionTreeClassifier(max_depth=1)


def search(model):
    return GridSearchCV(make_pipeline(StandardScaler(), model), {}, cv=2)


@pytest.mark.parametrize(
    ("train", "cut"),
    [
        (lambda: clone(AT_03).fit(X, HIGH), 0.3),
        (lambda: search(clone(AT_03).set_params(estimator=STUMP)).fit(X, HIGH), 0.3),
        (lambda: clone(AT_03).set_params(estimator=STUMP, pos_label=False).fit(X, HIGH), 0.7),
        (lambda: TunedThresholdClassifierCV(LogisticRegression(), cv=2).fit(X, HIGH), "tuned"),
        (lambda: OwnCut(LogisticRegression().fit(X, HIGH), [0.3, 0.3]), 0.3),
        (lambda: OwnCut(LogisticRegression().fit(X, HIGH), [0.6, 0.2]), None),
    ],
)
def test_decisions_follow_the_models_own_threshold(generator, train, cut):
    model = train()
    fair = cfjax.PCF(model, generator=generator, strength=0).fit(X[:2000])
    np.testing.assert_array_equal(fair.predict(X), model.predict(X))
    fair.set_params(strength=1)
    decisions, other = fair.predict(X), fair.predict(generator.counterfactual(X, to=1))
    assert np.mean(decisions != other) < 0.003
    if cut := getattr(model, "best_threshold_", cut):
        np.testing.assert_array_equal(decisions, fair.predict_proba(X)[:, 1] >= cut)


@pytest.mark.parametrize("method", [cfjax.CDA, cfjax.CFE, cfjax.CFR])
def test_retrained_methods_keep_the_threshold(generator, method):
    fair = method(AT_03, generator=generator).fit(X, HIGH)
    np.testing.assert_array_equal(fair.predict(X), fair.predict_proba(X)[:, 1] >= 0.3)


def test_decisions_follow_costs(generator):
    model = LeastCost().fit(X, THIRDS)
    fair = cfjax.PCF(model, generator=generator, strength=0).fit(X[:2000])
    np.testing.assert_array_equal(fair.predict(X), model.predict(X))
    least = (fair.set_params(strength=1).predict_proba(X) @ model.COSTS).argmin(axis=1)
    assert np.mean(least != fair.predict_proba(X).argmax(axis=1)) > 0.3
    assert np.mean(fair.predict(X) != least) < 0.005


@pytest.mark.filterwarnings("ignore:.*probability.*deprecated:FutureWarning")
def test_decisions_need_not_follow_from_probabilities(generator):
    model = SVC(probability=True, class_weight="balanced", random_state=0)
    model.fit(X[:200], np.digitize(Y + 2 * U[:, 2], [-2, 6])[:200])
    assert np.mean(model.predict(X) != model.predict_proba(X).argmax(axis=1)) > 0.1
    fair = cfjax.PCF(model, generator=generator, strength=0).fit(X[:500])
    np.testing.assert_array_equal(fair.predict(X), model.predict(X))
    moved = generator.counterfactual(X, to=1)
    assert np.mean(fair.set_params(strength=1).predict(X) != fair.predict(moved)) < 0.003


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (OneVsRestClassifier(LogisticRegression()), np.c_[HIGH, U[:, 1] > 0, A].astype(int)),
        (MultiOutputClassifier(AT_03), np.c_[HIGH, U[:, 1] > 0].astype(int)),
        (MultiOutputClassifier(LogisticRegression()), np.c_[HIGH, THIRDS].astype(str)),
        (RidgeClassifier(), np.c_[HIGH, U[:, 1] > 0].astype(int)),
        (LinearRegression(), np.c_[Y, U[:, 1]]),
    ],
)
def test_several_outputs_are_repaired_one_by_one(generator, estimator, y):
    model = clone(estimator).fit(X, y)
    fair = cfjax.PCF(model, generator=generator, strength=0).fit(X)
    np.testing.assert_array_equal(fair.predict(X), model.predict(X))
    if hasattr(model, "predict_proba"):
        np.testing.assert_equal(fair.predict_proba(X), model.predict_proba(X))
    retrained = cfjax.CFE(estimator, generator=generator).fit(X, y).predict(X)
    single = getattr(estimator, "estimator", estimator)
    for k, column in enumerate(y.T):
        alone = cfjax.PCF(clone(single).fit(X, column), generator=generator).fit(X)
        same = np.allclose if y.dtype == float else np.array_equal
        assert same(fair.set_params(strength=1).predict(X)[:, k], alone.predict(X))
        assert same(
            retrained[:, k], cfjax.CFE(single, generator=generator).fit(X, column).predict(X)
        )
    assert 0.2 < fair.score(X, y) < 1


def test_weights_are_repeated_rows():
    rows, y = X[:200].round({"p": 1}), Y[:200]
    weights = np.arange(200) % 3 + 2 * (U[:200, 0] > 0)
    repeated, inner = np.arange(200).repeat(weights), make_pipeline(StandardScaler(), Ridge(100))
    shift = cfjax.CounterfactualGenerator("a", method="shift")
    for fair in (cfjax.PCF(truth, generator=shift), cfjax.CDA(inner, generator=shift)):
        expected = clone(fair).fit(rows.iloc[repeated], y.iloc[repeated]).predict(rows)
        with config_context(enable_metadata_routing=True):
            pipeline = make_pipeline(
                FunctionTransformer(), fair.set_fit_request(sample_weight=True)
            )
            pipeline.fit(rows, y, sample_weight=weights)
        np.testing.assert_allclose(pipeline.predict(rows), expected)
        exact = fair.score(rows.iloc[repeated], y.iloc[repeated])
        assert fair.score(rows, y, weights) == pytest.approx(exact)


@pytest.mark.parametrize("method", [cfjax.CDA, cfjax.CFR])
def test_fractions_of_rows_reach_every_step_of_a_pipeline(generator, method):
    weights, y = pd.Series((1 + X.index % 3) * (U[:, 2] > 0)), Y**2

    def predictions(weights, penalty):
        fair = method(make_pipeline(StandardScaler(), Ridge(penalty)), generator=generator)
        return fair.fit(X, y, sample_weight=weights).predict(X)

    np.testing.assert_allclose(predictions(weights[::-1] / 8, 100), predictions(weights, 800))
    with pytest.raises(ValueError, match="not negative"):
        predictions(-weights, 1)


@pytest.mark.parametrize("kind", [np.asarray, lambda rows: pl.DataFrame(rows.to_dict("list"))])
def test_a_model_is_given_the_kind_of_table_that_the_user_gave(generator, kind):
    table, shuffled = kind(X), Y.set_axis(Y.index[::-1])  # with no index, places count
    name = 0 if isinstance(table, np.ndarray) else "a"

    def strict(rows):
        assert type(rows) is type(table)
        return np.asarray(rows, float)

    inner = make_pipeline(FunctionTransformer(strict), LinearRegression())
    fair = cfjax.CDA(inner, name).fit(table, shuffled)
    expected = cfjax.CDA(LinearRegression(), generator=generator).fit(X, Y)
    np.testing.assert_allclose(fair.predict(table), expected.predict(X), atol=1e-4)
    assert list(getattr(fair, "feature_names_in_", [])) == ([] if name == 0 else list(X))
    fair = cfjax.PCF(lambda rows: strict(rows) @ [1, 2, 1], generator=fair.generator_).fit(table)
    expected = cfjax.PCF(truth, generator=generator).fit(X)
    np.testing.assert_allclose(fair.predict(table), expected.predict(X), atol=1e-4)
