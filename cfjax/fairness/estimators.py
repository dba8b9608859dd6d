"""PCF, CDA, CFE and CFR as scikit-learn estimators over DataFrames."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from cfjax._checks import check_share
from cfjax.fairness import models, worlds
from cfjax.fairness.models import Outputs, UserModel
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.estimator import CounterfactualGenerator, Names, RandomState
from cfjax.scm import SCM
from cfjax.tables.schema import Rows, names_of


def fitted_generator(
    generator: CounterfactualGenerator | SCM | None,
    sensitive: Names,
    frame: pd.DataFrame,
    **settings: Any,  # noqa: ANN401
) -> CounterfactualGenerator:
    """A fitted generator as it is; or a clone, or a default with these settings, fitted now."""
    if generator is None or isinstance(generator, SCM):
        return CounterfactualGenerator(sensitive, scm=generator, **settings).fit(frame)
    if not isinstance(generator, CounterfactualGenerator):
        raise TypeError(f"generator must be a CounterfactualGenerator or an SCM; got {generator!r}")
    if sensitive is not None and set(names_of(sensitive)) != set(names_of(generator.sensitive)):
        raise ValueError(
            f"sensitive is {sensitive!r}, but the generator's is {generator.sensitive!r}"
        )
    return generator if hasattr(generator, "method_") else clone(generator).fit(frame)


class _Method(BaseEstimator):
    """What the four methods share."""

    sensitive: Names
    generator: CounterfactualGenerator | SCM | None
    random_state: RandomState
    _outputs: Outputs

    @property
    def _inner(self) -> UserModel:
        raise NotImplementedError

    @property
    def classes_(self) -> np.ndarray:
        if self._outputs.classes is None:
            raise AttributeError("the model is not a classifier")
        return self._outputs.classes

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        """A classifier's likeliest labels, and otherwise the averaged predictions."""
        mixed = self._mix(X)
        return self.classes_[mixed.argmax(axis=1)] if hasattr(self, "classes_") else mixed

    def _mix(self, frame: pd.DataFrame) -> np.ndarray:
        raise NotImplementedError

    def score(self, X: pd.DataFrame, y: object) -> float:
        """The accuracy of a classifier, and otherwise R²."""
        metric = accuracy_score if hasattr(self, "classes_") else r2_score
        return float(metric(models.align(X, y), self.predict(X)))

    def _fit_generator(self, frame: pd.DataFrame) -> Table:
        self.generator_ = fitted_generator(
            self.generator, self.sensitive, frame, random_state=self.random_state
        )
        self.n_features_in_ = frame.shape[1]
        return Table.read(self.generator_._fitted, frame)

    def _read(self, frame: pd.DataFrame) -> Table:
        check_is_fitted(self)
        table = Table.read(self.generator_._fitted, frame)
        if frame.empty:
            raise ValueError("the table has no rows")
        return table

    @property
    def _kept(self) -> list[str]:
        return ["model", *["generator"] * hasattr(self.generator, "method_")]

    def set_params(self, **params: object) -> Self:
        """As in scikit-learn, but what is already trained cannot be changed from here."""
        for name in params:
            if (
                "__" in name
                and (part := name.partition("__")[0]) in self._kept
                and part not in params
            ):
                raise ValueError(f"{name} would have no effect: the {part} is already trained")
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """A copy that keeps a trained model, and a generator that is already fitted."""
        params, kept = self.get_params(deep=False), self._kept
        return type(self)(
            **{k: v if k in kept else clone(v, safe=False) for k, v in params.items()}
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        if models.classifies(self._inner) or hasattr(self, "classes_"):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def _may_give_probabilities(self: "PCF") -> bool:
    return models.classifies(self.model) or not hasattr(self.model, "__sklearn_tags__")


class PCF(_Method):
    """Makes a trained model fair by averaging it over each row's counterfactuals.

    The prediction is Σₐ P(a | unaffected columns)·E φ(x̂ₐ, a) (Zhou, Bai and Inouye, 2024). It is as
    fair as the generator is right.

    Args:
        model: A trained estimator, or a function from a DataFrame to predictions. It is never
            refitted. A classifier's probabilities are averaged, or its votes if it has none.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. An SCM will also serve.
        strength: From 0, the model as it is, to 1, fully fair.
        random_state: For the default generator.

    Attributes:
        generator_: The fitted generator.
        classes_: A classifier's own labels.
    """

    def __init__(
        self,
        model: UserModel,
        sensitive: Names = None,
        *,
        generator: CounterfactualGenerator | SCM | None = None,
        strength: float = 1.0,
        random_state: RandomState = 0,
    ) -> None:
        self.model = model
        self.sensitive = sensitive
        self.generator = generator
        self.strength = strength
        self.random_state = random_state

    @property
    def _inner(self) -> UserModel:
        return self.model

    def fit(self, X: pd.DataFrame, y: object = None) -> Self:
        """Fits the generator to rows like the model's inputs. `y` is ignored."""
        check_share("strength", self.strength)
        self._outputs = Outputs.of(self.model, X)
        self._fit_generator(X)
        return self

    @available_if(_may_give_probabilities)
    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        """Of shape (rows, classes). A function that gives one probability has two classes."""
        mixed = self._mix(X)
        if not models.are_probabilities(mixed):
            raise ValueError("the model does not give probabilities; use predict")
        return np.column_stack([1 - mixed, mixed]) if mixed.ndim == 1 else mixed

    def _mix(self, frame: pd.DataFrame) -> np.ndarray:
        check_share("strength", self.strength)
        table, fitted = self._read(frame), self.generator_._fitted
        weights = self.strength * fitted.weights(table.rows)
        weights[np.arange(len(frame)), table.rows.a] += 1 - self.strength
        return worlds.average(fitted, table, lambda part: self._outputs(part.frame), weights)


class _Retrained(_Method):
    """Trains a clone of an estimator on what a generator makes of the rows."""

    def __init__(
        self,
        estimator: BaseEstimator,
        sensitive: Names = None,
        *,
        generator: CounterfactualGenerator | SCM | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.estimator = estimator
        self.sensitive = sensitive
        self.generator = generator
        self.random_state = random_state

    @property
    def _inner(self) -> UserModel:
        return self.estimator

    def fit(self, X: pd.DataFrame, y: object) -> Self:
        """Fits the generator if it needs it, and then a clone of the estimator."""
        labels, estimator = models.align(X, y), clone(self.estimator)
        table = self._fit_generator(X)
        rng = np.random.default_rng(self.generator_._fitted.seed)
        inputs, labels = self._examples(rng, table, labels)
        self.estimator_ = estimator.fit(inputs, labels)
        self._outputs = Outputs.of(self.estimator_, inputs.iloc[:1000])
        return self

    @available_if(lambda self: models.classifies(self.estimator))
    def predict_proba(self, X: pd.DataFrame) -> np.ndarray:
        """Of shape (rows, classes). An estimator with no probabilities gives its votes."""
        return self._mix(X)

    def _examples(
        self, rng: np.random.Generator, table: Table, labels: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        raise NotImplementedError


class CDA(_Retrained):
    """Counterfactual data augmentation: trains on each row in every group, with the same label.

    It assumes that the label should not depend on the group, and guarantees nothing. The estimator
    sees X's own columns. The arguments are as for `PCF`, with `estimator` not yet trained.
    """

    def _examples(
        self, rng: np.random.Generator, table: Table, labels: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        fitted = self.generator_._fitted
        step, row = np.indices((fitted.num_groups, len(labels))).reshape(2, -1)
        copies = table.take(row)
        moved = fitted.move(copies.rows, (copies.rows.a + step) % fitted.num_groups, rng)
        return copies.become(fitted, moved).frame.reset_index(drop=True), labels[row]

    def _mix(self, frame: pd.DataFrame) -> np.ndarray:
        table = self._read(frame)
        return self._outputs(table.frame)


class CFE(_Retrained):
    """Trains on each individual's noise, and the unaffected columns (Kusner et al., 2017).

    Fair if the generator infers the same noise in every group. Where cells are discrete, it trains
    on one draw of the noise and averages its predictions over many, because the noise's own mean
    would reveal the group. The estimator sees numbers with no gaps, and not X's columns. The
    arguments are as for `PCF`, with `estimator` not yet trained.
    """

    def _examples(
        self, rng: np.random.Generator, table: Table, labels: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        draw = rng.integers(2**64, size=len(labels), dtype=np.uint64)
        return self._inputs(table.rows, draw), labels

    def _mix(self, frame: pd.DataFrame) -> np.ndarray:
        table, draws, parts = self._read(frame), self.generator_._fitted.draws, []
        for batch in table.batches(4 * draws):
            row, draw = np.indices((len(batch), draws)).reshape(2, -1)
            values = self._outputs(self._inputs(table.rows.take(batch[row]), draw))
            parts.append(values.reshape(len(batch), draws, *values.shape[1:]).mean(axis=1))
        return np.concatenate(parts)

    def _inputs(self, rows: Rows, draw: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(self.generator_._fitted.codes(rows, draw)).add_prefix("code_")


class CFR(CFE):
    """Trains on CFE's inputs and the row's mean over the groups (Zuo et al., 2023).

    Fair if the generator gives the same noise and the same rows in every group. The estimator sees
    numbers with no gaps. The arguments are as for `PCF`, with `estimator` not yet trained.
    """

    def _inputs(self, rows: Rows, draw: np.ndarray) -> pd.DataFrame:
        fitted = self.generator_._fitted
        targets = (np.full_like(rows.a, group) for group in range(fitted.num_groups))
        total = sum(fitted.coordinates(fitted.move(rows, to, draw)) for to in targets)
        means = pd.DataFrame(total / fitted.num_groups).add_prefix("mean_")
        return super()._inputs(rows, draw).join(means)
