import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from cfjax import SCM, scm
from tests.helpers import assert_mean

pytestmark = pytest.mark.usefixtures("unoptimised")
NORMAL = {"u": dist.Normal()}


@pytest.mark.parametrize("name", scm.BENCHMARKS)
def test_an_intervention_changes_its_descendants_alone(key, name):
    model = scm.benchmark(name)
    cause = model.variables[1]
    seen = model.sample(key, 500)
    same, other = (model.sample(key, 500, do={cause: x}) for x in (seen[cause], seen[cause][::-1]))
    affected = {cause}
    for parent, child in model.graph.edges:
        affected |= {child} if parent in affected else set()
    for variable, values in seen.items():
        assert np.isfinite(values).all()
        np.testing.assert_allclose(same[variable], values, rtol=1e-3, atol=1e-4)
        unmoved = np.allclose(other[variable], values, rtol=1e-3, atol=1e-4)
        assert unmoved == (variable not in affected)


def test_the_benchmarks_are_those_published(key):
    assert len(scm.BENCHMARKS) == 20
    assert scm.benchmark("napkin").graph.confounded == (("w", "x"), ("w", "y"))
    assert scm.benchmark("fairness_xy").graph.confounded == (("x", "y"),)
    assert_mean(scm.benchmark("triangle_lin").sample(key, 10_000)["x3"], 6)
    with pytest.raises(ValueError, match="one of chain_lin_3"):
        scm.benchmark("simpson")


def test_vectors_labels_and_variables_without_noise(key):
    model = SCM(
        {"us": dist.Bernoulli(0.3), "uv": dist.Normal(jnp.arange(3.0))},
        {"total": lambda v: v.sum(), "v": lambda sex, uv: sex + uv, "sex": lambda us: us},
        domains={"sex": ["Female", "Male"]},
    )
    assert model.variables == ("sex", "v", "total")
    assert_mean(model.sample(key, 2000)["v"], np.arange(3) + 0.3)
    assert_mean(model.sample(key, 2000, do={"sex": "Male"})["total"], 6)
    with pytest.raises(ValueError, match=r"'male' is an unknown level.*'Female', 'Male'"):
        model.sample(key, 5, do={"sex": "male"})
    with pytest.raises(ValueError, match=r"needs shape \(3,\).*got shape \(2,\)"):
        model.sample(key, 5, do={"v": [1, 2]})
    with pytest.raises(ValueError, match="one of sex, v, total; got 'totl'"):
        model.sample(key, 5, do={"totl": 1})


def test_sampling_is_differentiable_under_jit(key):
    model = scm.benchmark("chain_lin_3")
    slope = jax.jit(jax.grad(lambda x: model.sample(key, 10, do={"x1": x})["x3"].mean()))
    assert slope(1.0) == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("noise", "equations", "message"),
    [
        (NORMAL, {"x": lambda y: y, "y": lambda x, u: x}, "cycle, x → y → x. Remove"),
        (NORMAL, {"x": lambda x: x}, "cycle, x → x"),
        (NORMAL, {"x": lambda v: v}, "'x' has the unknown parent 'v'.*one of x, u"),
        (NORMAL, {"u": lambda: 1}, "both a noise and a variable"),
        ({"u": 0.5}, {"x": lambda u: u}, "'u' must be a numpyro distribution"),
        ({"u": dist.Uniform(1, 0)}, {"x": lambda u: u}, "'u' needs low < high"),
        (NORMAL, {"x": 1.0}, "'x' must be a function"),
        (NORMAL, {"x": lambda *u: u}, "name no parents"),
        (NORMAL, {"x": lambda u: 1 if u > 0 else 0}, "'x'. Use jnp.where"),
        (NORMAL, {"x": lambda u: u[:, 0]}, r"'x' fails on one unit \(u: float32\[\]\)"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(noise, equations, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SCM(noise, equations)


def test_a_domain_must_hold_every_value():
    with pytest.raises(ValueError, match="'x' takes the value 2"):
        SCM({"u": dist.Binomial(2, 0.5)}, {"x": lambda u: u}, {"x": ["no", "yes"]})


def test_nan_is_blamed_on_the_first_equation_that_gives_it(key):
    model = SCM(NORMAL, {"y": lambda x: x + 1, "x": lambda u: jnp.log(u)})
    with pytest.raises(ValueError, match="'x' gave NaN for"):
        model.sample(key, 100)


def test_d_separation_agrees_with_partial_correlations():
    rng = np.random.default_rng(0)
    inputs = {"a": "u", "b": "av", "c": "bws", "d": "st", "e": "cdr"}
    loads = dict(zip("uvwstr", np.eye(6), strict=True))
    graph = SCM(
        dict.fromkeys(loads, dist.Normal()),
        {name: (list(parents), lambda *terms: sum(terms)) for name, parents in inputs.items()},
    ).graph
    for name, parents in inputs.items():
        loads[name] = sum(rng.uniform(0.5, 1.5) * loads[parent] for parent in parents)
    assert graph.confounded == (("c", "d"),)
    for size in (2, 3, 4):
        for first, second, *given in itertools.permutations(inputs, size):
            rows = np.array([loads[name] for name in (first, second, *given)])
            independent = abs(np.linalg.inv(rows @ rows.T)[0, 1]) < 1e-9
            assert graph.d_separated(first, second, given) == independent


def test_the_drawing_shows_every_edge_and_keeps_names_as_text(tmp_path):
    model = SCM(NORMAL, {"$a^^$": lambda u: u, "b": (["$a^^$", "u"], jnp.add)})
    (ax,) = model.graph.draw(tmp_path / "graph.png").axes
    assert [text.get_text() for text in ax.texts] == ["$a^^$", "b"]
    assert [arrow.get_linestyle() for arrow in ax.patches] == ["solid", "dashed"]
    assert (tmp_path / "graph.png").exists()


def test_a_graph_gives_its_families_and_districts():
    edges = tuple(map(tuple, ["zx", "xm", "my", "zy"]))
    graph = scm.Graph(tuple("zxmy"), edges, confounded=(("z", "m"), ("m", "y")))
    assert (graph.parents("y"), graph.ancestry("m")) == (["z", "m"], set("zxm"))
    assert (graph.descendants("z"), graph.descendants("z", held="x")) == (list("xmy"), ["y"])
    assert graph.districts == [["x"], list("zmy")]
    assert graph.subgraph("zxy").districts == [["x"], ["y"], ["z"]]
