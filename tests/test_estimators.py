"""PCF, CDA, CFE, CFR and the audit, on a table whose answers are known."""

import html.parser
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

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


@pytest.fixture(scope="module")
def report(generator):
    return cfjax.audit(truth, X, Y, generator=generator)


def test_the_audit_finds_the_effect_and_what_carries_it(report):
    low, high = report.total_effect_interval
    assert low < 3 < high
    assert high - low == pytest.approx(NOISE, rel=0.4)  # it counts the fit, as no row differs
    assert report.permuted_effect < NOISE
    np.testing.assert_allclose(report.effect_range, 3, atol=NOISE)
    np.testing.assert_allclose(report.by_group["mean_change"], [3, -3], atol=NOISE)
    np.testing.assert_allclose(
        report.by_column["effect"][["p", "a", "<b>q"]], [2, 1, 0], atol=NOISE
    )
    assert report.by_column["effect"].sum() == pytest.approx(report.total_effect)
    assert report.top_rows["effect"].iloc[0] == report.row_effects.max()
    assert f"{report.total_effect:.2f}" in str(report).splitlines()[0]


def test_pcf_is_never_graded_by_its_own_generator(report, generator):
    assert generator.method_ not in set(report.trade_off["graded_by"])
    curve = report.trade_off.groupby("strength")[["error", "effect"]].mean()
    np.testing.assert_allclose(curve["error"][[0, 1]], [1, 1.7], rtol=0.05)
    assert 1e-3 < curve["effect"][1] < NOISE
    again = cfjax.audit(cfjax.PCF(truth, generator=generator).fit(X), X, sensitive="a")
    assert generator.method_ not in again.by_generator.index
    assert 1e-3 < again.total_effect < NOISE
    assert "by construction" in str(again)


def test_the_audit_notices_drift_and_unequal_gaps(generator):
    rows = X.assign(p=(X["p"] + 3 * A).mask((A == 1) & (U[:, 2] > 1)))
    text = str(cfjax.audit(lambda rows: rows["p"].fillna(0), rows, generator=generator))
    assert "generator does not fit these rows" in text
    assert "Leaves out any effect through whether 'p' is missing" in text


def test_a_model_sees_each_rows_own_label(generator):
    rows = X.set_axis(X.index + 7)
    fair = cfjax.PCF(lambda part: part.index, generator=generator).fit(rows)
    np.testing.assert_allclose(fair.predict(rows), rows.index)
    with pytest.raises(ValueError, match="already trained"):
        fair.set_params(generator__method="shift")


def test_the_page_is_whole_and_keeps_text_as_text(report, tmp_path):
    report.to_html(tmp_path / "page.html")
    text, tags = (tmp_path / "page.html").read_text(encoding="utf-8"), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text)
    assert [found["src"][:14] for tag, found in tags if tag == "img"] == ["data:image/svg"] * 2
    assert "&lt;b&gt;q" in text
    assert not re.search(r"<b>q|<script|https?:|\bnan\b", re.sub(r'src="[^"]*"', "", text))
    assert re.findall("<h2>(.*?)</h2>", text)[0] == "Assumptions"
