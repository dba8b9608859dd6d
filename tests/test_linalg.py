"""No batch of matrices reaches LAPACK at once. Only a child process runs what could hang."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cfjax import _linalg, datasets, fairness, generators
from cfjax.fairness import comparison
from cfjax.fairness.trials import make_trials
from cfjax.nn import Training
from cfjax.scm import derivatives

FUNCTIONS = {
    "cholesky": jnp.linalg.cholesky,
    "solve": lambda a: jnp.linalg.solve(a, a[0] ** 2),
    "svd": lambda a: jnp.linalg.svd(a)[1],
    "det": jnp.linalg.det,
    "loop": lambda a: jax.lax.fori_loop(0, 2, lambda _, x: jnp.linalg.qr(x)[1], a),
}


def batched_calls(function, *args):
    """Whether each call of LAPACK in the compiled code takes several matrices."""
    text = jax.jit(function).lower(*args).as_text()
    shapes = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]*)", text)
    return {shape.count("x") > 2 for shape in shapes}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.usefixtures("unoptimised")
def test_values_and_derivatives_stay(name):
    roots = np.random.default_rng(0).normal(size=(5, 4, 4))
    matrices = roots @ roots.mT + np.eye(4)

    def everything(function):
        def total(a):
            return jnp.sum(function(a) ** 2)

        def curvature(a):
            return jax.jvp(jax.value_and_grad(total), [a], [a @ a])

        return lambda x: (jax.vmap(curvature)(x), jax.grad(lambda x: jax.vmap(total)(x).sum())(x))

    plain, safe = everything(FUNCTIONS[name]), everything(_linalg.serial(FUNCTIONS[name]))
    assert True in batched_calls(plain, matrices)
    assert batched_calls(safe, matrices) == {False}
    found, exact = (jax.tree.leaves(jax.jit(f)(matrices)) for f in (safe, plain))
    for x, y in zip(found, exact, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * abs(y).max())


class Solver:
    def fit(self, key, inputs, y):
        slopes = jnp.linalg.solve(inputs.T @ inputs, inputs.T @ y)
        return lambda new: new @ slopes


class Solving(generators.Shift):
    def _mean(self, a):
        return jnp.linalg.cholesky(jnp.exp(super()._mean(a))[..., None])[..., 0]


def test_a_users_predictor_and_generator_take_one_matrix_at_a_time(key):
    toy = datasets.toy(key, rows=100)
    trials, generator = make_trials(key, toy, 3), Solving(toy.layout, training=Training())

    def run(trials):
        source = fairness.trials.Fitted.fit(generator, trials)
        plan = comparison.Plan(("cfr",), Solver())
        return comparison._score(plan, trials, comparison._imagine(trials, source))

    assert batched_calls(run, trials) == {False}


def test_an_equation_keeps_its_slope():
    equation = derivatives.faithful(lambda u: jnp.linalg.det(u * jnp.eye(4)))
    slopes, u = jax.vmap(jax.grad(equation)), jnp.arange(1.0, 4)
    assert batched_calls(slopes, u) == {False}
    np.testing.assert_allclose(jax.jit(slopes)(u), 4 * u**3, rtol=1e-5)


HANGS = """
import jax, jax.numpy as jnp, numpyro.distributions as dist, cfjax

def scale(u):
    return sum(jnp.linalg.cholesky((i + u**2) * jnp.eye(10))[0, 0] ** 2 - i for i in range(1, 5))

model = cfjax.SCM({"u": dist.Normal()}, {"y": scale})
print(cfjax.expectation(jax.random.key(0), model, cfjax.Var("y"), num_samples=30_000).value)
"""


@pytest.mark.long
def test_an_equation_that_factorises_does_not_hang():
    done = subprocess.run(
        [sys.executable, "-c", HANGS], capture_output=True, timeout=120, check=True
    )
    assert float(done.stdout) == pytest.approx(4, abs=4 * 4 * (2 / 30_000) ** 0.5)
