import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import cfjax
from cfjax import SCM, Var
from tests.helpers import assert_mean, assert_right

x, y = Var("x"), Var("y")


@pytest.fixture(scope="module")
def model():
    noise = {"ux": dist.Normal(), "uy": dist.Normal()}
    return SCM(noise, {"x": lambda ux: ux, "y": lambda x, uy: x + uy})


def test_units_have_the_counterfactual_law_given_rare_evidence(key, model):
    seen, moved = (model.sample(key, 3000, do, given=y == 8) for do in ({}, {"x": 0}))
    np.testing.assert_allclose(seen["y"], 8, rtol=1e-5)
    np.testing.assert_allclose(moved["y"], seen["y"] - seen["x"], atol=1e-5)
    assert stats.kstest(moved["y"], stats.norm(4, 0.5**0.5).cdf).pvalue > 0.001
    assert len(np.unique(moved["y"])) > 2800


def test_quantiles_and_their_errors(key, model):
    found = cfjax.quantile(key, model, y.do(x=0), [0.05, 0.9, 1e-9], given=y == 8)
    law = stats.norm(4, 0.5**0.5)
    assert_right(found[:2], law.ppf([0.05, 0.9]))
    assert found.stderr[1] == pytest.approx(
        (0.09 / found.ess[1]) ** 0.5 / law.pdf(law.ppf(0.9)), 0.4
    )
    assert "too few" in found.reason[2]


@pytest.mark.parametrize("level", [0, 1, 90, np.nan])
def test_a_level_is_a_probability(key, model, level):
    with pytest.raises(ValueError, match="between 0 and 1"):
        cfjax.quantile(key, model, y, level)


def test_a_relative_intervention_moves_each_unit(key, model):
    before, move = model.sample(key, 5), lambda key: model.sample(key, 5, {"x": x + np.arange(5)})
    for after in (move(key), jax.jit(move)(key)):
        np.testing.assert_allclose(after["y"] - before["y"], np.arange(5), atol=1e-5)


def test_a_relative_intervention_moves_each_row(key, model):
    frame = pd.DataFrame({"x": [0.1, 1.23456789], "y": [0.5, 1.0]}, index=[7, 3])
    moved = cfjax.counterfactual(key, model, frame, {"x": x + 0.1 * (y > 0.7)})
    assert moved["x"].tolist() == [0.1, 1.23456789 + 0.1]
    np.testing.assert_allclose(moved["y"], [0.5, 1.1], atol=1e-4)
    with pytest.raises(ValueError, match="rests on the noise 'uy'"):
        cfjax.counterfactual(key, model, frame[["x"]], {"x": y})


def test_a_new_mechanism_meets_the_same_units(key, model):
    other = model.replace({"x": lambda ux, w: ux + w}, {"w": dist.Normal(3)})
    old, new = model.sample(key, 2000), other.sample(key, 2000)
    np.testing.assert_allclose(new["y"] - new["x"], old["y"] - old["x"], atol=1e-5)
    assert_mean(new["x"], 3)
    with pytest.raises(ValueError, match="to replace must be one of x, y; got 'z'"):
        model.replace({"z": lambda: 0})
    with pytest.raises(ValueError, match="no equation takes the noise 'u'"):
        model.replace(noise={"u": dist.Normal()})
