"""Reads an equation as a choice among a few options, which its own noise makes.

That is so for a table; for an argmax of numbers plus Gumbel noise; and for any equation that only
compares a scalar noise with thresholds, however those depend on the parents.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _arrays
from cfjax.inference.host import chains
from cfjax.inference.host.chains import Chain, Form
from cfjax.inference.host.runner import Runner, UnsuitedError
from cfjax.inference.noise import normal
from cfjax.scm.counts import COUNT
from cfjax.scm.cpt import Coupling
from cfjax.scm.invertible import MARK

_MOST_OPTIONS, _MOST_SEARCHES = 256, 2**22  # for one unit; and for them all
_PROBES = np.array([1, 1e-3, 0.1, 3, 8])  # exponentials at which a noise is compared with a Gumbel


class Options(NamedTuple):
    """Both have a row for each unit, or one for all, and then an axis of options."""

    log_probabilities: np.ndarray
    values: np.ndarray


class Choice:
    """The equation at a node, and the noise that chooses. `coupling` is None if it is no choice."""

    def __init__(self, runner: Runner, node: int, noise: int) -> None:
        self.runner, self.node, self.noise, self.table = runner, node, noise, runner.table(node)
        self.inputs = [x for x in dict.fromkeys(runner.nodes[node].args) if x != noise]
        self.coupling: Coupling | None = self.table and self.table.coupling  # type: ignore[assignment]
        if self.table:
            return
        self.chain, self.law = Chain(runner, noise, [node], [node]), runner.law(noise)
        gates, passage = self.chain.gates, self.chain.passage
        if not self.law.family or passage.gates is None or COUNT in gates:
            return
        if gates == ["argmax"] and len(self.law.shape) == 1 and passage.elementwise:
            self.coupling = "gumbel"
        elif "argmax" not in gates and not self.law.shape:
            self.coupling = "ordered"

    def options(self, values: Mapping[int, np.ndarray]) -> Options:
        """For the units that have these inputs."""
        if table := self.table:
            row = table.row(*(values[x] for x in self.runner.nodes[self.node].args[:-1]))
            own = table.values.astype(self.runner.blank(self.node).dtype)
            return Options(np.atleast_2d(table.log_probabilities[row]), own[None])
        return self._gumbel(values) if self.coupling == "gumbel" else self._ordered(values)

    def _gumbel(self, values: Mapping[int, np.ndarray]) -> Options:
        """The scores must follow a Gumbel's quantiles, at one scale for all the options."""
        law, gates, blank = self.law, self.chain.passage.gates, self.runner.blank(self.noise)
        probes = law.cast(law.from_exponential(np.outer(_PROBES, np.ones(law.shape))))
        logits, scale, misfit, results = self.chain.map(_scores, gates, blank, values, probes)
        if any(step.name == MARK for step in self.chain.tape.steps):
            scale = np.ones(1)  # a proxy was fitted with true Gumbels, which its map approximates
        elif not np.all((scale > 0) & (misfit < 1e-6 * scale)):
            raise UnsuitedError(f"the argmax in {self._name!r} is not of numbers plus Gumbel noise")
        logits = logits.astype(float) / scale[:, None]
        return Options(logits - _arrays.logsumexp(logits)[:, None], results)

    def _ordered(self, values: Mapping[int, np.ndarray]) -> Options:
        law, gates = self.law, self.chain.passage.gates
        low, high = law.bounds()
        ends, results = [np.full(1, low)], list[np.ndarray]()
        while (ends[-1] < high).any():
            if len(results) == _MOST_OPTIONS or sum(map(len, ends)) > _MOST_SEARCHES:
                raise UnsuitedError(f"{self._name!r} has too many thresholds")
            end, result, is_nan = self.chain.map(_cell, gates, ends[-1], values, high)
            if not results and is_nan.any():
                raise UnsuitedError(f"{self._name!r} compares NaN at both ends of its noise")
            end = np.maximum(end, np.nextafter(ends[-1], high))  # rounding may stall a search
            ends.append(end[:1] if (end == end[0]).all() else end)  # then one search serves all
            results.append(result)
        ends = [*np.broadcast_arrays(*ends)]
        z = np.stack([np.where(x < high, law.to_normal(x.astype(float)), np.inf) for x in ends], 1)
        z[:, 0] = -np.inf
        log_masses = np.where(z[:, :-1] < z[:, 1:], normal.log_mass(z[:, :-1], z[:, 1:]), -np.inf)
        # A threshold that rounding has put just inside a bound leaves a cell that was never meant.
        widths = np.diff(np.stack(ends, 1))
        meant = (widths > 8 * np.spacing(abs(np.stack(ends[1:], 1)))) & (log_masses > -650)
        return Options(np.where(meant, log_masses, -np.inf), np.stack(results, 1))

    @property
    def _name(self) -> str:
        return self.runner.nodes[self.node].detail


def _scores(form: Form, gates: tuple, inputs: tuple, probes: jax.Array) -> tuple:
    """The logits, the noise's scale, how far that is from a Gumbel, and each option's value."""
    scores = jax.vmap(lambda u: form.opened((u, *inputs[1:]), gates)[1][0][1][0])(probes)
    logits, gumbels = scores[0], -np.log(_PROBES[1:, None])
    gains, best = scores[1:] - logits, logits.argmax()
    scale = gains[0, best] / gumbels[0, 0]
    slack = 64 * jnp.finfo(logits.dtype).eps * (abs(logits) + abs(logits[best]) + 8 * scale)
    misfit = jnp.where(logits == -jnp.inf, 0, abs(gains - scale * gumbels) - slack).max()
    results = jax.vmap(lambda k: form.opened(inputs, gates, k)[0][0])(jnp.arange(len(logits)))
    return logits, scale, misfit, results


def _cell(form: Form, gates: tuple, inputs: tuple, high: jax.Array) -> tuple[jax.Array, ...]:
    """Where the cell that starts at the noise ends, its value, and if a gate ends as it is, in NaN.

    Each gate is monotone where it is defined, so a tail in which it takes NaN is a cell of its own.
    """
    start, *others = inputs

    def signature(u: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        point = (u, *others)
        return [step.apply(*x)[0] for step, x in form.opened(point, gates)[1]], form.nans(point)

    def differs(u: jax.Array) -> jax.Array:
        changes = jax.tree.map(lambda a, b: (a != b).any(), signature(u), signature(start))
        return jnp.array(jax.tree.leaves(changes)).any()

    last = chains.before(high)
    (value,) = form(jnp.minimum(start, last), *others)
    is_nan = (signature(start)[1] & signature(last)[1]).any()
    return chains.first(differs, start, high), value, is_nan
