"""Continuous noise that is only compared with fixed numbers."""

import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from scipy.stats import norm

from cfjax import SCM, Var, probability
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")
x, y = Var("x"), Var("y")


@pytest.mark.parametrize(
    ("law", "exact"),
    [(dist.Uniform(-1, 7), 0.5 / 8), (dist.Normal(-2, 0.5), norm.sf(8) - norm.sf(9))],
)
def test_cells_are_enumerated(key, law, exact):
    model = SCM({"u": law}, {"x": lambda u: u > 2, "y": lambda u: (u >= jnp.arange(0.5, 9)).sum()})
    estimate = probability(key, model, (x == 1) & (y == 2))
    assert estimate.method == "exact"
    assert estimate.value == pytest.approx(exact, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "equation",
    [lambda u, x: u, lambda u: jnp.where(u < 0.5, u, 0), lambda u: jnp.sin(50 * u) > 0],
    ids=["copied", "selected", "waving"],
)
def test_any_other_use_keeps_the_noise_continuous(key, equation):
    model = SCM({"u": dist.Uniform()}, {"x": lambda u: u < 0.5, "y": equation})
    with pytest.raises(ValueError, match="'u' is continuous"):
        probability(key, model, (x == 1) & (y > 0), method="exact")


@pytest.mark.parametrize("equation", [lambda u, x: u > 0.75 - x / 2, lambda u: (4 * u).astype(int)])
def test_moving_cuts_and_rounding_are_eliminated(key, equation):
    model = SCM({"u": dist.Uniform()}, {"x": lambda u: u < 0.5, "y": equation})
    assert probability(key, model, (x == 1) & (y > 0), method="exact").value == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("law", "equation", "exact"),
    [
        (dist.Uniform(), lambda u: u > 0.99999, 1e-5),
        (dist.Uniform(), lambda u: u > 1 - 1e-8, 1e-8),
        (dist.Uniform(), lambda u: u < 1e-60, 1e-60),
        (dist.Uniform(2, 6), lambda u: u <= 2 + 1e-9, 2.5e-10),
        (dist.Normal(), lambda u: (u > 1) & (u < 1 + 1e-8), 1e-8 * norm.pdf(1)),
        (dist.Uniform(), lambda u: (u > 0.3) & (u < 0.1 + 0.2), 0),
    ],
)
def test_a_cell_has_the_mass_that_was_written_however_thin(key, law, equation, exact):
    estimate = probability(key, SCM({"u": law}, {"y": equation}), y == 1)
    assert (estimate.method, estimate.reliable) == ("exact", True)
    assert estimate.value == pytest.approx(exact, rel=1e-6, abs=0)


def test_importance_sampling_weighs_cells_as_enumeration_does(key):
    cuts = jnp.array([[0.1, 0.9999], [0.3, 0.999]])
    model = SCM(
        {"u": dist.Uniform(), "v": dist.Normal()},
        {"x": lambda v: (v > 4).astype(int), "y": lambda x, u: (u > cuts).sum(axis=1)[x]},
    )
    event = (y == 2) & (y.do(x=0) == 1)
    exact = norm.sf(4) * float(cuts[0, 1] - cuts[1, 1])
    for method in ("exact", "importance"):
        assert_right(probability(key, model, event, method=method, num_samples=4000), exact)


def test_enumeration_does_not_underflow(key):
    model = SCM({"u": dist.Normal()}, {"x": lambda u: u > 40, "y": lambda u: u > 40.03125})
    estimate = probability(key, model, [x == 1, y == 1], given=[None, x == 1])
    logs = norm.logsf([40, 40.03125])
    assert estimate.log_value == pytest.approx([logs[0], logs[1] - logs[0]])
    assert repr(estimate[0]) == "exp(-804.6084) (exact)"
