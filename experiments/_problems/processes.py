"""Processes, each with an observed path and a counterfactual question about it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import cfjax
from cfjax.scm import Event, Quantity, binomial
from cfjax.scm.model import Mechanism


class Question(NamedTuple):
    """The mean of `target` given `given`; with its exact value and standard deviation, if known."""

    model: cfjax.SCM
    target: Quantity
    given: Event | None
    answer: float = np.nan
    deviation: float = np.nan


def _state(last_x: jax.Array, push: jax.Array, u: jax.Array, pull: jax.Array) -> jax.Array:
    return pull * last_x + push + u


_NOISE = {"u": dist.Normal(), "v": dist.Normal()}
_LINEAR: dict[str, Mechanism] = {
    "push": lambda last_x: -0.2 * last_x,
    "x": _state,
    "y": lambda x, v, blur: x + blur * v,
}
_CURVED = _LINEAR | {"y": lambda x, v, blur: jnp.exp((x + blur * v) / 4)}


def hidden_state(seed: int, steps: int = 100, linear: bool = True) -> Question:
    """Where a hidden state would have been, had its feedback been off from halfway on.

    If not `linear`, the readings pass through exp, which hides that the smoother's answer holds.
    """
    rng, half = np.random.default_rng(seed), steps // 2
    pull, blur, asked = rng.uniform(0.7, 1), rng.uniform(0.5, 2), int(rng.integers(half, steps))
    equations, params = _LINEAR if linear else _CURVED, {"pull": pull, "blur": blur}
    model = cfjax.Process(steps, _NOISE, equations, {"last_x": 0.0}, params=params)
    shocks, x, seen = rng.normal(size=(2, steps)), 0.0, np.zeros(steps)
    for t in range(steps):
        x = (pull - 0.2) * x + shocks[0, t]
        seen[t] = x + blur * shocks[1, t]

    # The Kalman filter carries both worlds' states, and holds the other one once it is asked for.
    mean, cov = np.zeros(2), np.zeros((2, 2))
    for t, y in enumerate(seen):
        moved = np.array([1, t <= asked])
        step = np.diag([pull - 0.2, pull - 0.2 if t < half else pull if t <= asked else 1])
        mean, cov = step @ mean, step @ cov @ step + np.outer(moved, moved)
        gain = cov[0] / (cov[0, 0] + blur**2)
        mean, cov = mean + gain * (y - mean[0]), cov - np.outer(gain, cov[0])
    target = cfjax.Var("x")[asked].do(**{f"push[{t}]": 0 for t in range(half, steps)})
    given = cfjax.Var("y") == (seen if linear else np.exp(seen / 4))
    return Question(model, target, given, mean[1], np.sqrt(cov[1, 1]))


def far_walk(seed: int, steps: int = 50, both_sides: bool = False) -> Question:
    """The chance that a random walk ends four to six standard deviations from its start."""
    z, end = np.random.default_rng(seed).uniform(4, 6), cfjax.Var("x")[-1]
    model = cfjax.Process(steps, {"u": _NOISE["u"]}, {"x": _walk}, {"last_x": 0.0})
    event = (abs(end) if both_sides else end) > z * steps**0.5
    return Question(model, event, None, (1 + both_sides) * special.ndtr(-z))


def _walk(last_x: jax.Array, u: jax.Array) -> jax.Array:
    return last_x + u


_SIR: dict[str, Mechanism] = {
    "contacts": lambda step: jnp.where(step < 15, 0.45, 0.15),
    "cases": lambda last_s, last_i, contacts, u, people: binomial(
        u, last_s, -jnp.expm1(-contacts * last_i / people)
    ),
    "recovered": lambda last_i, v: binomial(v, last_i, 0.15),
    "s": lambda last_s, cases: last_s - cases,
    "i": lambda last_i, cases, recovered: last_i + cases - recovered,
}


def epidemic(seed: int, steps: int = 30, people: int = 10_000) -> Question:
    """The cases with distancing from day 8, and not day 15. Only the daily cases were counted."""
    initial = {"last_s": people - 20, "last_i": 20}
    model = cfjax.Process(steps, _NOISE, _SIR, initial, params={"people": float(people)})
    seen = np.asarray(model.sample(jax.random.key(seed), 1)["cases"][0])
    earlier = np.where(np.arange(steps) < 8, 0.45, 0.15)
    return Question(
        model, cfjax.Var("cases").do(contacts=earlier).sum(), cfjax.Var("cases") == seen
    )


_BRANCHING: dict[str, Mechanism] = {
    "rate": lambda: 0.8,
    "cases": lambda last_cases, rate, u: cfjax.scm.poisson(u, 2 + rate * last_cases),
}


def outbreak(seed: int, steps: int = 30) -> Question:
    """The last count of a branching process, had it spread less. Each count bounds its noise."""
    rng, counts, seen = np.random.default_rng(seed), np.arange(128), [5]
    model = cfjax.Process(steps, {"u": _NOISE["u"]}, _BRANCHING, {"last_cases": 5})
    law, rate = 1.0 * (counts == 5), rng.uniform(0.5, 0.75)
    for _ in range(steps):
        seen.append(rng.poisson(mean := 2 + 0.8 * seen[-1]))
        low, high = stats.poisson.cdf([seen[-1] - 1, seen[-1]], mean)
        totals = stats.poisson.cdf(counts, 2 + rate * counts[:, None]).clip(low, high)
        law = law @ np.diff(totals, prepend=low) / (high - low)
    target, given = cfjax.Var("cases")[-1].do(rate=rate), cfjax.Var("cases") == seen[1:]
    return Question(model, target, given, law @ counts, np.sqrt(law @ (counts - law @ counts) ** 2))


def _move(last_state: jax.Array, action: jax.Array, g: jax.Array, moves: jax.Array) -> jax.Array:
    return jnp.argmax(jnp.log(moves[action, last_state]) + g)


_DECISIONS: dict[str, Mechanism] = {
    "policy": lambda: 0,
    "action": lambda policy, last_state, policies: policies[policy, last_state],
    "state": _move,
}


@functools.cache
def _gumbels(states: int) -> dist.Distribution:
    return dist.Gumbel().expand([states])


def decisions(seed: int, steps: int = 20, states: int = 8) -> Question:
    """The sum of the states on an observed path, under another policy, with Gumbel-max moves."""
    rng = np.random.default_rng(seed)
    moves, policies = rng.dirichlet(np.ones(states), (3, states)), rng.integers(3, size=(2, states))
    params = {"moves": moves, "policies": policies}
    model = cfjax.Process(
        steps, {"g": _gumbels(states)}, _DECISIONS, {"last_state": 0}, params=params
    )
    seen, law, total, rows = [0], np.eye(states)[0], 0.0, moves[policies[1], np.arange(states)]
    for _ in range(steps):
        seen.append(rng.choice(states, p=(p := moves[policies[0, seen[-1]], seen[-1]])))
        law = law @ np.array([_switches(p, q, seen[-1]) for q in rows])
        total += law @ np.arange(states)
    state = cfjax.Var("state")
    return Question(model, state.do(policy=1).sum(), state == seen[1:], total)


def _switches(p: np.ndarray, q: np.ndarray, seen: int) -> np.ndarray:
    """The law of the winner under q, given the winner under p.

    If the other winner's clock rings t times as late, the chance is ∫ dt / (Σ max(pᵢ/p, t qᵢ/q))².
    """
    found = np.zeros(len(p))
    for other in np.flatnonzero(q / p > q[seen] / p[seen]):
        a, b = p / p[seen], q / q[other]
        knots = np.unique((a / b).clip(a[other], 1 / b[seen]))
        rates = np.maximum(a, knots[:, None] * b).sum(axis=1)
        found[other] = (np.diff(knots) / (rates[1:] * rates[:-1])).sum() / p[seen]
    found[seen] = 1 - found.sum()
    return found
