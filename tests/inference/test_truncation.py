"""What truncation rests on: bounds that are never too tight, and each law's far quantiles."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from cfjax.inference.jaxpr import intervals, inverses, trends
from cfjax.inference.noise import normal, space
from cfjax.scm.tape import Tape

pytestmark = pytest.mark.usefixtures("unoptimised")


def mechanisms(u):
    vector = jnp.stack([u, -u, u**2])
    return [
        *(jnp.sin(3 * u), jnp.cos(u) * u, u**3 - 2 * u, 1 / u, u**-2, abs(u - 1), 2.0**u),
        *(jax.nn.softplus(-u), jax.nn.relu(u), jax.nn.gelu(u), jnp.clip(u, -1, 1), u % 1),
        *(jnp.where(u > 0, -u, jnp.exp(u)), jnp.floor(u) == 1, ~(u < 0.5), u.astype(int) & 1),
        *(jnp.sort(vector)[1], jnp.array([1.0, -2, 3]) @ vector, vector.max(), vector.prod()),
        *(jnp.array([3.0, -1, 2])[vector.argmin()], jax.lax.cond(u > 1, jnp.sin, jnp.negative, u)),
    ]


def test_bounds_hold_every_value_in_the_interval():
    rng = np.random.default_rng(0)
    points = rng.normal(0, 2, (500, 1)) + 10 ** rng.uniform(-3, 1, (500, 1)) * rng.random((500, 30))
    tape = Tape(mechanisms, 0.0)

    def bounds(u):
        return intervals.enclose(tape, [intervals.Interval(u.min(), u.max())])

    values = jax.jit(jax.vmap(jax.vmap(mechanisms), out_axes=1))(points)
    for index, (low, high, valid, _) in enumerate(jax.jit(jax.vmap(bounds))(points)):
        value = np.asarray(values[index], float)
        slack = 1e-5 * (1 + abs(value))
        assert np.all((low <= value + slack) & (value - slack <= high) | ~valid), index


def monotone(u):
    softplus, erfinv = jax.nn.softplus, jax.scipy.special.erfinv
    return [
        *(2 - 3 * u, jnp.tanh(u), -jnp.exp(u / 2), (1 - u) ** 3 / 5, jax.nn.sigmoid(2 * u - 1)),
        *(jnp.log(softplus(-u) + 0.1), erfinv(jnp.tanh(u / 4)), jnp.arctan(jnp.sinh(u) - 1)),
        *(jnp.sqrt(jnp.exp(u)), jnp.cbrt(u), jnp.log1p(jnp.expm1(u) / 2), jnp.arcsinh(u)),
        *(jnp.tanh(jnp.stack([u, -u]) @ jnp.array([1.0, 2])), jax.scipy.special.erf(u)),
    ]


def test_an_inverse_gives_the_values_that_meet_a_bound():
    rng = np.random.default_rng(0)
    (u, bounds), signs = rng.normal(0, 2, (2, 5000)), rng.choice([-1.0, 1.0], 5000)

    def solve(u, bound, sign):
        def margins(u):
            return [sign * (x - bound) for x in monotone(u)]

        inside = [(low <= u) & (u <= high) for low, high in inverses.solve(Tape(margins, u))]
        return jnp.stack(inside), jnp.stack(margins(u))

    inside, margins = jax.device_get(jax.jit(jax.vmap(solve))(u, bounds, signs))
    clear = abs(margins) > 1e-4
    np.testing.assert_array_equal(inside[clear], margins[clear] > 0)


def test_only_what_is_monotone_is_inverted():
    def others(u):
        return [
            u * u,
            jnp.exp(u) - u,
            jnp.tanh(u) * u,
            1 / u,
            jnp.sin(u),
            jnp.exp(u) - jnp.exp(2 * u),
            jnp.where(u > 0, u, -u),
        ]

    assert not any(inverses.solve(Tape(others, 0.0)))


def test_a_mixture_is_tabulated_only_if_no_component_is_lost():
    def mixture(far):
        components = dist.Normal(np.array([0, far]), np.array([1, 0.05]))
        return dist.MixtureSameFamily(dist.Categorical(np.array([1 - 1e-5, 1e-5])), components)

    assert space.decompose(mixture(3.0)) is not None
    assert space.decompose(mixture(1000.0)) is None


def test_only_what_is_affine_is_called_so():
    tape = Tape(lambda u: [3 * (u - 1) / 2, u * u, jnp.floor(u), u.astype(int) + 0.0, 1 / u], 0.0)
    assert trends.is_affine(tape) == [True, False, False, False, False]


def test_the_normal_law_is_precise_in_both_tails():
    low = np.array([-40, -13, -6, -0.5, 3, 11.9, 30], np.float32)
    law = stats.truncnorm(low.astype(float), low + 0.5)
    exact = stats.norm.logpdf(low + 0.25) - law.logpdf(low + 0.25)
    np.testing.assert_allclose(jax.jit(normal.log_mass)(low, low + 0.5), exact, rtol=1e-5)
    middle = jax.jit(normal.advance)(low, exact - np.log(2))
    np.testing.assert_allclose(middle, law.median(), atol=1e-4)


@pytest.mark.parametrize(
    ("law", "reference"),
    [
        (dist.Gamma(0.5, 2.0), stats.gamma(0.5, scale=0.5)),
        (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
        (dist.StudentT(3.0, 100.0), stats.t(3, 100)),
    ],
)
def test_a_table_has_its_laws_quantiles(law, reference):
    table = space.decompose(law).marginal
    values, normals = table.values[0], table.normals[0]
    kept = abs(normals) < 7
    tails = np.minimum(reference.cdf(values), reference.sf(values))
    np.testing.assert_allclose(stats.norm.sf(abs(normals[kept])), tails[kept], rtol=2e-4)
    assert abs(normals[kept]).max() > 6.9
