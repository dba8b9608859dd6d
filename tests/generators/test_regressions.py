"""The flow of regressions, against the laws that made its rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import cfjax
from cfjax.generators.tabular import couplings, stages
from cfjax.generators.tabular.likelihoods import Levels, Steps
from cfjax.generators.tabular.regressions import Regressions
from cfjax.tables import Column, Layout
from tests.helpers import assert_mean

COUNT = 4000
A, (Z, U, V) = np.arange(COUNT) % 2, np.random.default_rng(0).normal(size=(3, COUNT))


@pytest.mark.parametrize("kind", ["flag", "category", "steps", "freed steps"])
def test_slopes_are_those_of_the_likelihood(kind):
    rng, a = np.random.default_rng(0), A[:60]
    level = rng.integers(5, size=60)
    likelihood = Levels(np.eye(5)[level][:, : 1 if kind == "flag" else 5])
    likelihood = Steps(level, a, 5) if "steps" in kind else likelihood
    size = 9 if kind == "freed steps" else len(likelihood.precisions)
    ends = 60 * np.cumsum(likelihood.heads)

    def call(x):
        *heads, extras = np.split(x, ends)
        return likelihood([head.reshape(60, -1) for head in heads], extras)

    _, scores, own = call(x := 0.3 * rng.normal(size=ends[-1] + size))
    differences = optimize.approx_fprime(x, lambda x: call(x)[0], 3e-3)
    np.testing.assert_allclose(
        np.concatenate([*map(np.ravel, scores), own]), differences, atol=0.04
    )


CELLS = {
    "bend": lambda a: 1 * (2 * abs(Z) + 0.6 * a + U > 1.8),
    "product": lambda a: 1 * (1.5 * Z * a + U > 0),
    "spread": lambda a: np.digitize(U * (1 + 0.7 * a), [-1.5, -0.5, 0.5, 1.5]),
    "spike": lambda a: np.where(
        (a == 1) & (abs(U) < 0.8), 3, np.digitize(U, np.arange(-1.25, 1.3, 0.5))
    ),
    "idle": lambda a: np.digitize(Z + U, [-1, 0, 1]),
}


@pytest.mark.parametrize("name", CELLS)
def test_an_ordered_column_moves_as_its_equation_says(name):
    rows = pd.DataFrame({"a": A, "z": Z, "x": CELLS[name](A)})
    generator = cfjax.CounterfactualGenerator("a", unaffected="z").fit(rows)
    assert isinstance(generator._fitted.generators[0], Regressions)
    moved, truth = generator.counterfactual(rows, 1)["x"].to_numpy(), CELLS[name](1 + 0 * A)
    features = [
        np.c_[x != rows["x"], x == 3, x * (Z > 0), x * (abs(Z) > 1)] for x in (moved, truth)
    ]
    # The fit's own error, from 2,000 rows in each group, is as large as that of two such samples.
    errors = abs(np.subtract(*features)[A == 0].mean(axis=0))
    np.testing.assert_array_less(errors, 4 * features[1].std(axis=0) * (2 / 2000) ** 0.5 + 1e-9)


@pytest.mark.parametrize(("coupling", "kept"), [("gumbel", 1), ("ordered", 0)])
def test_the_couplings_differ_as_in_theory(coupling, kept):
    """From (0.6, 0.2, 0.2) to (0.2, 0.2, 0.6), only Gumbel-max may keep the middle level."""
    chances, rng = np.array([[0.6, 0.2, 0.2], [0.2, 0.2, 0.6]]), np.random.default_rng(1)
    x = np.eye(3)[np.sum(special.ndtr(U)[:, None] > chances.cumsum(axis=1)[A], axis=1)]
    layout = Layout([Column("job", "categorical", levels="abc")])
    stage = stages.fit(0, Regressions(layout, 2, ("job",), ("job",), coupling), layout, x, A)
    moved = stages.move([stage], layout, x, A, 1 - A, rng.uniform(1e-6, 1, x.shape))
    assert_mean(moved[A == 0], chances[1], stderrs=4 * 2**0.5)
    exact = kept / np.maximum(chances[0] / 0.2, chances[1] / 0.2).sum() / 0.2
    assert moved[(A == 0) & (x[:, 1] == 1), 1].mean() == pytest.approx(exact, abs=4 * 0.03)


def test_smooth_columns_follow_their_causes():
    layout = Layout.continuous(2)

    def world(a):
        return np.c_[a + U, np.exp((a + U + V) / 3)]

    stage = stages.fit(0, Regressions(layout, 2, ("x0", "x1")), layout, world(A), A)
    moved = stages.move([stage], layout, world(A), A, 1 - A, np.zeros((COUNT, 0)))
    assert np.all(
        abs(moved - world(1 - A)).mean(axis=0) < 0.15 * abs(world(1) - world(0)).mean(axis=0)
    )


@pytest.mark.parametrize("coupling", [couplings.gumbel, couplings.ordered, couplings.hurdle])
@pytest.mark.parametrize("seed", range(4))
def test_every_coupling_gives_the_new_law_and_rests_where_nothing_changes(coupling, seed):
    rng = np.random.default_rng(seed)
    p, q = rng.dirichlet(np.ones(4), 2)[..., None].repeat(20_000, axis=-1)
    own = rng.choice(4, p.shape[1], p=p[:, 0])
    noise = rng.random(p.shape if coupling is couplings.gumbel else p.shape[1])
    assert_mean(np.eye(4)[coupling(p, q, own, noise)], q[:, 0])
    np.testing.assert_array_equal(coupling(p, p, own, noise), own)
