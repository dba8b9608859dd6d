"""Every form of one graph is read alike."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from cfjax.proxies import graphs
from cfjax.scm import Graph

COLUMNS = ["z", "x", "my y"]
PLAIN = Graph(("z", "x", "my y"), (("x", "my y"), ("z", "x")), ())
CONFOUNDED = Graph(PLAIN.variables, PLAIN.edges, (("x", "my y"),))
MATRIX = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0]])
DAGITTY = """dag {
bb="0,0,1,1"
U [latent,pos="0.5,-0.2"]
"my y" [outcome,pos="0.9,0.5"]
x [exposure]
U -> { x "my y" }
"my y" <- x <- z [pos="0.1,0.2"]
}"""
HIDDEN = nx.DiGraph([("z", "x"), ("x", "my y"), ("u", "x"), ("u", "v"), ("v", "my y")])
nx.set_node_attributes(HIDDEN, {"u": "no", "v": "no"}, "observed")


@pytest.mark.parametrize(
    "graph",
    [
        {"x": "z", "my y": ["x"]},
        'digraph { z -> x; x -> "my y" }',
        'strict digraph "G" {\n rankdir=LR // a note\n node [shape=box]\n z:e -> x -> "my y"\n}',
        'digraph { subgraph cluster_a { z -> {x} } "my y" -> x [dir=back] }',
        'z -> x -> "my y"',
        "\n".join(nx.generate_gml(nx.DiGraph(PLAIN.edges))),
        'graph[directed 1 node[id "z" label "z"] node[id "x" label "x"] node[id "y" label "my y"] '
        'edge[source "z" target "x"] edge[source "x" target "y"]]',
        [("z", "x"), ["x", "my y"]],
        ["z -> x", ("my y", "<-", "x")],
        np.array(PLAIN.edges),
        pd.DataFrame(PLAIN.edges, columns=["from", "to"]),
        pd.DataFrame(PLAIN.edges, columns=["from", "to"])[["to", "from"]],
        MATRIX,
        MATRIX.tolist(),
        pd.DataFrame(MATRIX, COLUMNS, COLUMNS).iloc[::-1],
        pd.DataFrame(MATRIX > 0, columns=COLUMNS),
    ],
)
def test_plain_forms(graph):
    assert graphs.read(graph, (), COLUMNS) == PLAIN
    assert graphs.read(graph, [("my y", "x")], COLUMNS) == CONFOUNDED


@pytest.mark.parametrize(
    "graph",
    [
        DAGITTY,
        'digraph { z -> x -> "my y"; x -> "my y" [dir=both, style=dashed] }',
        'digraph { z -> x -> "my y"; edge [dir="both"]; x -> "my y" }',
        'digraph { z -> x -> "my y"; x <-> "my y" }',
        'digraph { z -> x -> "my y"; U [observed="no"]; U -> {x "my y"} }',
        "\n".join(nx.generate_gml(HIDDEN)),
        HIDDEN,
        [*PLAIN.edges, ("x", "my y", "<->")],
        CONFOUNDED,
    ],
)
def test_hidden_causes(graph, tmp_path):
    assert graphs.read(graph, (), COLUMNS) == CONFOUNDED
    if isinstance(graph, str):
        (path := tmp_path / "graph").write_text(graph, "utf-8-sig", newline="\r\n")
        assert graphs.read(path, (), COLUMNS) == CONFOUNDED


@pytest.mark.parametrize("graph", [[(0, 1), (1, 2)], [[0, 1], [1, 2]], MATRIX, "digraph {0->1->2}"])
def test_numbers_as_names(graph):
    assert graphs.read(graph, (), list("012")).edges == (("0", "1"), ("1", "2"))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("digraph { z -> }", "DOT cannot be read"),
        ("graph [ node [", "GML cannot be read"),
        ("dag { z -> x", "braces that do not match"),
        ("dag { z -> ; }", "';' where a node should be"),
        ("graph { z -- x }", "needs a direction"),
        (nx.Graph([("z", "x")]), "needs a direction"),
        ("pag { z -> x }", "must be a dag"),
        ("dag { z [selected] }", "selects rows by 'z'"),
        ("model.dot", "give a pathlib.Path"),
        ("u -> x", "'u' is not a column"),
        ("z [latent]; z -> x", "marks 'z' as latent"),
        (MATRIX + MATRIX.T, "a cycle.*confounded="),
        (np.zeros((4, 4)), "for 4 variables, but the table has 3"),
        ([("z", "x", "y")], "an edge must be like"),
    ],
)
def test_bad_graphs_are_named(graph, message, capsys):
    with pytest.raises(ValueError, match=message):
        graphs.read(graph, (), COLUMNS)
    assert not capsys.readouterr().out


def test_random_dagitty_text_gives_its_graph_or_a_message():
    rng, names = np.random.default_rng(0), ["a", "b.1", "7", 'say "hi"', "x -> y", "é"]
    spelt = dict(zip(names, ["a", "b.1", "7", r'"say \"hi\""', '"x -> y"', "é"], strict=True))
    for _ in range(300):
        pairs = list(itertools.combinations(names, 2))
        edges, hidden = ([p for p in pairs if rng.random() < 0.3] for _ in range(2))
        lines = [*spelt.values(), *(f"{spelt[a]} <-> {spelt[b]}" for a, b in hidden)]
        for a, b in ((spelt[a], spelt[b]) for a, b in edges):
            lines.append(rng.choice([f"{a}->{b}", f"{b} <- {a}", f'{a} -> {{{b}}} [pos="1,2"]']))
        text = (
            "dag {"
            + "".join(x + rng.choice(["\n", "; ", " "]) for x in rng.permutation(lines))
            + "}"
        )
        expected = Graph(tuple(names), tuple(sorted(edges)), tuple(sorted(hidden)))
        assert graphs.read(text, (), names) == expected
        letters = np.array(list(text))
        letters[rng.integers(len(text), size=3)] = rng.choice(list('{}[]"=<->; '), 3)
        try:
            found = graphs.read("".join(letters), (), names)
        except ValueError:
            continue
        assert set(found.variables) <= set(names)
