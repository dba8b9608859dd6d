"""Writes equations from the primitives that interval analysis knows, NaN and infinity included."""

import jax
import jax.numpy as jnp
from jax.scipy import special

NAMES = vars(jnp) | {"special": special, "nn": jax.nn, "lax": jax.lax}
_PARTIAL = ("sqrt", "log", "log1p", "arcsin", "arctanh", "special.erfinv")
_TOTAL = ("sin", "cos", "exp", "exp2", "expm1", "sinh", "cosh", "tanh", "arctan", "arcsinh", "cbrt")
_TOTAL += ("abs", "square", "floor", "ceil", "round", "sign", "special.erf", "special.erfc")
_TOTAL += ("nn.sigmoid", "nn.softplus", "nn.relu", "lax.stop_gradient", "nan_to_num")

# What each kind may be written as: F is a float, B a flag, I an integer, V a vector, C a number.
_GRAMMAR = {
    "F": [
        *(f"{name}(F)" for name in _TOTAL),
        *(f"{name}(F + C)" for name in _PARTIAL * 2),
        *(f"(F {op} F)" for op in "++--**/"),
        *(f"{name}(F, F)" for name in ("maximum", "minimum", "logaddexp", "fmax", "power")),
        *(f"F ** {power}" for power in (-2, -1, 0, 2, 3, 1.5)),
        *("(-F)", "(C * F)", "exp(40 * F)", "clip(F, -1, 1)", "(B * F)", "(I / 2)"),
        *("where(B, F, F)", "where(B, F, F)", "where(B, F, nan)", "where(B, inf, F)"),
        *("V.sum()", "V.max()", "V.min()", "V[1]", "(V @ V)", "(V @ array([C, C]))"),
        *("((V > C) @ array([C, C]))", "(array([C, C]) @ (V < V))"),
    ],
    "B": [
        *(f"(F {op} {side})" for op in ("<", "<=", ">", ">=") for side in "FC"),
        *("(floor(F) == 0)", "(sign(F) != 1)", "(I == 1)", "(I > I)", "I.astype(bool)"),
        *("(B & B)", "(B | B)", "(~B)", "(B != B)", "isnan(F)", "isfinite(F)", "isinf(F)"),
        *("(V > C).any()", "(V < C).all()", "((V > C) @ (V < C))"),
    ],
    "I": [
        *("B.astype(int)", "clip(F, -9, 9).astype(int)", "V.argmax()", "(V > C).sum()"),
        *("(I + I)", "(I - I)", "(I * I)", "abs(I - 1)", "I ** 2", "where(B, I, 2)"),
        "((V > C) @ array([2, -1]))",
    ],
    "V": [
        *("stack([F, F])", "stack([F, F])", "V[::-1]", "sort(V)", "cumsum(V)", "(V * F)"),
        *("sqrt(V + 1)", "where(V > C, V, C)", "lax.cummax(V)", "lax.cumlogsumexp(V)"),
    ],
}
_LEAVES = {"F": ["u", "v", "v"], "B": ["(u > C)", "(v < C)"], "V": ["stack([u, v])"]}
_LEAVES["I"] = ["floor(2 * v).astype(int)", "(u < C).astype(int)"]


def write(rng, kind, depth):
    """The source of an expression in u and v."""
    if kind == "C":
        return f"{rng.uniform(-2, 2):.3f}"
    form = rng.choice((_GRAMMAR if depth else _LEAVES)[kind])
    parts = (write(rng, x, max(depth - 1, 0)) if x in "FBIVC" else x for x in form)
    return f"({''.join(parts)})"


def function(source):
    return eval(f"lambda u, v: {source}", NAMES)
