"""Edits of text, and models that are paid for: all that goes through a meter."""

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
