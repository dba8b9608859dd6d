"""Draws that share their networks give the rows of the flow itself."""

import jax
import numpy as np
import pytest

from cfjax.generators import TriangularFlow
from cfjax.generators.tabular import stages
from cfjax.tables import Column, Layout

pytestmark = pytest.mark.usefixtures("unoptimised")

LAYOUT = Layout(
    [
        Column("given", affected=False),
        Column("flag", "binary"),
        Column("count", edges=(-2, -1, 0, 0.5, 2)),
        Column("smooth"),
        Column("job", "categorical", levels="abc"),
    ]
)


def test_branches_give_what_the_flow_gives_each_draw(key):
    rng, count, draws = np.random.default_rng(0), 200, 8
    columns = (
        rng.normal(size=count),
        rng.integers(2, size=count),
        rng.uniform(-2.5, 2.5, count),  # a stand-in may lie beyond the outer edges
        rng.normal(size=count),
        np.eye(3)[rng.integers(3, size=count)],
    )
    x, a = np.column_stack(columns).repeat(draws, 0), rng.integers(3, size=count).repeat(draws)
    x[:, 2] += rng.uniform(-0.1, 0.1, len(x))  # within a step, and at times across its edge
    to, noise = (a + 1) % 3, rng.uniform(0.01, 0.99, x.shape)
    flow = TriangularFlow(LAYOUT, 3, order=("count", "job", "smooth", "flag"), width=4)
    params = jax.jit(flow.init, static_argnames="method")(key, key, x[:99], a[:99], method="loss")
    for name in ("networks", "units"):
        own = params["params"][name]
        own["weights"] += 0.2 * rng.normal(size=own["weights"].shape)

    moved = stages.move([stages.Stage(flow, params)], LAYOUT, x, a, to, noise)
    np.testing.assert_allclose(moved, stages._move(flow, params, x, a, to, noise)[0], atol=2e-3)
    assert np.all(np.mean(abs(moved - x)[:, 1:] > 0.1, axis=0) > 0.02)
