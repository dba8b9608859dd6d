"""What must hold of every generator, whatever its weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cfjax import generators
from cfjax.generators import CVAE, DCEVAE, ILDVAE, ILDFlow, Shift, Transport, TriangularFlow
from cfjax.nn.mlp import MLP
from cfjax.tables import Column, Layout
from tests.helpers import long, perturb

pytestmark = pytest.mark.usefixtures("unoptimised")

CONTINUOUS = Layout([Column("p"), Column("flag", "binary", affected=False), Column("q")])
MIXED = Layout(
    [*CONTINUOUS.columns, Column("c", "categorical", levels="abc"), Column("b", "binary")]
)
CASES = {
    "shift": Shift(CONTINUOUS, 3),
    "cvae": CVAE(CONTINUOUS, 3),
    "cvae_mixed": CVAE(MIXED, 3),
    "dcevae": DCEVAE(CONTINUOUS, 3),
    "dcevae_mixed": DCEVAE(MIXED, 3),
    "ild_vae": ILDVAE(CONTINUOUS, 3),
    "ild_vae_mixed": ILDVAE(MIXED, 3),
    "ild_flow": ILDFlow(CONTINUOUS, 3),
    "ild_coupling": ILDFlow(CONTINUOUS, 3, mixing="coupling", depth=2),
    "transport": Transport(CONTINUOUS, 3),
    "triangular": TriangularFlow(CONTINUOUS, 3, order=("q", "p")),
    "triangular_mixed": TriangularFlow(MIXED, 3, order=("c", "q", "b", "p")),
}
VARIANTS = ("dcevae", "ild_vae", "ild_coupling", "triangular")
KEY = jax.random.key(0)


def rows(size, count=30):
    rng = np.random.default_rng(1)
    p, q, flag, b = *rng.normal(size=(2, count)), *rng.integers(2, size=(2, count))
    x = np.column_stack([p, flag, q, np.eye(3)[rng.integers(3, size=count)], b])
    return jnp.asarray(x[:, :size]), jnp.arange(count) % 3


@pytest.fixture(scope="module", params=[*sorted(CASES.keys() - VARIANTS), *long(*VARIANTS)])
def case(request):
    generator = CASES[request.param].clone(training=None)
    x, a = rows(generator.layout.size)
    return generator, perturb(generators.fit(KEY, generator, x, a), 0.1), x, a


def test_a_code_gives_its_own_row_back(case):
    generator, params, x, a = case
    codes = generators.abduct(KEY, generator, params, x, a)
    np.testing.assert_allclose(generators.generate(generator, params, codes, a), x, atol=1e-4)


def test_counterfactuals_are_valid_rows_that_keep_unaffected_columns(case):
    generator, params, x, a = case
    worlds = np.asarray(generators.counterfactuals(KEY, generator, params, x, a).worlds)
    assert (worlds[np.arange(len(x)), :, a] == x[:, None]).all()
    assert (worlds[..., 1] == x[:, None, None, 1]).all()
    assert np.ptp(worlds[..., [0, 2]], axis=2).max(axis=-1).min() > 0
    if generator.layout == MIXED:
        assert np.isin(worlds[..., 3:], (0, 1)).all()
        assert (worlds[..., 3:6].sum(axis=-1) == 1).all()


def test_a_rows_result_depends_on_that_row_alone(case):
    generator, params, x, a = case
    others = jnp.arange(len(x))[::-1] % 7
    first = generators.counterfactuals(KEY, generator, params, x, a)
    second = generators.counterfactuals(KEY, generator, params, x[others], a[others])
    np.testing.assert_allclose(second.worlds, first.worlds[others], atol=1e-5)


def test_moving_through_a_third_group_changes_nothing(case):
    generator, params, x, a = case
    if generator.layout == MIXED:
        assert generator.noise_size > 0  # a distribution, so there is no single row to compose
        return
    direct = generators.counterfactuals(KEY, generator, params, x, a)
    via = (a + 1) % 3
    moved = direct.worlds[jnp.arange(len(x)), 0, via]
    indirect = generators.counterfactuals(KEY, generator, params, moved, via)
    np.testing.assert_allclose(indirect.worlds, direct.worlds, atol=1e-3)


def test_an_outlier_gives_finite_rows(case):
    generator, params, x, a = case
    x = x.at[0, 0].set(1e6).at[1, 0].set(-1e6)
    assert jnp.isfinite(generators.counterfactuals(KEY, generator, params, x, a).worlds).all()


@pytest.mark.parametrize("name", ["ild_flow", *long("cvae")])
def test_counterfactuals_have_gradients(name):
    generator, (x, a) = CASES[name], rows(3)
    params = perturb(generators.fit(KEY, generator.clone(training=None), x, a), 0.1)

    @jax.jit
    def moved(step):
        rows = generators.counterfactuals(KEY, generator, params, x.at[:, 0].add(step), a)
        return rows.worlds.mean()

    slope = (moved(0.01) - moved(-0.01)) / 0.02
    np.testing.assert_allclose(jax.grad(moved)(0.0), slope, atol=2e-3)


X, A = rows(7)


@pytest.mark.parametrize(
    ("x", "a", "message"),
    [
        (X[:, :5], A, r"expected x of shape \(rows, 7\).*got \(30, 5\)"),
        (X, A[:9], r"got \(30, 7\) and \(9,\)"),
        (X, A + 1, r"0\.\.2; got group 3"),
        (X, A * 1.0, "integer group indices"),
        (X, A % 2, "group 2 has 0 rows"),
        (X.at[:2, 2].set(jnp.nan), A, "'q' has 2 missing"),
        (X.at[0, 6].set(2), A, "'b' is binary"),
        (X.at[0, 3:6].set(0), A, "'c' must have exactly one"),
    ],
)
def test_bad_rows_are_named(x, a, message):
    with pytest.raises(ValueError, match=message):
        generators.fit(KEY, Shift(MIXED, 3), x, a)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ILDFlow(MIXED), "'c' is categorical; use ILDVAE"),
        (lambda: Transport(MIXED), "'c' is categorical; use TriangularFlow"),
        (lambda: TriangularFlow(CONTINUOUS, order=("p",)), r"each of \['p', 'q'\] once"),
        (lambda: ILDFlow(CONTINUOUS, sparsity=3), r"sparsity must lie in 1\.\.2"),
        (lambda: ILDVAE(MIXED, variant="sparse"), "can, relax_can, dense"),
        (lambda: CVAE(MIXED, residual="keep"), "kept, resampled, dropped"),
        (lambda: CVAE(MIXED, 1), "at least 2"),
        (lambda: generators.make("gan", MIXED), "shift, cvae, dcevae, ild"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_unscaled_columns_and_old_keys_are_refused():
    with pytest.raises(ValueError, match=r"'p' has mean .* standardise"):
        generators.fit(KEY, CVAE(MIXED, 3), X.at[:, 0].add(50), A)
    with pytest.raises(ValueError, match="PRNGKey"):
        generators.fit(jax.random.PRNGKey(0), Shift(MIXED, 3), X, A)


class _Flat(nn.Module):
    """Needs a batch axis."""

    @nn.compact
    def __call__(self, *inputs):
        return nn.Dense(6)(inputs[0].reshape(-1, 4))


def _then(layer):
    return nn.Sequential([MLP((4,), 6), layer])


@pytest.mark.parametrize("kind", [CVAE, ILDVAE])
@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        (MLP((4,), 5), r"decoder must give shape \(2, 6\)"),
        (_Flat(), r"decoder must give shape \(6,\)"),
        (_Flat, "must be an instance"),
        (_then(nn.Dropout(0.2, deterministic=False)), "Dropout"),
        (_then(nn.BatchNorm(use_running_average=True)), "BatchNorm"),
        (_then(nn.BatchNorm(use_running_average=False)), "BatchNorm"),
    ],
)
def test_an_own_network_that_cannot_serve_is_refused(kind, decoder, message):
    x, a = np.random.default_rng(0).normal(size=(40, 6)), np.arange(40) % 2
    with pytest.raises(TypeError if decoder is _Flat else ValueError, match=message):
        generators.fit(KEY, kind(Layout.continuous(6), latent_size=4, decoder=decoder), x, a)
