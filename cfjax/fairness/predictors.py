"""Supervised learners in JAX, so that a whole method can be compiled and mapped over seeds."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Protocol, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cfjax import _linalg
from cfjax._checks import check_bits, check_choice, check_finite
from cfjax.datasets.simulation import Task
from cfjax.nn import Training, mlp
from cfjax.nn.training import train

Predict = Callable[[jax.Array], jax.Array]

_NEWTON_STEPS = 25


class Predictor(Protocol):
    """A learner. It must be hashable, as a frozen dataclass is, to go through `benchmark`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> class Median:
        ...     def fit(self, key, inputs, y):
        ...         return lambda new: jnp.full(len(new), jnp.median(y))
        >>> x, a, y = jnp.zeros((3, 1)), jnp.array([0, 1, 1]), jnp.array([1.0, 2, 9])
        >>> fairness.erm(jax.random.key(0), Median(), x, a, y)(x, a).tolist()
        [2.0, 2.0, 2.0]
    """

    def fit(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> Predict:
        """Returns a function from inputs to expected labels: probabilities, for a classifier."""
        ...


@dataclasses.dataclass(frozen=True)
class Linear:
    """Least squares. Inputs may be collinear, as one-hot columns are.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> x = jnp.array([[-2.0], [-1], [1], [2]])
        >>> fairness.Linear().fit(jax.random.key(0), x, 2 * x[:, 0])(x).round().tolist()
        [-4.0, -2.0, 2.0, 4.0]
    """

    task: ClassVar[Task] = "regression"

    def fit(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> Predict:
        inputs, y = _checked(inputs, y)
        mean, spread = inputs.mean(axis=0), _spread(inputs)
        left, singular, right = _linalg.svd((inputs - mean) / spread)
        gains = jnp.where(singular <= 1e-4 * singular[0], 0, 1 / singular)
        slopes = gains * ((y - y.mean()) @ left) @ right
        return lambda new: (new - mean) / spread @ slopes + y.mean()


@dataclasses.dataclass(frozen=True)
class Ridge:
    """Ridge regression, with the penalty that has the lowest leave-one-out error.

    Attributes:
        penalties: Those to choose among.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> x = jnp.array([[-2.0], [-1], [1], [2]])
        >>> fairness.Ridge().fit(jax.random.key(0), x, 2 * x[:, 0])(x).round().tolist()
        [-4.0, -2.0, 2.0, 4.0]
    """

    task: ClassVar[Task] = "regression"
    penalties: tuple[float, ...] = (0.1, 1.0, 10.0, 100.0, 1000.0, 10000.0)

    def __post_init__(self) -> None:
        if not self.penalties or min(self.penalties) <= 0:
            raise ValueError(f"penalties must be positive; got {self.penalties}")

    def fit(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> Predict:
        inputs, y = _checked(inputs, y)
        mean, target, penalties = inputs.mean(axis=0), y - y.mean(), jnp.array(self.penalties)
        left, singular, right = _linalg.svd(inputs - mean)
        projection = target @ left
        gains = singular / (singular**2 + penalties[:, None])
        leverages = gains * singular @ left.T**2 + 1 / len(y)
        errors = (target - gains * singular * projection @ left.T) / (1 - leverages)
        slopes = gains[jnp.argmin(jnp.mean(errors**2, axis=1))] * projection @ right
        return lambda new: (new - mean) @ slopes + y.mean()


@dataclasses.dataclass(frozen=True)
class Logistic:
    """Logistic regression by Newton's method.

    Attributes:
        penalty: On the squared slopes. It is scikit-learn's 1 / C.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> x = jnp.array([[-2.0], [-1], [1], [2]])
        >>> predict = fairness.Logistic().fit(jax.random.key(0), x, x[:, 0] > 0)
        >>> (predict(x) > 0.5).tolist()
        [False, False, True, True]
    """

    task: ClassVar[Task] = "classification"
    penalty: float = 1.0

    def __post_init__(self) -> None:
        if not self.penalty > 0:
            raise ValueError(f"penalty must be positive; got {self.penalty}")

    def fit(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> Predict:
        inputs, y = _checked(inputs, y, binary=True)
        mean = inputs.mean(axis=0)
        design = jnp.column_stack([inputs - mean, jnp.ones(len(y))])
        penalties = jnp.full(design.shape[1], self.penalty).at[-1].set(1e-6)

        def gradient(weights: jax.Array) -> jax.Array:
            return (nn.sigmoid(design @ weights) - y) @ design + penalties * weights

        def step(_: int, weights: jax.Array) -> jax.Array:
            p = nn.sigmoid(design @ weights)
            hessian = design.T * (p * (1 - p)) @ design + jnp.diag(penalties)
            hessian += jnp.diag(1e-5 * jnp.diag(hessian))  # large twin columns round to singular
            direction = _linalg.solve(hessian, gradient(weights))
            # Shortened so that no logit far from certainty jumps, which is how Newton overshoots.
            jump = jnp.max(jnp.abs(design @ direction) * 4 * p * (1 - p))
            return weights - direction / jnp.maximum(1, jump / 4)

        weights = jax.lax.fori_loop(0, _NEWTON_STEPS, step, jnp.zeros(design.shape[1]))
        return lambda new: nn.sigmoid((new - mean) @ weights[:-1] + weights[-1])


@dataclasses.dataclass(frozen=True)
class MLP:
    """A multilayer perceptron, for inputs of about unit scale.

    Attributes:
        task: "regression", with tanh units, or "classification", with ReLUs.
        hidden: The layers' widths. By default the paper's: (20, 20) to regress, (100,) to classify.
        training: How it is trained.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from cfjax import fairness
        >>> from cfjax.nn import Training
        >>> x, mlp = jnp.linspace(-1, 1, 20)[:, None], fairness.MLP(training=Training(epochs=1))
        >>> mlp.fit(jax.random.key(0), x, x[:, 0] ** 2)(x).shape
        (20,)

    References:
        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual
        and Counterfactual Predictions*, 2024.
    """

    task: Task = "regression"
    hidden: tuple[int, ...] | None = None
    training: Training = dataclasses.field(default_factory=lambda: Training(epochs=20))

    def __post_init__(self) -> None:
        check_choice("task", self.task, get_args(Task))

    def fit(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> Predict:
        classify = self.task == "classification"
        inputs, y = _checked(inputs, y, binary=classify)
        network = _Network(classify, self.hidden or ((100,) if classify else (20, 20)))
        centre, scale = (0.0, 1.0) if classify else (y.mean(), jnp.maximum(y.std(), 1e-12))
        params = train(key, network, self.training, (inputs, (y - centre) / scale))

        def predict(new: jax.Array) -> jax.Array:
            outputs = jnp.asarray(network.apply(params, new))
            return nn.sigmoid(outputs) if classify else centre + scale * outputs

        return predict


class _Network(nn.Module):
    classify: bool
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return mlp.MLP(self.hidden, 1, nn.relu if self.classify else jnp.tanh)(inputs)[:, 0]

    def loss(self, key: jax.Array, inputs: jax.Array, y: jax.Array) -> jax.Array:
        error = optax.sigmoid_binary_cross_entropy if self.classify else optax.squared_error
        return error(self(inputs), y).mean()


def _spread(inputs: jax.Array) -> jax.Array:
    """Each column's standard deviation, or infinity to silence a constant one."""
    return jnp.where(jnp.ptp(inputs, axis=0) > 0, inputs.std(axis=0), jnp.inf)


def _checked(inputs: ArrayLike, y: ArrayLike, binary: bool = False) -> tuple[jax.Array, jax.Array]:
    inputs, y = jnp.asarray(inputs, float), jnp.asarray(y, float)
    if inputs.ndim != 2 or y.shape != inputs.shape[:1] or len(y) < 2:
        raise ValueError(
            "expected inputs of shape (rows, size) and y of shape (rows,), with at least 2 rows; "
            f"got {inputs.shape} and {y.shape}"
        )
    check_finite("inputs", inputs)
    check_finite("y", y)
    if binary:
        check_bits("a classifier's labels", y)
    return inputs, y
