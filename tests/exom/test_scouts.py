"""Causes that are too rare for a proposal's training to have met."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import norm

import cfjax
from cfjax.exom import fingerprint
from cfjax.exom.amortized import missed_modes
from cfjax.inference.statistics import reasons
from cfjax.nn import Training
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")

load = cfjax.Var("load")


def make(jump=5.0):
    noise = {"uf": dist.Bernoulli(1e-5), "us": dist.Uniform(), "u": dist.Normal()}
    equations = {
        "fault": lambda uf: uf,
        "surge": lambda us: us < 1e-4,
        "load": lambda fault, surge, u: jump * (fault | surge) + u,
    }
    return cfjax.SCM(noise, equations)


MODEL = make()


@pytest.fixture(scope="module")
def proposal():
    training = Training(epochs=1, steps_per_epoch=10, batch_size=64, learning_rate=1e-3)
    return cfjax.fit_proposal(jax.random.key(0), MODEL, worlds=1, training=training)


@pytest.mark.long
@pytest.mark.parametrize(("world", "chance"), [({"surge": False}, 1e-5), ({"fault": 0}, 1e-4)])
def test_no_answer_is_reliable_without_the_rare_cause(key, proposal, world, chance):
    limits = np.array([0, 4.5, 5]).repeat(16)
    estimate = cfjax.probability(
        key, MODEL, load.do(**world) > limits, proposal=proposal, num_samples=1000, method="learned"
    )
    assert_right(estimate[:16], (1 - chance) / 2 + chance * norm.sf(-5))
    assert not estimate.reliable[16:].any()  # the cause has over half of these events
    assert np.mean(estimate.reason[16:] == reasons.text(reasons.UNFAMILIAR)) > 0.9


def test_a_large_find_is_not_capped_before_chunks_are_averaged():
    drawn, found = np.zeros(1000), np.array([np.log(500), -np.inf])
    assert missed_modes.missed(drawn, found, found, 1) == pytest.approx(250)


def test_the_same_model_is_known_in_another_precision():
    model = cfjax.SCM({"u": dist.Normal(0, 3)}, {"x": lambda u: 1 / (1 - jax.nn.sigmoid(u))})
    other = cfjax.SCM({"u": dist.Normal(0, 3)}, {"x": lambda u: 1 / (1 - jax.nn.sigmoid(-u))})
    identity = fingerprint.signature(model), fingerprint.take(model)
    with jax.enable_x64():
        fingerprint.check(model, *identity)
        with pytest.raises(ValueError, match="the equation for 'x' differs"):
            fingerprint.check(other, *identity)


def test_a_model_that_differs_only_in_a_rare_regime_is_refused():
    identity = fingerprint.signature(MODEL), fingerprint.take(MODEL)
    fingerprint.check(make(), *identity)
    with pytest.raises(ValueError, match="the equation for 'load' differs"):
        fingerprint.check(make(jump=-50.0), *identity)
