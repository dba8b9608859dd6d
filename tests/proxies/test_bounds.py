"""Ranges against the bounds of Tian and Pearl (2000), and identification against known cases."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import cfjax
from cfjax.proxies import graphs, identification
from cfjax.scm.binding import bind

pytestmark = pytest.mark.long
a, b, m, w, x, y, z = map(cfjax.Var, "abmwxyz")
JOINT = np.array([[0.4, 0.15], [0.1, 0.35]])


@pytest.fixture(scope="module")
def proxy():
    """Two pairs with exactly the same law. Only (a, b) is confounded."""
    cells = np.repeat(np.arange(4), np.round(4000 * JOINT.ravel()).astype(int))
    first, second = (np.random.default_rng(i).permutation(cells) for i in (0, 1))
    rows = pd.DataFrame({"x": first // 2, "y": first % 2, "a": second // 2, "b": second % 2})
    settings = cfjax.nn.Training(epochs=3, batch_size=128, keep_best=False, learning_rate=0.02)
    graph = {"y": "x", "b": "a"}
    return cfjax.fit_scm(jax.random.key(0), rows, graph, confounded=[("a", "b")], training=settings)


P0, P1 = JOINT[:, 1] / JOINT.sum(axis=1)


@pytest.mark.parametrize(
    ("query", "given", "exact"),
    [
        ((y.do(x=1) == 1) & (y.do(x=0) == 0), None, (P1 - P0, min(P1, 1 - P0))),
        ((b.do(a=1) == 1) & (b.do(a=0) == 0), None, (0, 0.75)),
        (y.do(x=0) == 0, (x == 1) & (y == 1), (1 - P0 / P1, (1 - P0) / P1)),
        (y.do(x=1) - y.do(x=0), None, (P1 - P0, P1 - P0)),
        (b.do(a=1) - b.do(a=0), None, (-0.25, 0.75)),
        (b.do(a=1) * y.do(x=1), None, (0.35 * P1, 0.9 * P1)),
    ],
)
def test_ranges_are_the_known_bounds(key, proxy, query, given, exact):
    found = cfjax.bounds(key, proxy, query, given)
    np.testing.assert_allclose([found.low, found.high], exact, atol=0.02)


def test_a_point_under_confounding_says_so(key, proxy):
    assert "hidden causes of 'b'" in cfjax.probability(key, proxy, b.do(a=1) == 1).caveats[0]


def test_rows_keep_their_hidden_causes(key, proxy):
    exact = cfjax.probability(key, proxy, b.do(a=0) == 1, given=(a == 1) & (b == 1))
    rows = pd.DataFrame(1, range(4000), list("xyab"))
    found = cfjax.counterfactual(key, proxy, rows, {"a": 0})["b"]
    assert abs(found.mean() - exact.value) < 4 * np.hypot(found.sem(), exact.stderr)


def test_a_generator_says_that_hidden_causes_leave_it_open(proxy):
    rows = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 4)), columns=list("xyab"))
    with pytest.warns(UserWarning, match="hidden causes of 'a', 'b'"):
        cfjax.CounterfactualGenerator("a", scm=proxy).fit(rows)


def test_bad_queries_are_refused(key, proxy):
    with pytest.raises(ValueError, match="one query; got a batch"):
        cfjax.bounds(key, proxy, y.do(x=np.arange(2)))
    with pytest.raises(ValueError, match="evidence is impossible"):
        cfjax.bounds(key, proxy, y, given=(x == 0) & (x == 1))
    with pytest.raises(TypeError, match="what fit_scm gave"):
        cfjax.bounds(key, cfjax.scm.benchmark("m"), y)


MEDIATED, CHAIN = {"x": "z", "m": "xz", "y": "xmz"}, {"m": "x", "y": "m"}


@pytest.mark.parametrize(
    ("parents", "pairs", "query", "given", "coupled", "confounded"),
    [
        (MEDIATED, [], y.do(x=1) - 2 * y.do(x=0), x == 1, "", ""),
        (MEDIATED, [], y.do(x=1, m=m.do(x=0)), None, "", ""),
        (MEDIATED, [], y.do(x=1) * y.do(x=0), None, "my", ""),
        (MEDIATED, [], y.do(x=0), y > 0, "my", ""),
        (MEDIATED, ["my"], y.do(x=1), None, "", ""),
        (MEDIATED, ["my"], y.do(x=1, m=m.do(x=0)), None, "", "my"),
        (CHAIN, ["xy"], y.do(x=1), None, "", ""),  # the front door
        ({"x": "z", "y": "x"}, ["xy"], y.do(x=1), None, "", "y"),  # an instrument
        ({"z": "w", "x": "z", "y": "x"}, ["wx", "wy"], y.do(x=1), None, "", ""),  # the napkin
    ],
)
def test_identification(parents, pairs, query, given, coupled, confounded):
    graph = graphs.read({k: list(v) for k, v in parents.items()}, map(tuple, pairs), list("mwxyz"))
    equations = {n: ([*graph.parents(n), "u"], lambda *v: sum(v)) for n in graph.variables}
    program = bind(cfjax.SCM({"u": dist.Normal()}, equations), query, given).program
    assert identification.obstacles(graph, program) == (set(coupled), set(confounded))
