"""Where estimated counterfactuals go wrong: the study behind `experiments.estimation_error`.

The true latent u* and the true decoder D* are each replaced in turn by those of a CVAE of the same
design. This is the one place where anything but the oracle is shown the truth.
"""

import dataclasses

import jax
import jax.numpy as jnp
import pandas as pd
from flax import struct

from cfjax.datasets import Simulation
from cfjax.datasets.semisynthetic import Truth
from cfjax.fairness.comparison import Plan, default_predictor, evaluate
from cfjax.fairness.trials import Fitted, Oracle, Source, Trials, make_trials
from cfjax.generators import CVAE, Counterfactuals
from cfjax.generators.operations import assemble, uniform_noise
from cfjax.generators.vae import VAE
from cfjax.nn.training import Params

_CHECKPOINTS = (10, 100)
_SHARES = (0.1, 0.25, 0.5, 0.75, 1.0)

ORACLE, ESTIMATE = "D*(u*)", "D^best(u^)"
PANELS = {
    "a": (ORACLE, "D*(u^)", "D*(u^ aligned)", "D*(u*) noise lost"),
    "b": (ORACLE, *(f"D^{epochs}(u*)" for epochs in _CHECKPOINTS), "D^best(u*)"),
    "c": (ORACLE, ESTIMATE, "default cvae"),
    "d": (ESTIMATE,),
}


class _Hybrid(Source):
    """One model's latent, or the true one, through another model's decoder.

    Attributes:
        model: The design of both.
        encoder: The parameters that infer û. None takes the true latent.
        decoder: The parameters that decode it.
        alignment: An affine map applied to û.
    """

    model: VAE = struct.field(pytree_node=False)
    encoder: Params | None
    decoder: Params
    alignment: jax.Array | None = None

    def latent(self, key: jax.Array, part: Simulation) -> jax.Array:
        if self.encoder is None:
            return part.latent
        u = self.model.bind(self.encoder).posterior(part.x, part.a).sample(key)
        return u if self.alignment is None else u @ self.alignment[:-1] + self.alignment[-1]

    def __call__(self, key: jax.Array, part: Simulation, call: jax.Array) -> Counterfactuals:
        latent_key, noise_key = jax.random.split(jax.random.fold_in(key, call))
        u, decoder = self.latent(latent_key, part), self.model.bind(self.decoder)
        code = decoder.explain(u, part.x, part.a, uniform_noise(noise_key, part.x.shape))
        worlds = [decoder.generate(code, jnp.full_like(part.a, group)) for group in (0, 1)]
        return assemble(part.x, part.a, u, jnp.stack(worlds, axis=1)[:, None])


@jax.jit
@jax.vmap
def _align(hybrid: _Hybrid, trial: Trials) -> _Hybrid:
    """Regresses u* on û. Two VAEs need not agree on the order, sign or rotation of their axes."""
    u = hybrid.latent(trial.fit_key, trial.train)
    design = jnp.column_stack([u, jnp.ones(len(u))])
    return hybrid.replace(alignment=jnp.linalg.lstsq(design, trial.train.latent)[0])


def estimation_error(
    key: jax.Array, truth: Truth, estimator: VAE, *, seeds: int = 5, progress: bool = False
) -> pd.DataFrame:
    """Scores CDA and CFR with each source in `PANELS`, in the format of `benchmark`.

    Three sources are controls that the paper lacks: û aligned to u* before D* decodes it; u* and
    D* without the row's observation noise; and this library's default CVAE.
    """
    trials = make_trials(key, truth.simulation, seeds)

    def fit(name: str, generator: VAE) -> Fitted:
        return Fitted.fit(generator, trials, f"fitting {name}" if progress else None)

    best = fit("the paper's cvae", estimator)
    # The true encoder also reads the label, but only the decoder is used here.
    true = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (seeds, *leaf.shape)),
        {"params": truth.params["params"]["rows"]},
    )
    inferred = _Hybrid(estimator, best.params, true)
    sources: dict[str, Source] = {
        ORACLE: Oracle(),
        "D*(u*) noise lost": _Hybrid(estimator, None, true),
        "D*(u^)": inferred,
        "D*(u^ aligned)": _align(inferred, trials),
    }
    for epochs in _CHECKPOINTS:
        training = dataclasses.replace(
            estimator.training,
            epochs=epochs,
            patience=None,
            keep_best=False,  # type: ignore[type-var]
        )
        early = fit(f"{epochs} epochs", estimator.clone(training=training))
        sources[f"D^{epochs}(u*)"] = _Hybrid(estimator, None, early.params)
    sources["D^best(u*)"] = _Hybrid(estimator, None, best.params)
    sources[ESTIMATE] = _Hybrid(estimator, best.params, best.params)
    sources["default cvae"] = fit("the default cvae", CVAE(estimator.layout))

    predictor = default_predictor(truth.simulation.task)
    plan = Plan(("dummy", "erm", "cda", "cfr"), predictor, shares=_SHARES)
    return evaluate(trials, sources, plan, progress).drop(columns="strength")
