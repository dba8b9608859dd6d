"""Exogenous Matching as Chen, Du and Tian published it, and their baselines CEIS and NIS."""

import dataclasses
import functools
import math
from typing import Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cfjax._checks import check_choice, check_count
from cfjax._devices import full_precision
from cfjax.exom import processes, trained
from cfjax.exom.paper import masks
from cfjax.exom.paper.conditioner import Context, Reduction
from cfjax.exom.paper.densities import GMM, Density, Flow
from cfjax.exom.paper.masks import Mask
from cfjax.exom.processes import Process
from cfjax.exom.trained import Callback, TrainedProposal
from cfjax.inference.batching.box_program import template
from cfjax.inference.estimators.learned import Draws
from cfjax.nn import Training
from cfjax.scm import SCM, Box, boxes
from cfjax.scm.structure import Structure, Values

Objective = Literal["matching", "ceis", "nis"]

_ADAMW = Training(
    epochs=200,
    steps_per_epoch=64,
    learning_rate=1e-3,
    decay=False,
    keep_best=False,
    weight_decay=1e-6,
)
# The baselines' steps are slow, so the same number of them is cut into shorter epochs.
TRAINING: dict[Objective, Training] = {
    "matching": dataclasses.replace(_ADAMW, plateau=5),
    "ceis": dataclasses.replace(_ADAMW, epochs=1600, steps_per_epoch=8),
    "nis": dataclasses.replace(_ADAMW, epochs=3200, steps_per_epoch=8, batch_size=32),
}
_DRAWS = 1000  # for each event, in the baselines' losses


@dataclasses.dataclass(frozen=True)
class Published:
    """The design of the published network."""

    worlds: int
    density: Density
    mask: Mask
    reduction: Reduction
    width: int

    def __post_init__(self) -> None:
        check_choice("density", self.density, get_args(Density))
        check_choice("mask", self.mask, get_args(Mask))
        check_choice("reduction", self.reduction, get_args(Reduction))
        check_count("width", self.width)

    def network(self, model: SCM) -> "Network":
        return Network(self, model)


class Network(nn.Module):
    """A density over all of a model's noise, given the outcomes at a box's centre."""

    design: Published
    model: SCM
    process: Process | None = None  # these three are for training
    objective: Objective = "matching"
    tolerance: float = 0.01

    @property
    def structure(self) -> Structure:
        """The owner of the compiled training loop, which is freed with its models."""
        return self.model.structure

    @property
    def _sizes(self) -> dict[str, int]:
        return {name: math.prod(law.shape()) for name, law in sorted(self.model.noise.items())}

    def setup(self) -> None:
        size, (_, kind, _, *options) = sum(self._sizes.values()), dataclasses.astuple(self.design)
        self.density = GMM(size, *options) if kind == "gmm" else Flow(size, kind, *options)
        self.moments = jax.lax.stop_gradient(self.param("moments", self._moments))

    @nn.nowrap
    def _moments(self, key: jax.Array) -> dict[str, jax.Array]:
        noise = self._flatten(self.model.sample_noise(key, (10_000,)))
        scalars = processes.observational(key, self.model, 10_000)
        return {
            name: jnp.stack([x.mean(axis=0), jnp.where(x.std(axis=0) > 0, x.std(axis=0), 1)])
            for name, x in (("noise", noise), ("scalars", scalars))
        }

    @nn.nowrap
    def _flatten(self, noise: Values) -> jax.Array:
        return jnp.hstack([noise[name].reshape(-1, size) for name, size in self._sizes.items()])

    def _context(self, box: Box) -> Context:
        model, owners, (mean, scale) = self.model, boxes.owners(self.model), self.moments["scalars"]
        forced = box.forced[:, owners]
        observed = box.bounded | forced
        centres = jnp.where(forced, box.values, (box.low + box.high) / 2)
        nearest = jnp.clip(mean, box.low, box.high)  # a tail has no centre
        values = (jnp.where(jnp.isfinite(centres), centres, nearest) - mean) / scale
        find = functools.partial(masks.boundary, model, self.design.mask)
        rows = [list(model.noise).index(x) for x, size in self._sizes.items() for _ in range(size)]
        inside = jax.vmap(find)(box.forced, boxes.per_variable(model, observed))
        inside = inside[:, rows][..., owners]
        blocks = jnp.broadcast_arrays(inside, inside, forced[:, None])
        entries = jnp.hstack([values, observed, forced])
        return Context(entries, jnp.concatenate(blocks, axis=-1), observed.any(axis=1))

    def _draws(self, x: jax.Array, log_densities: jax.Array) -> Draws:
        mean, scale = self.moments["noise"]
        parts = jnp.split(mean + scale * x, np.cumsum([*self._sizes.values()])[:-1], axis=1)
        noise, log_ratios = {}, jnp.log(scale).sum() - log_densities
        for name, part in zip(self._sizes, parts, strict=True):
            law = self.model.noise[name]
            noise[name] = part.reshape(len(x), *law.shape())
            log_prior = jnp.where(law.support(noise[name]), law.log_prob(noise[name]), -jnp.inf)
            log_ratios += log_prior.reshape(len(x), -1).sum(axis=1)
        return Draws(noise, jnp.where(jnp.isnan(log_ratios), -jnp.inf, log_ratios))  # an overflow

    def sample(self, key: jax.Array, box: Box, num_samples: int) -> Draws:
        context = jax.tree.map(lambda x: x[..., None], self._context(box))
        return self._draws(*self.density.sample(key, context, num_samples))

    def _baseline(self, key: jax.Array, box: Box) -> jax.Array:
        context = jax.tree.map(lambda x: x[..., None], self._context(box))
        x, log_densities = jax.lax.stop_gradient(self.density.sample(key, context, _DRAWS))
        noise, log_ratios, *_ = self._draws(x, log_densities)
        hit = template(self.model, self.design.worlds).holds(noise, box.widen(self.tolerance))
        hit &= log_ratios > -jnp.inf
        weights = jnp.where(hit, jnp.exp(log_ratios * (2 if self.objective == "nis" else 1)), 0)
        return -(weights * self.density.log_prob(context, jnp.where(hit[:, None], x, 0))).mean()

    def loss(self, key: jax.Array, rows: jax.Array) -> jax.Array:
        """The objective on a fresh example for each row."""
        assert self.process is not None
        (first, second), (mean, scale) = jax.random.split(key), self.moments["noise"]
        noise, box = processes.examples(first, self.model, self.process, len(rows))
        if self.objective == "matching" or self.is_initializing():
            contexts = jax.vmap(self._context, out_axes=-1)(box)
            return -self.density.log_prob(contexts, (self._flatten(noise) - mean) / scale).mean()
        return jax.vmap(self._baseline)(jax.random.split(second, len(rows)), box).mean()


@full_precision()
def fit_published(
    key: jax.Array,
    model: SCM,
    process: Process,
    *,
    density: Density = "maf",
    objective: Objective = "matching",
    mask: Mask = "mb1",
    reduction: Reduction = "attn",
    width: int = 64,
    tolerance: float = 0.01,
    training: Training | None = None,
    progress: str | None = None,
    callback: Callback | None = None,
) -> TrainedProposal:
    """Trains the paper's proposal, for comparisons. For answers, use `fit_proposal`.

    "matching" minimises −log q(u | the outcomes of u). That teaches q a sliver of each event, so
    its estimates are usually far too low. The baselines draw from q, and minimise −ω log q over the
    hits, with ω = p/q for "ceis" and (p/q)² for "nis". The authors' NIS has p²/q, and both their
    baselines run the model on noise that is still standardised; neither slip is repeated here.

    Args:
        key: The random key.
        model: A model whose noise is all continuous.
        process: The law of the events, `Bernoulli` or `Effect`.
        density: The paper's CEIS has "gmm", and its NIS has "nice".
        objective: The loss.
        mask: Which of a world's variables reach each noise's parameters.
        reduction: How the worlds' parameters are pooled.
        width: The width of the hidden layers.
        tolerance: The half-width of the baselines' events.
        training: By default, the paper's for that objective.
        progress: The label of a progress bar.
        callback: Called from time to time with the steps and the proposal so far.

    Returns:
        A proposal, which is used and saved as that of `fit_proposal` is.

    Examples:
        >>> import jax, numpyro.distributions as dist, cfjax
        >>> key, brief = jax.random.key(0), cfjax.nn.Training(epochs=1, steps_per_epoch=2)
        >>> model = cfjax.SCM({"u": dist.Normal()}, {"y": lambda u: u})
        >>> options = {"density": "gmm", "reduction": "sum", "training": brief}
        >>> cfjax.exom.fit_published(key, model, cfjax.exom.Bernoulli(1), **options).worlds
        1

    References:
        Chen, Du and Tian, *Exogenous Matching: Learning Good Proposals for Tractable
        Counterfactual Estimation*, 2024.
    """
    check_choice("objective", objective, TRAINING)
    training = TRAINING[objective] if training is None else training
    trained.check_arguments(key, model, tolerance, training)
    processes.check_process(process)
    for name, law in model.noise.items():
        if law.is_discrete:
            raise ValueError(f"the published proposal needs continuous noise; {name!r} is discrete")
    design = Published(process.worlds, density, mask, reduction, width)
    network = Network(design, model, process, objective, tolerance)
    rows = (jnp.zeros(training.batch_size),)
    return trained.fit(key, model, design, network, training, (rows, rows), progress, callback)
