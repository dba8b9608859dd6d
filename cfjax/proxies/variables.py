"""A column as a proxy's variable.

One cell has four forms. Its *number* is what its field reads. Its *state* is that, standardised, so
that single precision is enough. Its *coordinate* is what its mechanism gives, and its *value* is
what the SCM shows.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from cfjax.scm.domains import Domain
from cfjax.tables import Column, Layout, fields, kinds, scales
from cfjax.tables.fields import Field
from cfjax.tables.scales import Grid

PLAIN, FLEXIBLE, POWER = range(3)  # which mechanisms see a feature
_STEPS, _LISTED = 32, 16  # the most values that each get a step, and that each get a feature
MOST_LEVELS = 1_000
_FEW = 8  # values, which are levels even in a small table
_MARGIN = 1.0  # in standard deviations: new rows often pass the old extremes by a little
_SCORES = np.linspace(-3.2, 3.2, 33)


@dataclasses.dataclass(frozen=True)
class Variable:
    """A column, and what its children see of it.

    Attributes:
        field: The column's labels or scale.
        centre, spread: They standardise its numbers.
        knots: Rising states, from the least to the greatest in the data.
        scores: The knots' normal scores.
        powers: The coefficients of a quadratic and a cubic, orthonormal in the data.
        positive: Whether a smooth column stops short at 0, as a price does.
    """

    field: Field
    centre: float = 0.0
    spread: float = 1.0
    knots: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    powers: tuple[tuple[float, ...], ...] = ()
    positive: bool = False

    @classmethod
    def infer(cls, column: pd.Series) -> Self | str:
        """The variable for a column, or the reason why there is none."""
        field = kinds.infer(column, np.zeros(len(column), int))
        if isinstance(field, str):
            return field
        return refusal(field, MOST_LEVELS) or cls.of(field, field.read(column.dropna()))

    @classmethod
    def of(cls, field: Field, numbers: np.ndarray) -> Self:
        """The variable for a field, whose `numbers` have no gaps."""
        field = dataclasses.replace(field, affected=True)
        if field.scale is None:
            return cls(field)
        numbers = numbers.clip(field.scale.low, field.scale.high)
        is_few = len(np.unique(numbers[:100])) <= min(_FEW, len(numbers) / 2)
        ranks = bool(field.labels) or (is_few and len(numbers) <= 100)
        options = {"times": field.form in ("date", "duration"), "ranks": ranks}
        if isinstance(scale := scales.choose(numbers, **options), Grid):
            grid = scales.choose(numbers, ranks=True, steps=_STEPS)
            field, scale = dataclasses.replace(field, scale=grid), scales.smooth(numbers)
        states = np.sort(numbers - scale.centre) / scale.spread
        shares = np.r_[0, special.ndtr(_SCORES), 1]
        knots, places = np.unique(np.quantile(states, shares, method="lower"), return_index=True)
        below, through = states.searchsorted(knots), states.searchsorted(knots, side="right")
        scores = special.ndtri((below + through) / 2 / len(states))
        some = states[:: 1 + len(states) // 100_000]
        root = np.linalg.qr(np.vander(some, 4, increasing=True) / len(some) ** 0.5, mode="r")
        powers = np.linalg.inv(root).T[2:] if len(places) > 4 else np.empty((0, 4))
        least, (low, middle) = (
            numbers.min(),
            np.quantile(some, [0.01, 0.5]) * scale.spread + scale.centre,
        )
        return cls(
            field,
            scale.centre,
            scale.spread,
            tuple(knots.tolist()),
            tuple(scores.tolist()),
            tuple(map(tuple, powers.tolist())),
            bool(least > 0 and low - least < 0.3 * (middle - low)),
        )

    @property
    def name(self) -> str:
        return self.field.name

    @property
    def numbers(self) -> np.ndarray | None:
        """Every number that the variable can take, unless it is smooth."""
        return self.field.values

    @property
    def column(self) -> Column:
        return self.field.column

    @property
    def layout(self) -> Layout:
        return Layout([self.column])

    @property
    def values(self) -> np.ndarray | None:
        """The SCM's value for each of `numbers`. Text is coded by its place among the labels."""
        labels = self.field.labels
        if labels and not any(isinstance(label, str) for label in labels):
            own = np.array(labels)
            if len(set(own.astype(np.float32))) == len(own):
                return own if abs(own.astype(float)).max() < 2**31 else own.astype(float)
        numbers = self.numbers
        return numbers.astype(int) if self.field.whole and numbers is not None else numbers

    @property
    def domain(self) -> Domain | None:
        """What the SCM is told of the variable's levels."""
        if self.values is None or not self.field.labels:
            return None if self.values is None else "discrete"
        return dict(zip(self.field.labels, self.values.tolist(), strict=True))  # type: ignore[arg-type]

    def standardise(self, numbers: np.ndarray) -> np.ndarray:
        """The states of some numbers."""
        return (numbers - self.centre) / self.spread

    def usual(self, numbers: np.ndarray) -> np.ndarray:
        """The numbers, with gross outliers moved to the ends of the rest."""
        scale = self.field.scale
        return numbers if scale is None else numbers.clip(scale.low, scale.high)

    def restore(self, states: np.ndarray) -> np.ndarray:
        """The inverse of `standardise`, to the nearest number that the variable can take."""
        return self.field.restore(states.astype(float) * self.spread + self.centre)

    def read(self, value: jax.Array) -> jax.Array:
        """The state for a value of the SCM's."""
        if self.field.labels:
            value = abs(value.astype(float) - np.asarray(self.values, float)).argmin()
        return (value.astype(float) - self.centre) / self.spread

    @property
    def _states(self) -> np.ndarray:
        return self.standardise(np.asarray(self.numbers))

    def level(self, state: jax.Array) -> jax.Array:
        """The place of the nearest of `numbers`."""
        return jnp.sum(state[..., None] > (self._states[1:] + self._states[:-1]) / 2, axis=-1)

    def encode(self, state: jax.Array, uniform: jax.Array) -> jax.Array:
        """The coordinates of a state. `uniform` places it among its ties."""
        if self.numbers is None:
            return self.unfloor(state)[..., None]
        return self.field.coordinates(self.level(state), uniform)

    def decode(self, x: jax.Array) -> jax.Array:
        """The inverse of `encode`."""
        if self.numbers is None:
            return self.floor(x[0])
        return jnp.where(jnp.isnan(x[0]), jnp.nan, jnp.asarray(self._states)[self.field.level(x)])

    def floor(self, x: jax.Array) -> jax.Array:
        """A smooth column's state. Below the data, a positive one nears 0 and never passes it."""
        if not self.positive:
            return x
        least, room = self.knots[0], self.knots[0] + self.centre / self.spread
        return jnp.where(x < least, least + room * jnp.expm1(jnp.minimum(x - least, 0) / room), x)

    def unfloor(self, state: jax.Array) -> jax.Array:
        """The inverse of `floor`."""
        if not self.positive:
            return state
        least, room = self.knots[0], self.knots[0] + self.centre / self.spread
        below = room * jnp.log1p(jnp.clip((state - least) / room, -1 + 1e-6, 0))
        return jnp.where(state < least, least + below, state)

    @property
    def roles(self) -> list[int]:
        """One for each feature."""
        if self.field.scale is None:
            return [PLAIN] * self.column.size
        return [PLAIN] + [FLEXIBLE] * (1 + self._listed) + [POWER] * len(self.powers)

    @property
    def _listed(self) -> int:
        return 0 if self.numbers is None or len(self.numbers) > _LISTED else len(self.numbers)

    def features(self, state: jax.Array) -> jax.Array:
        """What the children's networks see. Well beyond the data, the powers go on straight."""
        if self.field.scale is None:
            return self.encode(state, state)
        inside = jnp.clip(state, self.knots[0] - _MARGIN, self.knots[-1] + _MARGIN)
        knots, rises = np.array(self.knots), np.diff(self.scores)
        shares = jnp.clip((state[..., None] - knots[:-1]) / np.diff(knots).clip(1e-6), 0, 1)
        found = [state, self.scores[0] + jnp.sum(shares * rises, axis=-1)]
        found += [self.level(state) == place for place in range(self._listed)]
        for a, b, c, d in self.powers:
            slope = b + inside * (2 * c + inside * 3 * d)
            found.append(a + inside * (b + inside * (c + inside * d)) + slope * (state - inside))
        return jnp.stack(found, axis=-1)


def refusal(field: Field, most: int = fields.MOST_LEVELS) -> str | None:
    """Why a field cannot be a variable, if it cannot."""
    if field.scale is None and len(field.labels) > most:
        return f"it has {len(field.labels):,} levels, and the most is {most:,}"
    return kinds.CONSTANT if len(field.labels) == 1 else None


def nearest(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each value's place among the levels, up to rounding; or −1."""
    places = abs(values.astype(float)[:, None] - levels).argmin(axis=1)
    return np.where(np.isclose(values, levels[places], rtol=1e-6, atol=0), places, -1)
