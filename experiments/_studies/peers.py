"""cfjax beside its peers. Each function gives a row for each way to do one job, cfjax's first."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import cfjax
from cfjax import exom, generators
from cfjax.datasets import semisynthetic
from cfjax.inference.batching.box_program import template
from experiments._common.resources import timed
from experiments._problems import rare, tables

Rows = Iterator[dict[str, object]]
_SEEDS, _GOAL = 5, 0.01  # the latter is a relative standard error
_MOST_DRAWS = 10**6


def cvae() -> Rows:
    """Trains the default CVAE on the Law table, for five splits."""
    import torch

    from experiments._baselines import torch_cvae

    layout, (x, a, _) = semisynthetic.real_arrays("law")
    design, rng = generators.CVAE(layout), np.random.default_rng(0)
    orders = np.array([rng.permutation(len(a)) for _ in range(_SEEDS)])
    held_out, train = (
        (np.asarray(x)[i], np.asarray(a)[i]) for i in np.hsplit(orders, [len(a) // 5])
    )
    keys = jax.random.split(jax.random.key(0), _SEEDS)
    params, cost = timed(lambda: generators.fit(keys, design, *train, validation=held_out), 3)
    losses = jax.vmap(functools.partial(design.apply, method="loss"))(params, keys, *held_out)
    yield {"way": "cfjax", **cost, **_mean("held-out loss", np.asarray(losses))}

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def in_torch(parts: int) -> np.ndarray:
        torch.manual_seed(0)
        split = zip(*(np.split(array, parts) for array in (*train, *held_out)), strict=True)
        return np.hstack([torch_cvae.train(design, v[:2], v[2:], device) for v in split])

    for way, parts in (("PyTorch, a seed at a time", _SEEDS), ("PyTorch, seeds batched", 1)):
        losses, cost = timed(functools.partial(in_torch, parts))
        yield {"way": way, **cost, **_mean("held-out loss", losses)}


def _mean(name: str, values: np.ndarray) -> dict[str, object]:
    series = pd.Series(np.asarray(values, float))
    return {"accuracy": name, "value": series.mean(), "stderr": series.sem()}


def rare_event() -> Rows:
    """Estimates a probability to 1%. The peers' times follow from their rate and their variance."""
    model, event, key = cfjax.scm.benchmark("simpson_nlin"), rare.event(), jax.random.key(0)

    def to_goal(way: str, **options: Any) -> dict[str, object]:  # noqa: ANN401
        """Doubles the draws until the answer passes its checks, and then times that many."""
        ask = functools.partial(cfjax.probability, key, model, event, **options)
        found, first = timed(functools.partial(ask, num_samples=(draws := 1000)))
        while not (found.reliable and found.stderr <= _GOAL * found.value) and draws < _MOST_DRAWS:
            found = ask(num_samples=(draws := 2 * draws))
        seconds = timed(functools.partial(ask, num_samples=draws), 3)[1]["seconds"]
        answer = {"accuracy": "estimate", "value": found.value, "stderr": found.stderr}
        checks = {"draws": draws, "flagged": found.reason}
        return {"way": way, **first, "seconds": seconds, **answer, **checks}

    yield (untrained := to_goal("cfjax"))
    start, proposal = time.perf_counter(), cfjax.fit_proposal(key, model)
    training = time.perf_counter() - start
    trained = to_goal("cfjax, trained proposal", proposal=proposal, method="learned")
    yield trained | {"setup_seconds": training + trained["setup_seconds"]}  # type: ignore[operator]

    needed, draws = (1 / untrained["value"] - 1) / _GOAL**2, 2**26  # type: ignore[operator]
    found, cost = timed(
        lambda: cfjax.probability(key, model, event, num_samples=draws, method="rejection")
    )
    scaled = {"seconds": cost["seconds"] * needed / draws, "accuracy": "estimate"}
    yield {
        "way": "rejection in JAX, extrapolated",
        **cost,
        **scaled,
        "value": found.value,
        "stderr": found.stderr,
    }
    for way, fitting, each, weights in rare.in_pyro():
        count = weights.var() / (_GOAL * weights.mean()) ** 2 if fitting else needed
        seconds = fitting + each * count  # a guide serves one event, so its fit counts
        yield {"way": f"{way}, extrapolated", "seconds": seconds, **_mean("estimate", weights)}


def proposal() -> Rows:
    """Draws 1,000 units for each of 256 three-world events, and runs the model on them.

    The proposal's time includes its weights and all of its checks.
    """
    model, key = cfjax.scm.benchmark("simpson_nlin"), jax.random.key(0)
    start, trained = time.perf_counter(), cfjax.fit_proposal(key, model)
    training, form = time.perf_counter() - start, template(model, 3)
    boxes = exom.sample_boxes(key, model, exom.Bernoulli(3), 256, rare.HALF_WIDTH)

    def guided(key: jax.Array, box: cfjax.scm.Box) -> tuple[jax.Array, ...]:
        draws = trained.sample(key, model, box, 1000)
        return form.holds(draws.noise, box), *draws[1:]  # type: ignore[return-value]

    def plain(key: jax.Array, box: cfjax.scm.Box) -> tuple[jax.Array, ...]:
        return (form.holds(model.sample_noise(key, (1000,)), box),)

    for way, draw, setup in (("cfjax", guided, training), ("plain simulation", plain, 0)):
        run = jax.jit(lambda *cases, f=draw: jax.lax.map(lambda x: f(*x), cases, batch_size=8))
        (hits, *_), cost = timed(functools.partial(run, jax.random.split(key, 256), boxes), 5)
        cost["setup_seconds"] += setup
        yield {"way": way, **cost, **_mean("hit rate", np.mean(hits, axis=1))}


def pcf(table: str, rows: int = 100_000) -> Rows:
    """Predicts with PCF over 100 boosted trees, beside the part of that time spent in the model.

    PCF skips draws that repeat, so the last row is what the model would cost if it did not.
    """
    data = tables.simulate(tables.TABLES[table], np.random.default_rng(0), rows)
    labels = data.observed.select_dtypes(exclude=["number", "bool"])
    frame, inside = data.observed.astype(dict.fromkeys(labels, "category")), [0.0]
    model = HistGradientBoostingRegressor(early_stopping=False, random_state=0).fit(frame, data.y)

    def watched(rows: pd.DataFrame) -> np.ndarray:
        start, predictions = time.perf_counter(), model.predict(rows)
        inside[-1] += time.perf_counter() - start
        return predictions

    def predict() -> np.ndarray:
        inside.append(0.0)
        return fair.predict(frame)

    fair = cfjax.PCF(watched, "group").fit(frame[:10_000])
    yield {"way": "cfjax", **timed(predict, 3)[1]}
    yield {"way": "its calls of the model", "seconds": np.median(inside[2:])}
    fitted = fair.generator_._fitted
    copies = 1 + fitted.draws * (fitted.num_groups - 1)
    once = timed(functools.partial(model.predict, frame), 3)[1]["seconds"]
    yield {"way": "the model on every draw, extrapolated", "seconds": copies * once}
