"""Draws a causal graph."""

import networkx as nx
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch


def draw(graph: nx.DiGraph) -> Figure:
    """A column for each generation. An edge bends if a straight one would cross a variable."""
    columns = list(nx.topological_generations(graph))
    spacing = 1 + 0.1 * max(map(len, graph))
    places = {
        name: np.array([spacing * x, (len(column) - 1) / 2 - y])
        for x, column in enumerate(columns)
        for y, name in enumerate(column)
    }
    width = spacing * len(columns)
    height = max(map(len, columns)) + 0.3 * width
    figure = Figure(figsize=(width, height), dpi=130)
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-spacing / 2, width - spacing / 2))
    ax.set_ylim(-height / 2, height / 2)
    ax.set_axis_off()
    box = {"boxstyle": "round,pad=0.5", "facecolor": "white"}
    labels = {
        name: ax.text(x, y, name, ha="center", va="center", bbox=box, parse_math=False)
        for name, (x, y) in places.items()
    }

    def blocked(start: str, end: str) -> bool:
        line = np.linspace(places[start], places[end], 50)
        others = (place for name, place in places.items() if name not in (start, end))
        return any(np.linalg.norm(line - place, axis=1).min() < 0.3 for place in others)

    arrows = [(a, b, 0.3 * blocked(a, b), "-|>", "solid", "black") for a, b in graph.edges]
    arrows += [(a, b, -0.35, "<|-|>", "dashed", "#D55E00") for a, b in graph.graph["confounded"]]
    for start, end, bend, heads, line, colour in arrows:
        arrow = FancyArrowPatch(
            tuple(places[start]),
            tuple(places[end]),
            patchA=labels[start].get_bbox_patch(),
            patchB=labels[end].get_bbox_patch(),
            connectionstyle=f"arc3,rad={bend}",
            arrowstyle=heads,
            linestyle=line,
            color=colour,
            mutation_scale=13,
            zorder=4,  # after the labels, whose boxes have no size until they are drawn
        )
        ax.add_patch(arrow)
    return figure
