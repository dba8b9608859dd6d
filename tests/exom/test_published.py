"""The published method: its masks, its densities and its objectives."""

import functools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import cfjax
from cfjax import SCM, exom
from cfjax.exom.paper import fit, masks
from cfjax.exom.paper.conditioner import Conditioner, Context
from cfjax.exom.paper.densities import GMM, Flow
from cfjax.nn.triangular import AFFINE, SPLINE, Triangular
from tests.helpers import assert_mean

pytestmark = pytest.mark.usefixtures("unoptimised")


def random_model(rng, size):
    noise = [f"u{i}" for i in range(size + 2)]
    equations = {
        f"x{i}": (
            [noise[i]]
            + [name for name in noise[size:] if rng.random() < 0.4]
            + [f"x{j}" for j in range(i) if rng.random() < 0.4],
            lambda *inputs: sum(inputs),
        )
        for i in range(size)
    }
    return SCM(dict.fromkeys(noise, dist.Normal()), equations)


@pytest.mark.parametrize("size", [4, 7])
def test_masks_agree_with_networkx(size):
    rng = np.random.default_rng(size)
    for mask in ("mb", "mb1", "mb2") * 2:
        model = random_model(rng, size)
        names, forced = np.array(model.variables), rng.random((20, size)) < 0.3
        observed = forced | (rng.random((20, size)) < 0.5)
        found = jax.jit(jax.vmap(functools.partial(masks.boundary, model, mask)))(forced, observed)
        for cut, seen, flags in zip(forced, observed, np.asarray(found), strict=True):
            graph, given = nx.empty_graph([*model.noise, *names], nx.DiGraph), set(names[seen])
            for name, is_cut in zip(names, cut, strict=True):
                for parent in model.structure.equations[name].inputs:
                    if not is_cut or mask == "mb2" or (mask == "mb1" and parent in model.noise):
                        graph.add_edge(parent, name)
            expected = [
                [x in given and not nx.is_d_separator(graph, u, x, given - {x}) for x in names]
                for u in model.noise
            ]
            np.testing.assert_array_equal(flags, expected)
    assert (masks.boundary(model, "em", forced[0], observed[0]) == observed[0]).all()


def random_weights(module, *args, method=None):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *args, method=method))
    return jax.tree.map(lambda x: jnp.array(rng.normal(0, 0.3, x.shape), x.dtype), shapes)


def random_context(groups, events=1):
    rng = np.random.default_rng(1)
    present = np.tile([[True], [True], [False]], events)
    return Context(
        rng.normal(size=(3, 4, events)), rng.random((3, groups, 4, events)) < 0.6, present
    )


@pytest.mark.parametrize("reduction", ["attn", "wsum", "sum", "concat"])
def test_a_conditioner_keeps_to_its_masks(reduction):
    network, context = Conditioner(2, reduction, 24), random_context(3, events=5)
    x, visible = np.random.default_rng(2).normal(size=(3, 5)), np.tri(3, k=-1, dtype=bool)
    weights = random_weights(network, context, x, visible)

    def run(entries, x, context=context):
        return network.apply(weights, context._replace(entries=entries), x, visible)

    by_entry, by_x = (
        np.asarray(slopes[:, :, 0, ..., 0] != 0).any(axis=1)
        for slopes in jax.jit(jax.jacfwd(run, (0, 1)))(context.entries, x)
    )
    allowed = context.allowed[..., 0].swapaxes(0, 1) & context.present[:, :1]
    if reduction != "wsum":  # whose weights see every parameter
        np.testing.assert_array_equal(by_x, visible)
    if reduction == "sum":  # attention sees every entry
        np.testing.assert_array_equal(by_entry, allowed)
    assert by_entry[:, 2].any() == (reduction == "concat")  # padding

    first = jax.tree.map(lambda y: y[..., :1], context)
    shared, own = jax.jit(lambda: (run(first.entries, x, first), run(context.entries, x)))()
    np.testing.assert_allclose(shared[..., 0], own[..., 0], atol=1e-4)


@pytest.mark.parametrize("scalar_map", [AFFINE, SPLINE], ids=["affine", "spline"])
@pytest.mark.parametrize("ranks", [(2, 1, 0), (0, -1, 0)])
def test_a_triangular_layer_inverts_with_the_right_log_determinant(scalar_map, ranks):
    rng, ranks = np.random.default_rng(0), np.array(ranks)
    matrix = rng.normal(0, 0.3, (3, scalar_map.size, 3)) * (ranks[:, None] > ranks)[:, None]
    layer = Triangular(scalar_map, ranks, lambda x: 0.2 + matrix @ x)

    def trip(x):
        z, log_det = layer.inverse(x)
        return log_det, jax.jacfwd(lambda x: layer.inverse(x)[0])(x), *layer.forward(z)

    x = rng.normal(0, 2, (20, 3))
    log_det, jacobians, back, again = jax.jit(jax.vmap(trip))(x)
    np.testing.assert_allclose(back, x, atol=1e-3)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobians)[1], atol=1e-3)
    np.testing.assert_allclose(again, log_det, atol=1e-3)


@pytest.mark.parametrize(
    "density",
    [GMM(2, "sum", 4, 3), *(Flow(2, kind, "sum", 4, 2) for kind in ("maf", "nice", "nsf"))],
    ids=["gmm", "maf", "nice", "nsf"],
)
def test_a_density_describes_its_own_draws(key, density):
    context = random_context(2)
    density = density.bind(random_weights(density, context, np.zeros((1, 2)), method="log_prob"))

    @jax.jit
    def draw(key):
        x, log_densities = density.sample(key, context, 20_000)
        return x, log_densities, density.log_prob(context, x)

    x, log_densities, again = jax.device_get(draw(key))
    np.testing.assert_allclose(again, log_densities, atol=2e-3)
    target = stats.multivariate_normal(np.median(x, axis=0), np.cov(x.T) / 20)
    assert_mean(np.exp(target.logpdf(x) - log_densities), 1)


@pytest.mark.parametrize(("objective", "power"), [("ceis", 1), ("nis", 2)])
def test_a_baselines_loss_is_its_integral(key, objective, power):
    """With weights of 0 the proposal is normal, and with this tolerance every draw hits."""
    model = SCM({"u": dist.Uniform()}, {"x": lambda u: u})
    design = fit.Published(1, "gmm", "em", "sum", 2)
    network = fit.Network(design, model, exom.Bernoulli(1), objective, 100.0)
    rows = np.zeros(100)
    weights = jax.tree.map(np.zeros_like, random_weights(network, key, rows, method="loss"))
    weights["params"]["moments"] = {"noise": np.array([[0.0], [1]]), "scalars": np.ones((2, 1))}
    loss = jax.jit(functools.partial(network.apply, method="loss"))(weights, key, rows)

    def moment(k):
        return stats.norm.expect(
            lambda u: (-stats.norm.logpdf(u) / stats.norm.pdf(u) ** power) ** k, lb=0, ub=1
        )

    assert loss == pytest.approx(moment(1), abs=4 * ((moment(2) - moment(1) ** 2) / 1e5) ** 0.5)


def test_bad_settings_are_refused(key):
    model, process = cfjax.scm.benchmark("chain_lin_3"), exom.Bernoulli(1)
    for name in ("density", "objective", "mask", "reduction"):
        with pytest.raises(ValueError, match=f"{name} must be one of"):
            exom.fit_published(key, model, process, **{name: "other"})
    with pytest.raises(ValueError, match="'u' is discrete"):
        exom.fit_published(key, SCM({"u": dist.Bernoulli(0.5)}, {"x": lambda u: u}), process)
