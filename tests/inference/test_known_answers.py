"""Counterfactuals from the textbooks.

Primer: Pearl, Glymour and Jewell, *Causal Inference in Statistics*, 2016.
Causality: Pearl, *Causality*, second edition, 2009.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from cfjax import SCM, Var, effects, expectation, probability
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")
x, y, h, d = map(Var, "xyhd")


@pytest.mark.parametrize("law", [dist.Normal(), dist.Laplace(0.3, 2.0)])
def test_encouragement(key, law):  # Primer 4.2.3
    model = SCM(
        {"ux": law, "uh": law, "uy": law},
        {
            "x": lambda ux: ux,
            "h": lambda x, uh: 0.5 * x + uh,
            "y": lambda x, h, uy: 0.7 * x + 0.4 * h + uy,
        },
    )
    given = (x == 0.5) & (h == 1) & (y == 1.5)
    assert_right(expectation(key, model, y.do(h=2), given, num_samples=1000), 1.9, within=1e-5)


def test_three_types(key):  # Primer 4.3.1
    model = SCM(
        {"u": dist.Categorical(jnp.array([1 / 2, 1 / 3, 1 / 6]))},
        {"x": lambda u: u + 1, "y": lambda x, u: x + u + 1},
    )
    y1, y2, y3 = (y.do(x=value) for value in (1, 2, 3))
    events = [y2 == 3, (y2 > 3) & (y1 < 4), (y1 < 4) & (y - x > 1), y3 > y]
    estimate = probability(key, model, events, given=[None, None, None, y > 2])
    assert_right(estimate, [1 / 2, 1 / 3, 1 / 3, 2 / 3], within=0)
    assert set(estimate.method) == {"exact"}


def test_mediation(key):  # Primer, tables 4.6 and 4.7
    model = SCM(
        {"ut": dist.Bernoulli(0.5), "um": dist.Uniform(), "uy": dist.Uniform()},
        {
            "t": lambda ut: ut,
            "m": lambda t, um: (um < jnp.array([0.4, 0.75])[t]).astype(int),
            "y": lambda t, m, uy: uy < jnp.array([[0.2, 0.3], [0.4, 0.8]])[t, m],
        },
    )
    assert_right(effects.nde(key, model, "t", "y", "m"), 0.32)
    assert_right(effects.nie(key, model, "t", "y", "m"), 0.035)
    total = effects.ate(key, model, "t", "y", method="rejection")
    assert_right(total, 0.46)
    # Y₁ ≥ Y₀ in every unit. Two independent means would have an error 27% larger.
    assert total.stderr == pytest.approx((0.46 * 0.54 / 100_000) ** 0.5, rel=0.01)


@pytest.mark.parametrize("method", ["auto", "importance"])
def test_nervous_rifleman(key, method):  # Causality 7.1.3
    p, q = 1e-8, 3e-9
    model = SCM(
        {"u": dist.Bernoulli(p), "w": dist.Bernoulli(q)},
        {"c": lambda u: u, "a": lambda c, w: c | w, "b": lambda c: c, "d": lambda a, b: a | b},
    )
    estimate = probability(key, model, d.do(a=0) == 0, given=d == 1, method=method)
    assert_right(estimate, q * (1 - p) / (p + q - p * q))


@pytest.mark.parametrize(
    ("noises", "equations", "answers"),
    [
        ("u", {"x": lambda u: u, "b": lambda u: u, "y": lambda x, b: x | b}, (0, 1, 0.5)),
        ("uv", {"x": lambda v: v, "y": lambda x, u: x == u}, (1, 1, 0.5)),
    ],
    ids=["firing squad", "coin bet"],
)
def test_probabilities_of_causation(key, noises, equations, answers):  # Causality 9.3
    model = SCM(dict.fromkeys(noises, dist.Bernoulli(0.5)), equations)
    for effect, answer in zip((effects.pn, effects.ps, effects.pns), answers, strict=True):
        estimate = effect(key, model, "x", "y")
        assert (estimate.value, estimate.stderr, estimate.reliable) == (answer, 0, True)


def test_effects_on_the_treated_under_confounding(key):
    model = SCM(
        {"u": dist.Bernoulli(0.25), "v": dist.Bernoulli(0.5)},
        {"x": lambda u, v: u | v, "m": lambda x, u: x + u, "y": lambda x, m: 5 * x * m},
    )
    # P(U = 1 | X = 1) = 0.4.
    assert_right(effects.ate(key, model, "x", "y"), 5 * 1.25)
    assert_right(effects.ett(key, model, "x", "y"), 5 * 1.4)
    assert_right(effects.ett(key, model, "x", "y", given=[None, Var("m") == 2]), [7, 10])
    assert_right(effects.ctf_de(key, model, "x", "y", ["m"]), 5 * 0.4)
    assert_right(effects.ate(key, model, "x", y > 6, given=Var("m") > 0), 0.4)


def test_gaussian_tails(key):
    model = SCM(
        {"ux": dist.Bernoulli(0.5), "uy": dist.Normal()},
        {"x": lambda ux: ux, "y": lambda x, uy: x + uy},
    )
    t = np.array([3, 6, 9, 50])
    estimate = probability(key, model, (y.do(x=1) > t + 1) & (y.do(x=0) > t))
    assert_right(estimate[:3], [1.349898e-3, 9.865876e-10, 1.128588e-19], within=1e-3)
    assert estimate.log_value[3] == pytest.approx(stats.norm.logsf(50), abs=1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_axioms_in_a_random_model(key, seed):
    rng = np.random.default_rng(seed)

    def table(*names):
        values = jnp.array(rng.integers(3, size=[3] * len(names)))
        return names, lambda *inputs: values[inputs]

    model = SCM(
        {name: dist.Categorical(rng.dirichlet(np.ones(3))) for name in "uvw"},
        {"x": table("u", "v"), "h": table("x", "w"), "y": table("x", "h", "u")},
    )
    a, b = np.mgrid[:3, :3]
    events = [x.do(x=a) == a, (y.do(x=a) == b) & (x == a), (y == b) & (x == a)]
    effective, forced, seen = probability(key, model, events).value
    np.testing.assert_allclose(effective, 1)
    np.testing.assert_array_equal(forced, seen)
    assert seen.sum() == pytest.approx(1)
