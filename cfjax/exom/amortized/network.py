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
from cfjax.inference.batching.box_program import Template, template
from cfjax.inference.estimators.learned import Draws
from cfjax.inference.noise import normal
from cfjax.inference.noise.marginals import REACH
from cfjax.nn import dense
from cfjax.scm import SCM, Box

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


class Choice(NamedTuple):
    """What one coordinate's head is given."""

    description: jax.Array
    anchors: jax.Array
    allowed: jax.Array
    steer: jax.Array


class Example(NamedTuple):
    """A unit in an event, with all that does not depend on the weights worked out."""

    worlds: jax.Array
    summary: jax.Array
    positions: jax.Array
    runs: dict[tuple[int, ...], Choice]


def example(form: Template, ranges: Ranges, key: jax.Array, box: Box, unit: jax.Array) -> Example:
    """Walks to the unit with those positions."""
    guides, (enforcers, steer) = guide.find(form, box), box_ghk.duties(form, box)

    def choose(surprises: jax.Array, index: jax.Array, _: jax.Array, allowed: jax.Array) -> tuple:
        anchors, x = guides.anchors(index, unit[:, None]), unit[index, None]
        description = features.of_units(anchors, surprises, allowed)
        # Rounding can put a unit just outside what is allowed, and then it teaches nothing.
        if allowed.ndim == 2:
            inside, spare = allowed[box_ghk.level_at(x[0], len(allowed))] > -jnp.inf, np.zeros(())
        else:
            low, high = allowed = jnp.clip(allowed, -REACH, REACH)
            inside = ((low <= x) & (x <= high) & (low < high)).any(axis=0)
            spare = np.array([-REACH, REACH])[:, None, None]
        choice = Choice(
            description, anchors, jnp.where(inside, allowed, spare), steer[index] & inside
        )
        return (
            surprises + features.surprise(anchors, x),
            x,
            jax.tree.map(lambda x: x[..., 0], choice),
        )

    runs = box_ghk.walk(form, box, enforcers, key[None], choose, jnp.zeros((guide.COUNT, 1)))[2]
    worlds = features.of_worlds(form, box, ranges)
    return Example(worlds, features.of_guides(guides, steer), unit, runs)


class Network(nn.Module):
    """An encoder that pools the worlds by attention, and a small head for each coordinate.

    Examples and units are in the last axis, along which a CPU can vectorise.
    """

    design: Truncated
    form: Template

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
    def _law(
        self, index: jax.Array, context: jax.Array, positions: jax.Array, choice: Choice
    ) -> heads.Mixture | heads.Levels:
        first, second, last = (self.weights[x][index] for x in ("inputs", "hidden", "outputs"))
        earlier = jnp.where(np.arange(len(positions))[:, None] < index, positions, 0)
        h = nn.relu(dense.apply(first, jnp.vstack([choice.description, earlier])) + context)
        outputs = dense.apply(last, nn.relu(dense.apply(second, h)))
        return heads.law(choice.allowed, outputs, choice.anchors, choice.steer)

    def loss(self, key: jax.Array, *batch: jax.Array) -> jax.Array:
        """The mean of log p(unit) − log q(unit | event)."""
        worlds, summary, positions, runs = Example(*batch)  # type: ignore[arg-type]
        context, total = self._context(worlds, summary), jnp.zeros(())

        def gain(index: jax.Array, context: jax.Array, choice: Choice) -> jax.Array:
            choice = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), choice)
            law = self._law(index, context, positions.T, choice)
            return law.log_ratio(positions[:, index]).mean()

        for run, choices in runs.items():
            part = context[run[0] : run[-1] + 1]
            total -= jax.vmap(gain, (0, 0, 1))(jnp.array(run), part, choices).sum()
        return total

    def sample(self, key: jax.Array, box: Box, num_samples: int) -> Draws:
        form, space, size = self.form, self.form.space, len(self.form.space.coordinates)
        ranges = Ranges(**self.get_variable("model", "ranges"))
        guides, (enforcers, steer) = guide.find(form, box), box_ghk.duties(form, box)
        worlds, summary = features.of_worlds(form, box, ranges), features.of_guides(guides, steer)
        context, keys = self._context(worlds[None], summary[None]), jax.random.split(key, 3)
        party = missed_modes.Scouts.send(keys[2], steer)
        count, own, rest = num_samples + len(party.places), np.s_[:num_samples], np.s_[num_samples:]
        normals, choosers = jax.random.normal(keys[0], (2, size, count))
        choosers, keys = normal.cdf(choosers), jax.random.split(keys[1], count)

        def choose(
            state: tuple, index: jax.Array, positions: jax.Array, allowed: jax.Array
        ) -> tuple:
            surprises, log_ratios, scouted = state
            anchors = guides.anchors(index, positions)
            choice = Choice(
                features.of_units(anchors, surprises, allowed), anchors, allowed, steer[index]
            )
            law = self._law(index, context[index], positions, choice)
            x, lengths = law.draw(normals[index], choosers[index])
            far, diverted, theirs = party.divert(
                index, allowed[..., rest], normals[index, rest], x[rest]
            )
            x = jnp.hstack([x[own], far])
            ours, drawn = -law.log_ratio(x), jnp.where(jnp.isfinite(x), x, 0)  # if nothing fits
            surprises += features.surprise(anchors, drawn)
            scouted += jnp.where(diverted, theirs, ours[rest])
            return (surprises, log_ratios + ours, scouted), drawn, lengths[own]

        start = jnp.zeros((guide.COUNT, count)), jnp.zeros(count), jnp.zeros(len(party.places))
        positions, (_, log_ratios, scouted), lengths = box_ghk.walk(
            form, box, enforcers, keys, choose, start
        )
        log_ratios = jnp.where(jnp.isfinite(log_ratios), log_ratios, -jnp.inf)
        noise = jax.vmap(functools.partial(box_ghk.noise, space), (0, 1))(keys, positions)
        weights = jnp.where(form.holds(noise, box), log_ratios, -jnp.inf)
        missed = missed_modes.missed(weights[own], weights[rest], scouted, steer.sum())
        errors = jax.vmap(functools.partial(box_ghk.error, space), 1)(
            positions[:, own], jnp.vstack(list(lengths.values()))
        )
        radius = (positions[:, own] ** 2 @ jax.nn.softmax(log_ratios[own])).sum()
        usual = (radius < stats.chi2.isf(_UNUSUAL, size)) & ranges.contain(form.program.model, box)
        noise = {name: x[own] for name, x in noise.items()}
        return Draws(noise, log_ratios[own], errors, usual | ~steer.any(), missed)
