"""Our proposal. The model truncates each coordinate, and the network has only to look ahead."""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from cfjax.exom import box_ghk
from cfjax.exom.amortized import features, guide, heads, missed_modes
from cfjax.exom.amortized.features import Ranges
from cfjax.exom.box_ghk import Allowed, Pieces
from cfjax.inference.batching.box_program import Template, template
from cfjax.inference.estimators.learned import Draws
from cfjax.inference.noise.marginals import REACH, Normal
from cfjax.nn import dense
from cfjax.scm import SCM, Box
from cfjax.scm.structure import Structure

_UNUSUAL = 1e-6  # training has met no unit that is further out than all but this share


@dataclasses.dataclass(frozen=True)
class Truncated:
    """The design of our network."""

    worlds: int
    tolerance: float
    width: int = 96
    head_width: int = 32

    def network(self, model: SCM) -> "Network":
        return Network(self, template(model, self.worlds))


class Step(NamedTuple):
    """What one coordinate's head is given in training."""

    description: jax.Array
    guides: Normal
    allowed: Allowed
    ahead: jax.Array


class Example(NamedTuple):
    """A unit in an event, with all that does not depend on the weights worked out."""

    worlds: jax.Array
    summary: jax.Array
    positions: jax.Array
    runs: dict[tuple[int, ...], Step]


def example(form: Template, ranges: Ranges, key: jax.Array, box: Box, unit: jax.Array) -> Example:
    """Leads the sampler to the unit with those positions."""
    guides, (enforcers, ahead) = guide.find(form, box), box_ghk.assign(form, box)

    def choose(distances: jax.Array, index: jax.Array, _: jax.Array, allowed: Allowed) -> tuple:
        laws, x = guides.conditionals(index, unit[:, None]), unit[index, None]
        description = features.of_units(laws, distances, allowed)
        # Rounding can put a unit just outside what is allowed, and then it teaches nothing.
        if isinstance(allowed, Pieces):
            low, high = (jnp.clip(end, -REACH, REACH) for end in allowed)
            inside = ((low <= x) & (x <= high) & (low < high)).any(axis=0)
            allowed = Pieces(jnp.where(inside, low, -REACH), jnp.where(inside, high, REACH))
        else:
            inside = allowed[box_ghk.level_at(x[0], len(allowed))] > -jnp.inf
            allowed = jnp.where(inside, allowed, 0)
        step = Step(description, laws, allowed, ahead[index] & inside)
        return distances + laws.to_normal(x) ** 2, x, jax.tree.map(lambda x: x[..., 0], step)

    runs = box_ghk.scan(form, box, enforcers, key[None], choose, jnp.zeros((guide.COUNT, 1)))[2]
    worlds = features.of_worlds(form, box, ranges)
    return Example(worlds, features.of_guides(guides, ahead), unit, runs)


class Network(nn.Module):
    """An encoder that pools the worlds by attention, and a small head for each coordinate.

    Examples and units are in the last axis, along which a CPU can vectorise.
    """

    design: Truncated
    form: Template

    @property
    def structure(self) -> Structure:
        """The owner of the compiled training loop, which is freed with its models."""
        return self.form.structure

    def setup(self) -> None:
        space, width, units = self.form.space, self.design.width, self.design.head_width
        size = len(space.coordinates)
        outputs = max(heads.OUTPUTS, *(box_ghk.levels(space, i) for i in range(size)))
        shapes = {
            "world": (width, features.PER_SCALAR * len(self.form.smooth)),
            "encoder": (width, width),
            "attention": (2 * width, width),
            "mixer": (width, width + features.PER_COORDINATE * size),
            "context": (size * units, width),
            "inputs": (size, units, features.PER_UNIT + size),
            "hidden": (size, units, units),
            "outputs": (size, outputs, units),
        }

        def initialise(key: jax.Array) -> dict[str, jax.Array]:
            weights = dense.initialise(key, shapes)
            return weights | {"outputs": weights["outputs"] / 20}  # so as to start from the guides

        self.weights = self.param("weights", initialise)

    @nn.nowrap
    def _context(self, worlds: jax.Array, summary: jax.Array) -> jax.Array:
        """What each head is told of each event, with shape (coordinates, head width, events)."""
        w, (events, count, _) = self.weights, worlds.shape
        h = nn.silu(dense.apply(w["world"], worlds.T.reshape(-1, count * events)))
        h = dense.apply(w["attention"], nn.silu(dense.apply(w["encoder"], h)))
        values, logits = jnp.split(h, 2)
        shares = jnp.exp(heads.soft_clip(logits, 10))
        pooled = sum(jnp.split(shares * values, count, 1)) / sum(jnp.split(shares, count, 1))
        h = nn.silu(dense.apply(w["mixer"], jnp.vstack([pooled, summary.T])))
        return dense.apply(w["context"], h).reshape(-1, self.design.head_width, events)

    @nn.nowrap
    def _head(
        self, index: jax.Array, context: jax.Array, inputs: jax.Array, on: jax.Array | bool = True
    ) -> jax.Array:
        """Under `vmap`, `on` gives each box its own matrices, which spares transposed copies."""
        first, second, last = (self.weights[x][index] * on for x in ("inputs", "hidden", "outputs"))
        h = nn.relu(dense.apply(first, inputs) + context)
        return dense.apply(last, nn.relu(dense.apply(second, h)))

    def loss(self, key: jax.Array, *batch: jax.Array) -> jax.Array:
        """The mean of log p(unit) − log q(unit | event)."""
        worlds, summary, positions, runs = Example(*batch)  # type: ignore[arg-type]
        context, total = self._context(worlds, summary), jnp.zeros(())

        def gain(index: jax.Array, context: jax.Array, step: Step) -> jax.Array:
            step = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), step)
            earlier = jnp.where(np.arange(positions.shape[1]) < index, positions, 0)
            outputs = self._head(index, context, jnp.vstack([step.description, earlier.T]))
            reading = heads.read(step.allowed, outputs, step.guides)
            return (
                heads.law(step.allowed, reading, step.ahead).log_ratio(positions[:, index]).mean()
            )

        for run, steps in runs.items():
            part = context[run[0] : run[-1] + 1]
            total -= jax.vmap(gain, (0, 0, 1))(jnp.array(run), part, steps).sum()
        return total

    def sample(self, key: jax.Array, box: Box, num_samples: int) -> Draws:
        form, space, size = self.form, self.form.space, len(self.form.space.coordinates)
        ranges, keys = Ranges(**self.get_variable("model", "ranges")), jax.random.split(key, 4)
        guides, (enforcers, ahead) = guide.find(form, box), box_ghk.assign(form, box)
        worlds, summary = features.of_worlds(form, box, ranges), features.of_guides(guides, ahead)
        context = self._context(worlds[None], summary[None])
        scouts = missed_modes.Scouts.send(keys[0], ahead, num_samples)
        count, own, rest = len(scouts.places), np.s_[:num_samples], np.s_[num_samples:]
        normals = jax.random.normal(keys[1], (size, count))
        choosers = jax.random.uniform(keys[2], (size, count))
        keys = jax.random.split(keys[3], count)

        def choose(state: tuple, index: jax.Array, positions: jax.Array, allowed: Allowed) -> tuple:
            (distances, log_ratios, scouted), laws = state, guides.conditionals(index, positions)

            def read(units: slice) -> tuple:
                given = jax.tree.map(lambda x: x[..., units], (laws, distances, allowed))
                inputs = jnp.vstack([features.of_units(*given), positions[:, units]])
                outputs = self._head(index, context[index], inputs, ahead[index])
                reading = heads.read(given[2], outputs, given[0])
                return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(x), count)), reading)

            # One unit stands for all where the head is of no use, or no unit yet differs.
            each = _for_any_box(ahead[index]) & ((index > 0) | bool(space.opaque))
            reading = jax.lax.cond(each, lambda: read(np.s_[:]), lambda: read(np.s_[:1]))
            law = heads.law(allowed, reading, ahead[index])
            x, lengths, theirs = scouts.draw(index, law, normals[index], choosers[index])
            drawn = jnp.where(jnp.isfinite(x), x, 0)  # if nothing fits
            distances += laws.to_normal(drawn) ** 2
            return (distances, log_ratios - law.log_ratio(x), scouted + theirs), drawn, lengths

        start = jnp.zeros((guide.COUNT, count)), jnp.zeros(count), jnp.zeros(count)
        positions, state, runs = box_ghk.scan(form, box, enforcers, keys, choose, start)
        log_ratios = jnp.where(jnp.isfinite(state[1]), state[1], -jnp.inf)
        noise = jax.vmap(functools.partial(box_ghk.noise, space), (0, 1))(keys, positions)
        weights = heads.stored(jnp.where(form.holds(noise, box), log_ratios, -jnp.inf))
        missed = missed_modes.missed(weights[own], weights[rest], state[2][rest], ahead.sum())
        lengths = jnp.vstack(list(runs.values()))
        errors = jax.vmap(functools.partial(box_ghk.error, space), 1)(positions, lengths)
        radius = (positions[:, own] ** 2 @ jax.nn.softmax(log_ratios[own])).sum()
        usual = (radius < stats.chi2.isf(_UNUSUAL, size)) & ranges.contain(form.program.model, box)
        noise = {name: x[own] for name, x in noise.items()}
        return Draws(noise, log_ratios[own], errors[own], usual | ~ahead.any(), missed)


@jax.custom_batching.custom_vmap
def _for_any_box(flag: jax.Array) -> jax.Array:
    """One flag for all boxes under `vmap`, so that a `cond` on it still runs one branch."""
    return flag


_for_any_box.def_vmap(lambda size, batched, flags: (_for_any_box(flags.any()), False))
