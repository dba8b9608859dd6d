"""A variable that is given by a table of probabilities, and the noise that links its worlds."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike

from cfjax._arrays import Array, module_of
from cfjax._checks import check_choice, is_traced
from cfjax.scm.domains import Domain, Levels

Coupling = Literal["gumbel", "ordered"]
_ROUNDING = 0.0101  # as in 0.33, 0.33, 0.33


class CPT:
    """A conditional probability table, which stands in `SCM(equations=)` for a function.

    A table fixes each intervention's law, but not what one unit would have been in another world.
    The coupling adds that. The model gives the variable `x` its domain, and a noise `u_x`.

    Args:
        labels: The variable's levels, as in `SCM(domains=)`.
        probabilities: An array with an axis for each parent and a last one for the labels; or a
            dict or frame from the parents' labels to rows. A row that is a dict or a series goes by
            its labels. One that misses 1 by up to 0.01 is rescaled.
        parents: The names of variables that are tables too, or that have their levels in `domains`.
        coupling: With "gumbel" each label has a Gumbel noise, and the greatest sum of that and its
            log probability wins, so the labels' order does not matter. With "ordered" a unit keeps
            its rank among the labels, which suits low, medium and high. For two labels they agree.

    Examples:
        >>> import jax, cfjax
        >>> rain = cfjax.CPT(["no", "yes"], [0.8, 0.2])
        >>> wet = cfjax.CPT(["no", "yes"], {"no": [0.9, 0.1], "yes": [0.2, 0.8]}, parents="rain")
        >>> model = cfjax.SCM({}, {"rain": rain, "wet": wet})
        >>> cfjax.probability(jax.random.key(0), model, cfjax.Var("wet") == "yes")
        0.24 (exact)

    References:
        Oberst and Sontag, *Counterfactual Off-Policy Evaluation with Gumbel-Max Structural Causal
        Models*, 2019.
    """

    def __init__(
        self,
        labels: Domain,
        probabilities: ArrayLike | Sequence[Any] | Mapping[Any, Any],
        parents: str | Sequence[str] = (),
        coupling: Coupling = "gumbel",
    ) -> None:
        check_choice("coupling", coupling, get_args(Coupling))
        self.labels, self.probabilities, self.coupling = labels, probabilities, coupling
        self.parents = (parents,) if isinstance(parents, str) else tuple(parents)
        if len(set(self.parents)) < len(self.parents):
            raise ValueError(f"a table's parents must be distinct; got {self.parents}")

    def __repr__(self) -> str:
        return f"CPT({self.labels!r}, parents={self.parents}, coupling={self.coupling!r})"


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """A table's equation, of its parents and then its noise. It takes a unit, or rows of NumPy."""

    name: str
    probabilities: np.ndarray
    values: np.ndarray
    parents: dict[str, np.ndarray]  # the values that each axis stands for
    coupling: Coupling

    @property
    def law(self) -> dist.Distribution:
        return _law(self.coupling, len(self.values) if self.coupling == "gumbel" else 0)

    @functools.cached_property
    def log_probabilities(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.probabilities)

    @functools.cached_property
    def cuts(self) -> np.ndarray:
        """Where a uniform noise passes each label. No rounding leads past the last possible one."""
        rest = np.cumsum(self.probabilities[..., ::-1], axis=-1)[..., -2::-1]
        return np.where(rest > 0, np.cumsum(self.probabilities, axis=-1)[..., :-1], 2)

    def row(self, *inputs: Array) -> tuple[Array, ...]:
        """The index of the row for some values of the parents."""
        places = []
        for (parent, values), x in zip(self.parents.items(), inputs, strict=True):
            matches = x[..., None].astype(np.float32) == values.astype(np.float32)
            if not is_traced(x) and (other := x[~matches.any(axis=-1)]).size:
                raise ValueError(f"the table of {self.name!r} has no row for {parent} = {other[0]}")
            places.append(matches.argmax(axis=-1))
        return tuple(places)

    def __call__(self, *inputs: Array) -> Array:
        own, (*parents, u) = module_of(inputs), inputs
        table = self.log_probabilities if self.coupling == "gumbel" else self.cuts
        row = own.asarray(table, u.dtype)[self.row(*parents)]
        place = (row + u).argmax(-1) if self.coupling == "gumbel" else (row <= u[..., None]).sum(-1)
        return own.asarray(self.values)[place]


@functools.cache
def _law(coupling: Coupling, size: int) -> dist.Distribution:
    """Tables share these objects, and so their compiled samplers."""
    return dist.Uniform() if coupling == "ordered" else dist.Gumbel(np.zeros(size), np.ones(()))


def read(name: str, table: CPT, levels: Mapping[str, Levels]) -> Lookup:
    """Checks a table against the levels of its variable and of its parents."""
    for variable in (name, *table.parents):
        if not levels.get(variable):
            raise ValueError(
                f"the table of {name!r} needs the levels of {variable!r}, which must be a table "
                "with labels, or a variable whose levels are listed in SCM(domains=)"
            )
    axes, given = [levels[x] for x in (*table.parents, name)], table.probabilities
    if is_labelled := hasattr(given, "keys"):
        given = _rows(name, given, axes)
    try:
        array = np.array(given, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the table of {name!r} needs rows of numbers: {error}") from None
    shape = tuple(map(len, axes))
    if is_labelled:
        array = array.reshape(*shape[:-1], -1)
    if array.shape != shape:
        order = ", ".join((*table.parents, name))
        raise ValueError(
            f"the table of {name!r} needs shape {shape}, for {order}; got {array.shape}"
        )
    totals = array.sum(axis=-1)
    if len(wrong := np.argwhere(~((abs(totals - 1) <= _ROUNDING) & (array >= 0).all(axis=-1)))):
        labels = [list(axis)[place] for axis, place in zip(axes, wrong[0], strict=False)]
        raise ValueError(
            f"each row in the table of {name!r} must be probabilities that add up to 1; got "
            f"{array[*wrong[0]].tolist()}" + f" for {', '.join(map(str, labels))}" * bool(labels)
        )
    *parents, own = (np.array([*axis.values()]) for axis in axes)
    inputs = dict(zip(table.parents, parents, strict=True))
    return Lookup(name, array / totals[..., None], own, inputs, table.coupling)


def _rows(name: str, given: Any, axes: Sequence[Levels]) -> list:  # noqa: ANN401
    """Of a dict, a frame or a series, which all go by their labels."""
    given = given.to_dict("index") if hasattr(given, "columns") else dict(given)
    given = given if axes[:-1] or () in given else {(): given}
    rows = {key if isinstance(key, tuple) else (key,): row for key, row in given.items()}
    keys = dict.fromkeys(itertools.product(*axes[:-1]))
    if wrong := [x for x in rows if x not in keys]:
        raise ValueError(
            f"the table of {name!r} has a row for {wrong[0]}, which are not its parents' labels"
        )
    if missing := [x for x in keys if x not in rows]:
        raise ValueError(f"the table of {name!r} has no row for {missing[0]}")
    for key, row in rows.items():
        if hasattr(row, "keys"):
            if (found := dict(row)).keys() != axes[-1].keys():
                raise ValueError(
                    f"a row of {name!r} needs the labels {[*axes[-1]]}; got {[*found]}"
                )
            rows[key] = [found[label] for label in axes[-1]]
    return [rows[key] for key in keys]
