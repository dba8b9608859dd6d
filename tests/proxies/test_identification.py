"""Identification against known cases, and against y0 on random graphs."""

import itertools

import numpy as np
import numpyro.distributions as dist
import pytest

import cfjax
from cfjax.proxies import graphs, identification
from cfjax.scm.binding import bind

m, w, x, y, z = map(cfjax.Var, "mwxyz")
MEDIATED, BOW = "z -> {x m y}; x -> {m y}; m -> y", "x -> y; x <-> y"


def model_of(graph):
    equations = {n: ([*graph.parents(n), "u"], lambda *v: sum(v)) for n in graph.variables}
    return cfjax.SCM({"u": dist.Normal()}, equations)


@pytest.mark.parametrize(
    ("text", "query", "given", "coupled", "confounded"),
    [
        (MEDIATED, y.do(x=1) - 2 * y.do(x=0), x == 1, "", ""),
        (MEDIATED, y.do(x=1, m=m.do(x=0)), None, "", ""),
        (MEDIATED, y.do(x=1) * y.do(x=0), None, "my", ""),
        (MEDIATED, y.do(x=0), y > 0, "my", ""),
        (MEDIATED, y.do(x=1), (x == 1) & (y > 0), "", ""),  # by consistency
        (MEDIATED, y.do(m=1), (x == 1) & (z == 0) & (m.do(x=0) == 1) & (m == 0), "", ""),
        (MEDIATED + "; m <-> y", y.do(x=1), None, "", ""),
        (MEDIATED + "; m <-> y", y.do(x=1, m=m.do(x=0)), None, "", "my"),
        ("x -> w -> {m y}; m -> y", y.do(x=1, m=m.do(x=0)), None, "w", ""),  # a recanting witness
        ("x -> m -> y; x <-> y", y.do(x=1), None, "", ""),  # the front door
        ("x -> m -> y; x <-> y", y.do(x=0), x == 1, "", ""),
        ("z -> x -> y; x <-> y", y.do(x=1), None, "", "y"),  # an instrument
        ("w -> z -> x -> y; w <-> {x y}", y.do(x=1), None, "", ""),  # the napkin
        (BOW, y.do(x=1), x == 1, "", ""),
        (BOW, y.do(x=1), x == 0, "", "xy"),
        (BOW, x == 1, y.do(x=1) == 1, "", "y"),
        ("x -> z -> y; x <-> z", y.do(x=1), z.do(x=1) == 0, "", ""),  # only IDC finds this
        # The example of Shpitser and Pearl (2007), with m for their D.
        (
            "x -> w -> y; m -> z -> y; x <-> y",
            y.do(x=1),
            (x == 0) & (z.do(m=1) == 1) & (m == 1),
            "",
            "",
        ),
    ],
)
def test_known_cases(text, query, given, coupled, confounded):
    graph = graphs.read(text, (), list("mwxyz"))
    found = identification.obstacles(graph, bind(model_of(graph), query, given))
    assert found == (set(coupled), set(confounded))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_agrees_with_id_and_idc():
    from y0.algorithm.identify import identify_outcomes
    from y0.dsl import Variable
    from y0.graph import NxMixedGraph

    rng, names, verdicts = np.random.default_rng(0), list("ABCDE"), []
    for _ in range(150):
        pairs = list(itertools.combinations(names, 2))
        edges, hidden = ([p for p in pairs if rng.random() < share] for share in (0.5, 0.3))
        graph = cfjax.scm.Graph(tuple(names), tuple(edges), tuple(hidden))
        # y0 loses a node that has no edges left, and these change no verdict.
        edges += [edge for x in names for edge in ((f"before{x}", x), (x, f"after{x}"))]
        model, theirs = model_of(graph), NxMixedGraph.from_str_edges(names, edges, hidden)
        for is_conditional in (False, True):
            cause, effect, other = rng.permutation(names)[:3].tolist()
            given = cfjax.Var(other).do(**{cause: 1}) == 0 if is_conditional else None
            query = bind(model, cfjax.Var(effect).do(**{cause: 1}), given)
            conditions = {Variable(other)} if is_conditional else None
            formula = identify_outcomes(theirs, {Variable(cause)}, {Variable(effect)}, conditions)
            verdicts.append(formula is None)
            assert any(identification.obstacles(graph, query)) == verdicts[-1], (
                graph,
                cause,
                effect,
                other,
            )
    assert 20 < sum(verdicts) < 280
