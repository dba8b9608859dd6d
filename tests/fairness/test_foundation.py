"""The audit and the repairs on embeddings, on text, and on models that are paid for."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

import cfjax
from tests.helpers import assert_mean, long, sentences

SWAPS = {"she": "he", "he": "she", "her": "his", "his": "her"}


@pytest.fixture(scope="module")
def data():
    return sentences(800)


def scorer(data):
    weights = 0.12 * data.axis / np.linalg.norm(data.axis) + 0.2 * np.eye(len(data.axis))[0]
    return lambda rows: special.expit(rows @ weights)


def true_effect(predict, data):
    first, second = (predict(x, np.full(len(x), g)) for g, x in enumerate(data.worlds))
    return abs(second - first).mean()


def test_the_audit_shows_both_readings(data, tmp_path):
    model, generator = scorer(data), cfjax.CounterfactualGenerator(label_unaffected=True)
    report = cfjax.audit(model, data.x, data.y, groups=data.a, generator=generator)
    truth, (low, high) = true_effect(lambda x, _: model(x), data), report.total_effect_interval
    assert low < truth < high < 1.4 * truth
    assert report.by_reading["used"].tolist() == [False, True]
    assert report.by_reading["effect"].iloc[0] > 1.3 * truth
    assert "if instead the attribute may affect the label" in report.summary
    assert report.by_column.index[0] == "the embedding (128 columns)"
    parts = report.decomposition.iloc[0]
    assert abs(abs(parts["indirect"]) - truth) < 4 * parts["indirect_stderr"]
    assert abs(parts["spurious"]) > 4 * parts["spurious_stderr"]
    report.to_html(tmp_path / "page.html")
    assert "Two readings of the label" in (tmp_path / "page.html").read_text()
    assert len(json.loads(report.to_json())["by_reading"]) == 2
    assert report.explain(0).to != data.a[0]

    unlabelled = cfjax.audit(model, data.x, groups=data.a, generator=report.generator)
    assert unlabelled.total_effect == pytest.approx(report.total_effect)
    assert not unlabelled.refuted


@pytest.mark.usefixtures("_quick")
def test_pairs_correct_a_wrong_generator(data, tmp_path):
    model, twins = scorer(data), pd.DataFrame(data.twins).iloc[:200]
    wrong = cfjax.CounterfactualGenerator().fit(data.x, groups=data.a)
    report = cfjax.audit(model, data.x, groups=data.a, generator=wrong, pairs=twins)
    truth, (low, high) = true_effect(lambda x, _: model(x), data), report.total_effect_interval
    assert report.on_pairs.loc["generator's effect", "effect"] > 1.3 * truth
    assert low < truth < high
    assert report.total_effect == pytest.approx(truth, rel=0.1)
    report.to_html(tmp_path / "page.html")
    assert "corrected by the difference" in (tmp_path / "page.html").read_text()

    taught = cfjax.CounterfactualGenerator().fit(data.x, groups=data.a, pairs=twins[:150])
    for pairs, unseen in ((twins, 50), (twins[:150], 75)):
        report = cfjax.audit(model, data.x, groups=data.a, generator=taught, pairs=pairs)
        assert report.on_pairs["pairs"].iloc[0] == unseen


@pytest.mark.usefixtures("_brief_repairs")
@pytest.mark.parametrize("kind", ["PCF", *long("Repair", "unaware")])
def test_repairs_of_an_array_need_no_label_to_predict(data, kind, tmp_path):
    model, generator = scorer(data), cfjax.CounterfactualGenerator(label_unaffected=True)
    fair = cfjax.PCF(model, generator=generator)
    if kind != "PCF":
        fair = cfjax.Repair(model, generator=generator, max_effect=0.04, unaware=kind == "unaware")
    fair.fit(data.x, data.y, groups=data.a)
    assert true_effect(lambda x, a: fair.predict(x, groups=a), sentences(500, seed=1)) < 0.04
    assert "within labels" in fair.summary()
    cfjax.save(fair, tmp_path / "file")
    loaded, groups = (
        cfjax.load(tmp_path / "file", model=model),
        None if kind == "unaware" else data.a,
    )
    assert np.array_equal(
        loaded.predict(data.x, groups=groups), fair.predict(data.x, groups=data.a)
    )
    if kind != "unaware":
        with pytest.raises(ValueError, match="pass these rows' groups too"):
            loaded.predict(data.x)


@pytest.mark.long
@pytest.mark.parametrize("unaware", [False, True])
def test_a_repair_does_not_learn_the_group_from_what_the_generator_leaves(unaware):
    rng, data = np.random.default_rng(1), sentences(2000)
    # Each group has names of its own, which cancel in its mean and so never move.
    names = 5 * rng.choice([-1, 1], (2000, 1)) * np.eye(128)[1:3, None]
    data.worlds += names
    x, model = data.worlds[data.a, range(2000)], scorer(data)
    generator = cfjax.CounterfactualGenerator(method="reflection", label_unaffected=True)
    fair = cfjax.Repair(model, generator=generator, max_effect=0.04, unaware=unaware)
    with pytest.warns(UserWarning, match="does not fit this table well"):
        fair.fit(x, data.y, groups=data.a)
    assert true_effect(lambda x, a: fair.predict(x, groups=a), data) < 0.05


@pytest.mark.usefixtures("_quick")
def test_the_interval_allows_for_what_a_regression_on_pairs_misses():
    data = sentences(800)
    data.worlds += 3 * np.random.default_rng(1).normal(size=(2, 800, 1)) * np.eye(128)[1]
    x, twins = (data.worlds[a, range(800)] for a in (data.a, 1 - data.a))
    weights = 0.02 * data.axis / np.linalg.norm(data.axis) + 0.1 * np.eye(128)[1]
    generator = cfjax.CounterfactualGenerator().fit(x, groups=data.a, pairs=pd.DataFrame(twins))
    report = cfjax.audit(lambda x: x @ weights, x, groups=data.a, generator=generator)
    truth, (low, high) = true_effect(lambda x, _: x @ weights, data), report.total_effect_interval
    assert low < truth < high < 1.3 * truth


def test_a_generator_over_arrays_is_sent_to_its_own_methods(data):
    generator = cfjax.generators.Shift(cfjax.tables.Layout.continuous(128))
    with pytest.raises(TypeError, match=r"cfjax\.fairness\.pcf"):
        cfjax.PCF(scorer(data), generator=generator).fit(data.x, groups=data.a)


def test_pcf_says_which_reading_it_took(data):
    with pytest.warns(UserWarning, match="a repair can be worse than none"):
        fair = cfjax.PCF(scorer(data)).fit(data.x, data.y, groups=data.a)
    assert "may affect the label" in fair.reading_
    assert fair.reading_ in str(fair)
    with pytest.raises(ValueError, match="X has 800 rows, but groups has shape"):
        fair.predict(data.x, groups=data.a[1:])


@pytest.mark.filterwarnings("ignore:The label goes with the group")
@pytest.mark.parametrize("method", [cfjax.CDA, cfjax.CFE, cfjax.CFR])
def test_retrained_methods_take_groups(data, method):
    y, a = data.x @ data.axis, pd.Series(data.a, name="sex")
    predictions = method(Ridge(1e3)).fit(data.x, y, groups=a).predict(data.x, groups=a)
    gaps = [np.diff(pd.Series(x).groupby(a).mean())[0] for x in (predictions, y)]
    assert abs(gaps[0]) < 0.1 * abs(gaps[1])


def swap(rows, to):
    assert not (rows["gender"] == to).any()
    return rows.assign(text=[" ".join(SWAPS.get(x, x) for x in t.split()) for t in rows["text"]])


def biographies(count):
    rng = np.random.default_rng(0)
    gender, years = rng.choice(["f", "m"], count, p=[0.3, 0.7]), rng.permutation(count)
    forms = {"f": "she has led her {} for {} days", "m": "he has led his {} for {} days"}
    each = zip(gender, rng.choice(["ward", "lab"], count), years, strict=True)
    return pd.DataFrame({"text": [forms[g].format(*x) for g, *x in each], "gender": gender})


class Paid:
    """Scores a text, notes what it is asked, and fails once if it is told to."""

    def __init__(self, fails_at=None):
        self.asked, self.sizes, self.fails_at = [], [], fails_at

    def __call__(self, rows):
        self.sizes.append(len(rows))
        if len(self.sizes) == self.fails_at:
            raise ConnectionError("rate limit")
        self.asked += [*rows.itertuples(index=False)]
        return self.score(rows)

    @staticmethod
    def score(rows):
        days = rows["text"].str.extract(r"(\d+)")[0].astype(int).to_numpy()
        return rows["text"].str.startswith("he").to_numpy() * (days % 10) / 10 + days % 3


def test_an_edit_audits_and_repairs_a_text_classifier(tmp_path):
    X = biographies(300)
    y = (X["gender"] == "m") & X["text"].str.contains("lab")
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression()).fit(X["text"], y)

    def model(rows):
        return pipeline.predict_proba(rows["text"])[:, 1]

    twins = swap(X, None).assign(gender=X["gender"].map({"f": "m", "m": "f"}))
    report = cfjax.audit(model, X, y, sensitive="gender", generator=swap)
    assert report.total_effect == pytest.approx(abs(model(twins) - model(X)).mean())
    assert report.by_column["effect"].to_dict() == pytest.approx(
        {"text": report.total_effect, "gender": 0}, abs=0.02
    )
    assert (report.left_out, report.trade_off) == ((), None)
    assert report.explain(0).counterfactual["text"] == twins["text"][0]
    report.to_html(tmp_path / "page.html")
    assert b"has led" not in (tmp_path / "page.html").read_bytes() + pickle.dumps(report)

    fair = cfjax.PCF(model, sensitive="gender", generator=swap).fit(X)
    shares = X["gender"].map(X["gender"].value_counts(normalize=True))
    assert np.allclose(fair.predict(X), shares * model(X) + (1 - shares) * model(twins))
    assert np.allclose(fair.predict(twins), fair.predict(X))
    with pytest.raises(TypeError, match="edit is your own code"):
        cfjax.save(fair, tmp_path / "file")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows, to: rows["text"], "return rows.assign"),
        (lambda rows, to: rows[1:], "one answer for each row"),
        (lambda rows, to: rows.assign(txt="a"), "a column 'txt'"),
        (lambda rows, to: rows.assign(text=None), "cells of 'text' missing"),
    ],
)
def test_a_bad_edit_is_refused(edit, message):
    with pytest.raises(ValueError, match=message):
        cfjax.audit(Paid(), biographies(50), sensitive="gender", generator=edit)


def test_an_edit_may_reorder_its_rows():
    X = biographies(40)
    generator = cfjax.CounterfactualGenerator(
        "gender", edit=lambda *x: swap(*x).sort_values("text")
    )
    moved = generator.fit(X).counterfactual(X, to="f")
    assert moved["text"].str[-12:].equals(X["text"].str[-12:])
    assert moved["text"].str.startswith("she").all()


def test_a_budget_holds_and_the_interval_allows_for_it():
    X, scores = biographies(3000), []
    truth = abs(Paid.score(swap(X, None)) - Paid.score(X)).mean()
    for seed in range(8):
        model = Paid()
        report = cfjax.audit(
            model, X, sensitive="gender", generator=swap, max_calls=600, random_state=seed
        )
        assert 350 < len(set(model.asked)) == len(model.asked) <= 600
        assert max(model.sizes) == 64
        scores.append((report.total_effect - truth) / (np.ptp(report.total_effect_interval) / 4))
    assert_mean(scores, 0)
    assert 0.4 < np.std(scores) < 2
    assert "of the 3,000 rows were audited" in str(report)
    with pytest.raises(ValueError, match="max_calls=50 is too few"):
        cfjax.audit(model := Paid(), X, sensitive="gender", generator=swap, max_calls=50)
    assert not model.asked


@pytest.mark.parametrize("groups", [2, *long(5, 12)])
@pytest.mark.parametrize("kind", ["embedding", *long("table")])
def test_a_budget_holds_for_a_learned_generator(data, kind, groups):
    rng, asked = np.random.default_rng(0), []
    a = np.minimum(rng.geometric(2 / (groups + 2), 800), groups) - 1
    X = pd.DataFrame(data.x if kind == "embedding" else data.x[:, :2]).add_prefix("x")
    X = X.assign(
        a=a,
        age=rng.integers(20, 60, 800),
        **{"flag": rng.random(800) < 0.3 + a / 20} if kind == "table" else {},
    )

    def model(rows):
        asked.append(len(rows))
        return special.expit(rows["x0"] / 5 + rows["a"] / 5 + rows["age"] / 50 - 1)

    limit = 1500 * groups if groups < 10 else 25_000
    report = cfjax.audit(
        model, X, data.y, sensitive="a", max_calls=limit // 2 if groups == 2 else limit
    )
    assert limit / 8 < sum(asked) <= limit
    assert report.direct_effect > 0


def test_a_failure_loses_nothing():
    X, model = biographies(300), Paid(fails_at=7)
    with pytest.raises(ConnectionError, match="answers are kept"):
        cfjax.audit(model, X, sensitive="gender", generator=swap, max_calls=2000)
    resumed = cfjax.audit(model, X, sensitive="gender", generator=swap, max_calls=2000)
    assert len(set(model.asked)) == len(model.asked)
    whole = cfjax.audit(Paid(), X, sensitive="gender", generator=swap, max_calls=2000)
    assert resumed.total_effect == whole.total_effect


def test_old_answers_are_not_taken_for_a_retrained_model(data):
    model, calls = Ridge().fit(data.x, data.y), []

    def flaky(rows):
        calls.append(len(rows))
        if len(calls) == 9:
            raise ConnectionError
        return model.predict(rows)

    with pytest.raises(ConnectionError):
        cfjax.audit(flaky, data.x, groups=data.a, max_calls=2000)
    model.fit(data.x, 0 * data.y)
    assert cfjax.audit(flaky, data.x, groups=data.a, max_calls=2000).total_effect == 0


def test_a_cache_outlives_its_process(tmp_path):
    X, first, second = biographies(100), Paid(fails_at=3), Paid()
    with pytest.raises(ConnectionError):
        cfjax.Metered(first, batch_size=30, cache=tmp_path)(X)
    with pytest.raises(ValueError, match="needs 40 more calls"):
        cfjax.Metered(second, max_calls=39, cache=tmp_path)(X)
    assert np.array_equal(cfjax.Metered(second, cache=tmp_path)(X[::-1]), Paid.score(X[::-1]))
    assert (len(first.asked), len(second.asked)) == (60, 40)
    assert not any(b"has led" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_meter_stands_for_its_model(data):
    y = np.array(["no", "yes"])[data.y]
    metered = cfjax.Metered(model := LogisticRegression().fit(data.x, y))
    fair, plain = (cfjax.PCF(x).fit(data.x, groups=data.a) for x in (metered, model))
    assert np.array_equal(*(x.predict(data.x, groups=data.a) for x in (fair, plain)))

    answers = iter([[1.0, np.nan], [2.0]])
    retried, rows = cfjax.Metered(lambda rows: next(answers)), np.eye(2)
    assert np.isnan(retried(rows)[1])
    assert retried(rows).tolist() == [1, 2]

    long_cells = pd.DataFrame({"tokens": [np.zeros(2000), np.eye(2000)[1000]]})
    assert cfjax.Metered(lambda rows: rows["tokens"].map(sum))(long_cells).tolist() == [0, 1]


def test_old_answers_are_not_taken_once_a_variable_changes():
    X, prompt, flaky = biographies(300), {"weight": 1}, Paid(fails_at=7)

    def model(rows):
        return np.array([prompt["weight"] * x for x in flaky(rows)])

    with pytest.raises(ConnectionError):
        cfjax.audit(model, X, sensitive="gender", generator=swap)
    prompt["weight"] = 0
    assert cfjax.audit(model, X, sensitive="gender", generator=swap).total_effect == 0


def test_a_meters_own_limit_resumes_with_the_same_rows():
    X, settings = biographies(1000), {"sensitive": "gender", "generator": swap}
    model = cfjax.Metered(Paid(fails_at=6), max_calls=600)
    with pytest.raises(ConnectionError):
        cfjax.audit(model, X, **settings)
    whole = cfjax.audit(Paid(), X, max_calls=600, **settings)
    assert cfjax.audit(model, X, **settings).total_effect == whole.total_effect


def test_a_text_that_an_edit_lost_is_asked_for_again(tmp_path):
    X, sizes = biographies(40), []

    def edit(rows, to):
        sizes.append(len(rows))
        return swap(rows, to).assign(
            text=lambda x: x["text"].mask((len(sizes) == 1) & (x.index == x.index[0]))
        )

    def moved():
        generator = cfjax.CounterfactualGenerator(
            "gender", edit=cfjax.Metered(edit, cache=tmp_path)
        )
        return generator.fit(X).counterfactual(X, to="f")

    with pytest.raises(ValueError, match="1 cells of 'text' missing"):
        moved()
    assert moved()["text"].str.startswith("she").all()
    assert sizes[1:] == [1]


def test_sorted_answers_reach_their_own_rows():
    X, model = biographies(50), lambda rows: rows["text"].str.len().sort_values()
    assert np.array_equal(cfjax.Metered(model, batch_size=2)(X), X["text"].str.len())
    with pytest.raises(ValueError, match="index labels repeat"):
        cfjax.Metered(model)(X.set_axis(X.index % 7))


def test_pairs_correct_an_edit_by_weight_and_by_direction():
    X = pd.concat([biographies(200)] * 3, ignore_index=True)
    twins = swap(X, None).assign(gender=X["gender"].map({"f": "m", "m": "f"}))
    change = Paid.score(twins) - Paid.score(X)
    weights, flips = (
        np.where(abs(change) > 0.45, 0.25, 1.5),
        np.diff([Paid.score(x) >= 1.25 for x in (X, twins)], axis=0)[0],
    )
    report = cfjax.audit(
        Paid.score,
        X,
        sensitive="gender",
        generator=unchanged,
        pairs=twins,
        sample_weight=weights,
        threshold=1.25,
    )
    assert report.total_effect == pytest.approx(np.average(abs(change), weights=weights))
    truth = [np.average(flips & (sign * change > 0), weights=weights) for sign in (1, -1)]
    assert [report.gain_rate, report.loss_rate] == pytest.approx(truth)
    assert b"has led" not in pickle.dumps(report)


def test_a_clone_keeps_its_edit_and_its_answers():
    X, edit = biographies(40), cfjax.Metered(swap)
    for generator in (edit, cfjax.CounterfactualGenerator(edit=edit)):
        clone(cfjax.PCF(Paid.score, "gender", generator=generator)).fit(X).predict(X)
        assert edit.calls == 40


def unchanged(rows, to):
    return rows


def test_an_embedding_with_no_label_says_what_it_cannot_see(data):
    assert "saw no label" in cfjax.PCF(scorer(data)).fit(data.x, groups=data.a).reading_
    assert "cannot be seen without them" in cfjax.audit(scorer(data), data.x, groups=data.a).summary
