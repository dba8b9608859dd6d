"""How time and memory grow. Each function sets up work of some size, and gives a way to run it."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import cfjax

Work = Callable[[], object]


def _table(rows: int, columns: int) -> Work:
    """Fits a proxy to a chain of columns, and gives every row's counterfactual."""
    rng, cells, key = np.random.default_rng(0), [np.zeros(rows)], jax.random.key(0)
    for _ in range(columns):
        cells.append(np.tanh(cells[-1]) + rng.normal(size=rows))
    frame = pd.DataFrame(np.transpose(cells[1:])).add_prefix("x")
    graph = {f"x{i + 1}": [f"x{i}"] for i in range(columns - 1)}
    return lambda: cfjax.counterfactual(key, cfjax.fit_scm(key, frame, graph), frame, {"x0": 1.0})


def rows(count: int) -> Work:
    """A table of five columns."""
    return _table(count, 5)


def columns(count: int) -> Work:
    """A table of 10,000 rows."""
    return _table(10_000, count)


def _ask(model: cfjax.SCM, event: cfjax.scm.Event, **options: object) -> Work:
    return functools.partial(cfjax.probability, jax.random.key(0), model, event, **options)  # type: ignore[arg-type]


def variables(count: int) -> Work:
    """A far tail of the last variable in a nonlinear chain, in two worlds."""
    links: dict = {
        f"x{i}": ([f"x{i - 1}", f"u{i}"], lambda x, u: jnp.tanh(x) + u) for i in range(1, count)
    }
    noise = {f"u{i}": dist.Normal() for i in range(count)}
    model, last = cfjax.SCM(noise, {"x0": lambda u0: u0} | links), cfjax.Var(f"x{count - 1}")
    return _ask(model, (last > 5) & (last.do(x0=1.0) > 5))


def worlds(count: int) -> Work:
    """A far tail of simpson_nlin's last variable, under each of so many interventions."""
    tails = (cfjax.Var("x4").do(x1=x) > 3.7 + 0.2 * x for x in np.linspace(0, 1, count))
    return _ask(cfjax.scm.benchmark("simpson_nlin"), functools.reduce(operator.and_, tails))


def queries(count: int) -> Work:
    """A batch of tails of that variable, with 4,096 draws each."""
    return _ask(cfjax.scm.benchmark("simpson_nlin"), _tails(count), num_samples=4096)


def trained_queries(count: int) -> Work:
    """The same tails, with 1,000 draws each from a proposal that the first call trains."""
    model = cfjax.scm.benchmark("simpson_nlin")
    trained = functools.cache(lambda: cfjax.fit_proposal(jax.random.key(0), model, worlds=2))
    return lambda: _ask(model, _tails(count), num_samples=1000, proposal=trained())()


def _tails(count: int) -> cfjax.scm.Event:
    return cfjax.Var("x4").do(x1=0.0) > np.linspace(2, 4, count)


def draws(count: int) -> Work:
    """A common event, by rejection sampling."""
    event = cfjax.Var("x4") > 2.2
    return _ask(cfjax.scm.benchmark("simpson_nlin"), event, num_samples=count, method="rejection")
