"""A converted numpyro model has the right laws, graph and counterfactuals, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats
from scipy.special import expit

import cfjax
from cfjax.scm import from_numpyro
from tests.helpers import assert_mean, assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")

ROOT = np.array([[1.0, 0.0], [-0.8, 0.6]])
# A law with a parent x, and what it is at x = 2.
FAMILIES = {
    "normal": (lambda x: dist.Normal(x, x), stats.norm(2, 2)),
    "cauchy": (lambda x: dist.Cauchy(1.0, x), stats.cauchy(1, 2)),
    "laplace": (lambda x: dist.Laplace(1.0, x), stats.laplace(1, 2)),
    "logistic": (lambda x: dist.Logistic(1.0, x), stats.logistic(1, 2)),
    "gumbel": (lambda x: dist.Gumbel(1.0, x), stats.gumbel_r(1, 2)),
    "student": (lambda x: dist.StudentT(3.0, 1.0, x), stats.t(3, 1, 2)),
    "uniform": (lambda x: dist.Uniform(x, 5.0), stats.uniform(2, 3)),
    "half normal": (dist.HalfNormal, stats.halfnorm(0, 2)),
    "half cauchy": (dist.HalfCauchy, stats.halfcauchy(0, 2)),
    "exponential": (dist.Exponential, stats.expon(0, 0.5)),
    "gamma": (lambda x: dist.Gamma(3.0, x), stats.gamma(3, 0, 0.5)),
    "weibull": (lambda x: dist.Weibull(3.0, x), stats.weibull_min(2, 0, 3)),
    "log normal": (lambda x: dist.LogNormal(x, 0.5), stats.lognorm(0.5, 0, np.exp(2))),
    "pareto": (lambda x: dist.Pareto(3.0, x), stats.pareto(2, 0, 3)),
    "truncated": (lambda x: dist.TruncatedNormal(x, low=1.0), stats.truncnorm(-1, np.inf, 2)),
    "own noise": (lambda x: dist.Kumaraswamy(3.0, 1.0), stats.beta(3, 1)),
    "integer": (lambda x: dist.DiscreteUniform(x.astype(int), 6), stats.randint(2, 7)),
    "geometric": (lambda x: dist.Geometric(x / 10), stats.geom(0.2, -1)),
    "geometric logits": (lambda x: dist.Geometric(logits=-x), stats.geom(expit(-2), -1)),
    "poisson": (lambda x: dist.Poisson(x * np.array([2, 1e6])), stats.poisson([4, 2e6])),
    "binomial": (lambda x: dist.Binomial(30, x / 10), stats.binom(30, 0.2)),
    "negative binomial": (lambda x: dist.NegativeBinomial2(3 * x, 2.0), stats.nbinom(2, 0.25)),
}


@pytest.mark.long
def test_each_family_has_its_law_under_intervention_and_rises_with_one_noise(key):
    def program():
        x = sample("x", dist.Uniform(1.0, 1.5))
        for name, (law, _) in FAMILIES.items():
            sample(name, law(x))
        with numpyro.plate("rows", 2):
            sample("vector", dist.MultivariateNormal(x * np.array([1, -1]), scale_tril=ROOT))

    model = from_numpyro(program)
    units, others = (model.sample(key, 2000, do={"x": x}) for x in (2.0, 3.0))
    for name, (_, exact) in FAMILIES.items():
        for q in (0.05, 0.3, 0.7, 0.95):
            if np.all(exact.cdf(cut := exact.ppf(q)) < 1):
                assert_mean(np.asarray(units[name]) <= cut, exact.cdf(cut))
        first, second = (np.reshape(x[name], (2000, -1))[:, 0] for x in (units, others))
        ordered = second[np.lexsort((second, first))]
        assert np.all(np.diff(ordered) >= -1e-4 * (1 + abs(ordered[1:]))), name
    centred = (np.asarray(units["vector"]) - [2, -2]).reshape(-1, 4)
    assert_mean(centred[:, :, None] * centred[:, None], np.kron(np.eye(2), ROOT @ ROOT.T))


def test_categories_are_coupled_by_thresholds_and_gumbel_max(key):
    p, q = table = np.array([[0.2, 0.3, 0.5], [0.1, 0.1, 0.8]])

    def program():
        t = sample("t", dist.Bernoulli(0.5))
        m = sample("m", dist.Bernoulli(jnp.where(t, 0.75, 0.4)))
        sample("y", dist.Bernoulli(jnp.array([[0.2, 0.3], [0.4, 0.8]])[t, m]))
        sample("logit", dist.Bernoulli(logits=t - 0.5))
        sample("grade", dist.OrderedLogistic(1.0 * t, np.array([0.0, 2.0])))
        sample("choice", dist.Categorical(jnp.asarray(table)[t]))
        sample("logits", dist.Categorical(logits=jnp.asarray(np.log(table))[t]))

    model = from_numpyro(program)
    assert {cause for cause, effect in model.graph.edges if effect == "y"} == {"t", "m"}
    assert model.noise["u_t"].is_discrete
    off, on = (jax.device_get(model.sample(key, 20_000, do={"t": t})) for t in (0, 1))
    assert_mean(on["y"] - off["y"], 0.46)  # Pearl, Glymour and Jewell, tables 4.6 and 4.7
    assert all(np.all(on[name] >= off[name]) for name in ("m", "y", "logit", "grade"))
    assert_mean(on["logit"], expit(0.5))
    assert_mean(on["grade"][:, None] > [0, 1], expit([1, -1]))
    stays = 1 / np.maximum(p / p[:, None], q / q[:, None]).sum(axis=1)
    for name in ("choice", "logits"):
        assert_mean((off[name][:, None] == range(3)) & (on[name][:, None] == range(3)), stays)
    with pytest.raises(ValueError, match="3 is an unknown level of 'choice'"):
        model.sample(key, 1, do={"choice": 3})


def test_exact_evidence_and_a_rare_event(key):
    def encouragement():
        x = sample("x", dist.Normal())
        h = sample("h", dist.Normal(0.5 * x))
        sample("y", dist.Normal(0.7 * x + 0.4 * h))

    model, (x, h, y) = from_numpyro(encouragement), map(cfjax.Var, "xhy")
    evidence = (x == 0.5) & (h == 1) & (y == 1.5)
    assert_right(cfjax.expectation(key, model, y.do(h=2), given=evidence, num_samples=2000), 1.9)
    rare = (y.do(x=0, h=1) > 9.4) & (y.do(x=0, h=0) > 8)
    assert_right(cfjax.probability(key, model, rare, num_samples=2000), stats.norm.sf(9))


def test_parents_are_direct_and_interventions_pass_through_deterministic_sites(key):
    def program(size, *, model):
        a, b = sample("a", dist.Normal()), sample("u_a", dist.Normal())
        kept = deterministic("kept", numpyro.param("weight", 1.0) * a)
        dropped = kept + model
        deterministic("dropped", dropped)
        deterministic("copy", a)
        first, second = jax.jit(lambda u, v: (2 * u, 2 * v))(dropped, b)
        with handlers.scope(prefix="in"), numpyro.plate("rows", size):
            rows = sample("rows/y", dist.LogNormal(first, 1e-6))
        deterministic("picked", rows[(a > 0).astype(int)])
        sample("delta", dist.Delta(second + sample("fixed", dist.Normal(a))))

    model = from_numpyro(handlers.substitute(program, {"weight": 3.0, "fixed": 1}), 2, model=1.0)
    assert set(model.graph.edges) == {
        *[("a", "kept"), ("a", "copy"), ("a", "picked"), ("kept", "dropped")],
        *[("dropped", "in/rows/y"), ("in/rows/y", "picked"), ("u_a", "delta"), ("fixed", "delta")],
    }
    assert list(model.noise) == ["u_a_", "u_u_a", "u_in/rows/y"]
    units = jax.device_get(model.sample(key, 5, do={"dropped": 0.5, "fixed": 0.25}))
    np.testing.assert_allclose(units["kept"], 3 * units["a"], rtol=1e-6)
    np.testing.assert_allclose(units["in/rows/y"], np.full((5, 2), np.e), rtol=1e-4)
    np.testing.assert_allclose(units["delta"], 2 * units["u_a"] + 0.25, atol=1e-6)


def pair(law=dist.Normal, **options):
    def program():
        sample("y", law(sample("x", dist.Exponential())), **options)

    return program


def test_sample_shape_reparam_and_x64(key):
    assert from_numpyro(pair(sample_shape=(3,))).noise["u_y"].shape() == (3,)
    model = from_numpyro(handlers.reparam(pair(), {"y": LocScaleReparam(0.0)}))
    assert set(model.graph.edges) >= {("x", "y"), ("y_decentered", "y")}
    with jax.enable_x64(True):
        low, high = (np.asarray(model.sample(key, 5, do={"x": x})["y"]) for x in (1, 1 + 1e-10))
    np.testing.assert_allclose(high - low, 1e-10, rtol=1e-3)


def plated():
    with numpyro.plate("y", 10, subsample_size=2):
        sample("x", dist.Normal())


def step(carry, _=None):
    return sample("y", dist.Normal(carry)), None


class Unlisted(dist.Distribution):
    support = dist.constraints.real

    def __init__(self, shift):
        self.shift = shift
        super().__init__()

    def sample(self, key, sample_shape=()):
        return self.shift + jax.random.normal(key, sample_shape)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (pair(obs=1.0), "is observed"),
        (handlers.condition(pair(), {"y": 1.0}), "is observed"),
        (handlers.do(pair(), {"y": 1.0}), "is under handlers.do"),
        (handlers.substitute(pair(), {"y": np.zeros(4)}), "has shape"),
        (handlers.substitute(lambda: deterministic("y", 0.0), {"y": 1.0}), "is deterministic"),
        (lambda: deterministic("y", {"a": 0.0}), "holds a dict"),
        (lambda: numpyro.factor("y", 1.0), "is a factor"),
        (pair(lambda x: dist.Delta(x, log_density=x)), "has a log_density"),
        (pair(lambda x: dist.Normal(x).mask(False)), "is masked"),
        (handlers.scale(lambda: step(0.0), 2.0), "is scaled"),
        (plated, "is subsampled"),
        (lambda: (step(0.0), step(0.0)), "occurs twice"),
        (lambda: scan(step, 0.0, None, length=2), "is inside scan"),
        (lambda: cond(True, step, step, 0.0), "is inside scan, cond"),
        (lambda: jax.lax.scan(step, 0.0, length=2), "is inside scan"),
        (lambda: jax.vmap(step)(np.zeros(2)), "is inside scan, cond, vmap"),
        (lambda: (step(0.0), numpyro.prng_key()), "outside any visible sample site"),
        (pair(dist.Gamma), "has no noise: its Gamma"),
        (pair(Unlisted), "has no noise: its Unlisted"),
        (pair(lambda x: dist.ImproperUniform(dist.constraints.real, (), ())), "cannot be sampled"),
        (pair(lambda x: dist.GammaPoisson(1e6, jax.numpy.exp(x))), "jax_enable_x64"),
    ],
)
def test_refusals_name_the_site(program, cause):
    with pytest.raises(ValueError, match=f"'y'.* {cause}"):
        from_numpyro(program)


def test_other_refusals():
    def branches():
        x, _ = sample("x", dist.Normal()), sample("z", dist.Normal())
        sample("y", dist.Normal(1.0 if x > 0 else 0.0))

    with pytest.raises(TypeError, match=r"number in 'x' while .* jnp\.where"):
        from_numpyro(branches)
    with pytest.raises(ValueError, match="no sample or deterministic site"):
        from_numpyro(lambda: None)
    with handlers.condition(data={"y": 1.0}), pytest.raises(ValueError, match="Wrap the model"):
        from_numpyro(pair())
