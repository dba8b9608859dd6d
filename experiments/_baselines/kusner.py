"""The four predictors of first-year grades in Kusner et al. (2017), as functions of a table."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from sklearn.linear_model import LinearRegression

Predictor = Callable[[pd.DataFrame], np.ndarray]

PUBLISHED = {"Full": 0.873, "Unaware": 0.894, "Fair K": 0.929, "Fair Add": 0.918}
_SCORES = ["ugpa", "lsat"]
_K = np.linspace(-5, 5, 61)  # knowledge is summed out on this grid, so no row needs sampling


def _groups(table: pd.DataFrame) -> np.ndarray:
    return np.column_stack([pd.get_dummies(table["race"]), table["sex"] == "Male"]).astype(float)


def _log_joint(params: dict, groups: jax.Array, observed: dict[str, jax.Array]) -> jax.Array:
    """Of each row's observed columns and each K."""
    total = dist.Normal().log_prob(_K)
    for name, values in observed.items():
        mean = (groups @ params[f"{name}_groups"])[:, None] + params[f"{name}_k"] * _K
        if name == "lsat":
            law = dist.Poisson(37 * jnp.exp(mean / 10))  # in units that suit the optimiser
        else:
            law = dist.Normal(mean + 3.2, params["sigma"]) if name == "ugpa" else dist.Normal(mean)
        total += law.log_prob(values[:, None])
    return total


def _model(groups: jax.Array, observed: dict[str, jax.Array]) -> None:
    params = {"sigma": numpyro.sample("sigma", dist.InverseGamma(1, 1))}
    for name in observed:
        prior = dist.Normal(jnp.zeros(groups.shape[1]), 10).to_event()
        params[f"{name}_groups"] = numpyro.sample(f"{name}_groups", prior)
        params[f"{name}_k"] = numpyro.sample(f"{name}_k", dist.HalfNormal())
    numpyro.factor("rows", jax.nn.logsumexp(_log_joint(params, groups, observed), axis=1).sum())


def _observed(table: pd.DataFrame) -> dict[str, jax.Array]:
    return {"ugpa": jnp.array(table["ugpa"]), "lsat": jnp.array(table["lsat"].round())}


def _knowledge(train: pd.DataFrame, y: pd.Series) -> Callable[[pd.DataFrame], np.ndarray]:
    """K's posterior mean without the grade, under the likeliest weights given it."""
    with_grade = _observed(train) | {"grade": jnp.array(y)}
    guide = AutoDelta(_model, init_loc_fn=numpyro.infer.init_to_feasible)
    svi = SVI(_model, guide, numpyro.optim.Adam(lambda step: 0.05 * 0.995**step), Trace_ELBO())
    fit = svi.run(jax.random.key(0), 1000, _groups(train), with_grade, progress_bar=False)
    params = guide.median(fit.params)

    def knowledge(table: pd.DataFrame) -> np.ndarray:
        log_joint = _log_joint(params, jnp.array(_groups(table)), _observed(table))
        return np.asarray(jax.nn.softmax(log_joint) @ _K)[:, None]

    return knowledge


def fit(train: pd.DataFrame, y: pd.Series) -> dict[str, Predictor]:
    """Trains all four."""
    expected = LinearRegression().fit(_groups(train), train[_SCORES])

    def regression(inputs: Callable[[pd.DataFrame], np.ndarray]) -> Predictor:
        line = LinearRegression().fit(inputs(train), y)
        return lambda table: line.predict(inputs(table))

    return {
        "Full": regression(lambda table: np.column_stack([_groups(table), table[_SCORES]])),
        "Unaware": regression(lambda table: table[_SCORES]),
        "Fair K": regression(_knowledge(train, y)),
        "Fair Add": regression(lambda table: table[_SCORES] - expected.predict(_groups(table))),
    }
