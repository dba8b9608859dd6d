"""`counterfactual`: what each row of a table would have been, in any SCM."""

import warnings
from collections.abc import Mapping

import jax
import numpy as np
import pandas as pd

from cfjax._checks import check_choice, check_key
from cfjax._devices import full_precision
from cfjax.inference import relative
from cfjax.proxies.replay import kind_for, translate
from cfjax.scm import SCM, Quantity, domains
from cfjax.scm.domains import as_constant
from cfjax.scm.query import Operand
from cfjax.tables import cells
from cfjax.tables.fields import Field
from cfjax.tables.schema import by_name


@full_precision()
def counterfactual(
    key: jax.Array, model: SCM, frame: pd.DataFrame, do: Mapping[str, Operand]
) -> pd.DataFrame:
    """What each row would have been under an intervention, with the frame's columns and index.

    Where a row reveals its noise, as continuous cells do without confounding, this is exact for the
    model. Otherwise it is one draw from the row's counterfactual distribution. No data can confirm
    it: see `fit_scm` for what a proxy assumes.

    Args:
        key: The random key.
        model: Any SCM. Its variables that the frame lacks are taken as unobserved.
        frame: The rows. Columns that are not variables are passed through. A proxy also takes
            missing cells, which stay missing unless they are set to a value.
        do: The value or label to force on some columns: one for all rows, or one for each. Or a
            quantity of each row, such as `Var("y") + 1`.

    Returns:
        A new frame. A cell that does not change is kept exactly.

    Warns:
        UserWarning: If an intervention lies outside a proxy's data, or they lack overlap for it.

    Examples:
        >>> import jax, numpyro.distributions as dist, pandas as pd, cfjax
        >>> model = cfjax.SCM(
        ...     {"ux": dist.Normal(), "uy": dist.Normal()},
        ...     {"x": lambda ux: ux, "y": lambda x, uy: 2 * x + uy},
        ... )
        >>> frame = pd.DataFrame({"x": [0.0, 1.0], "y": [0.5, 1.0]})
        >>> cfjax.counterfactual(jax.random.key(0), model, frame, {"x": 2})["y"].round(2).tolist()
        [4.5, 3.0]

    References:
        Pearl, *Causality*, 2009, section 7.1: abduction, action and prediction.
    """
    check_key(key)
    if not isinstance(model, SCM) or not isinstance(frame, pd.DataFrame):
        raise TypeError("the arguments are a key, an SCM, a DataFrame and the intervention")
    do = {str(name): value for name, value in do.items()}
    for name, value in do.items():
        if isinstance(value, pd.Series) and not value.index.equals(frame.index):
            raise ValueError(
                f"the Series for {name!r} has another index than the frame. Reindex it, or give "
                "an array to go by position"
            )
        check_choice("a variable in do", name, model.variables)
    columns = by_name(frame.reset_index(drop=True), do=do)
    if frame.empty or not do:
        return frame.copy()
    kind = kind_for(model)
    fields = {name: kind.field(model, columns[name]) for name in model.variables if name in columns}
    numbers = {name: field.read(columns[name]) for name, field in fields.items()}
    for name, values in numbers.items():
        if fields[name].labels and (odd := values < 0).any():
            raise ValueError(
                f"column {name!r} has cells with levels that the model lacks, such as "
                f"{cells.plain(columns[name][odd].iloc[0])!r} ({odd.sum():,} in all)"
            )
    replay, seen = kind(model, fields, tuple(do)), numbers
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    if any(np.isnan(x).any() for x in numbers.values()):
        numbers = dict(replay.fill(rng, numbers))
    if relative_to := {name: x for name, x in do.items() if isinstance(x, Quantity)}:
        own = {n: translate(model, n, fields[n].labels, (), x) for n, x in numbers.items()}
        do |= relative.of_rows(model, relative_to, own, len(frame))
    forced = {name: _forced(model, fields[name], value, len(frame)) for name, value in do.items()}
    for caveat in replay.caveats(forced):
        warnings.warn(f"{caveat}.", stacklevel=3)  # past `full_precision`
    # A row that already has the forced values is its own counterfactual.
    changes = np.flatnonzero(np.any([forced[name] != seen[name] for name in do], axis=0))
    if not changes.size:
        return frame.copy()
    uniform = rng.uniform(1e-6, 1 - 1e-6, (len(frame), replay.noise_size))
    before, new = ({name: x[changes] for name, x in v.items()} for v in (numbers, forced))
    for name, moved_to in (replay(before, new, uniform[changes])[0] | new).items():
        (values := seen[name].copy())[changes] = moved_to
        if name in relative_to or name not in do:
            values[np.isnan(seen[name])] = np.nan
        columns[name] = fields[name].write(columns[name], seen[name], values)
    return pd.DataFrame(columns).set_axis(frame.columns, axis=1).set_axis(frame.index)


def _forced(model: SCM, field: Field, given: object, count: int) -> np.ndarray:
    name = field.name
    values = domains.encode(
        repr(name), model.structure.levels.get(name, {}), as_constant(given), member=True
    )
    if values.shape not in ((), (count,)) or not np.isfinite(values).all():
        raise ValueError(f"do needs one finite value for {name!r}, or one for each of {count} rows")
    values = np.broadcast_to(values, count).astype(float)
    return translate(model, name, (), field.labels, values)
