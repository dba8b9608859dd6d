"""The audit and the repairs on embeddings."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import Ridge

import cfjax
from tests.helpers import long, sentences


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


def test_an_embedding_with_no_label_says_what_it_cannot_see(data):
    assert "saw no label" in cfjax.PCF(scorer(data)).fit(data.x, groups=data.a).reading_
    assert "cannot be seen without them" in cfjax.audit(scorer(data), data.x, groups=data.a).summary
