"""What the fair estimators share as scikit-learn estimators."""

import functools
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from cfjax.fairness import examples, models
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Read, Table
from cfjax.generators.base import Generator
from cfjax.generators.tabular import labels
from cfjax.generators.tabular.edit import EditFunction
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.settings import Names, RandomState
from cfjax.scm import SCM
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.metered import Metered
from cfjax.tables.schema import names_of

GeneratorLike = CounterfactualGenerator | SCM | EditFunction | None

_STUDIED_ROWS = 200  # of a slow or paid model


def as_generator(
    generator: GeneratorLike, sensitive: Names, random_state: RandomState
) -> CounterfactualGenerator:
    """A fitted generator as it is; or else a clone, or a new one, which is yet to be fitted."""
    if generator is None or isinstance(generator, SCM):
        return CounterfactualGenerator(sensitive, scm=generator, random_state=random_state)
    if not isinstance(generator, CounterfactualGenerator):
        if isinstance(generator, Generator):
            raise TypeError(
                f"{type(generator).__name__} is a generator over arrays: give the rows from "
                "cfjax.generators.counterfactuals to cfjax.fairness.pcf"
            )
        if isinstance(generator, type) or not callable(generator):
            raise TypeError(
                "generator must be a CounterfactualGenerator, an SCM or a function edit(rows, to); "
                f"got {generator!r}"
            )
        return CounterfactualGenerator(sensitive, edit=generator, random_state=random_state)
    is_fitted = hasattr(generator, "method_")
    own = generator._fitted.schema.groups.names if is_fitted else names_of(generator.sensitive)
    if own and sensitive is not None and set(names_of(sensitive)) != set(own):
        raise ValueError(
            f"sensitive is {sensitive!r}, but the generator's is {generator.sensitive or own!r}"
        )
    if is_fitted:
        return generator
    return clone(generator).set_params(sensitive=generator.sensitive if own else sensitive)


def is_edit(generator: GeneratorLike) -> bool:
    """Whether a user's function moves the rows. Its model is then taken to be slow."""
    return callable(generator) or getattr(generator, "edit", None) is not None


class Method(BaseEstimator):
    """Averages an inner model over inputs that a generator makes from each row."""

    sensitive: Names
    generator: GeneratorLike
    random_state: RandomState
    _outputs: Outputs

    @property
    def _inner(self) -> UserModel:
        raise NotImplementedError

    @property
    def _changes_nothing(self) -> bool:
        return False

    @property
    def classes_(self) -> np.ndarray | list[np.ndarray]:
        if (classes := self._outputs.classes) is None:
            raise AttributeError("the model is not a classifier")
        return classes

    def predict(self, X: TableLike, *, groups: object = None) -> np.ndarray:
        """The averaged predictions, or a classifier's decisions on them by its own rule."""
        table = self._read(X, groups)
        merits = functools.partial(self._outputs.merits, ask=self._changes_nothing)
        return self._outputs.decide(self._average(table, merits))

    def score(
        self, X: TableLike, y: object, sample_weight: object = None, *, groups: object = None
    ) -> float:
        """The accuracy of a classifier, and otherwise R². Several labels must all be right."""
        found, truth = self.predict(X, groups=groups), models.squeeze(frames.align(X, y))
        weights = examples.weights_of(X, sample_weight)
        if not hasattr(self, "classes_"):
            return float(r2_score(truth, found, sample_weight=weights))
        if found.ndim == 2 and found.shape == truth.shape:
            return float(np.average((found == truth).all(axis=1), weights=weights))
        return float(accuracy_score(truth, found, sample_weight=weights))

    def _probabilities(self, table: Table) -> np.ndarray | list[np.ndarray]:
        return self._outputs.probabilities(self._average(table, self._outputs))

    def _average(self, table: Table, read: Read) -> np.ndarray:
        """The mean of `read` over the inputs that the inner model gets for each row."""
        raise NotImplementedError

    def _fit_generator(
        self, X: TableLike, y: object, weights: np.ndarray | None, groups: object
    ) -> Table:
        generator, frame = (
            as_generator(self.generator, self.sensitive, self.random_state),
            frames.as_pandas(X),
        )
        if not hasattr(generator, "method_"):
            generator.fit(X, y, weights, groups=groups)
        self._keep(generator, frame.columns)
        return Table.read(generator._fitted, generator._with_groups(frame, groups))

    def _reading(self, X: TableLike, y: object, table: Table) -> str | None:
        """Which reading the generator took of a label that goes with the group."""
        generator = self.generator_
        found = labels.read(X, y, needed=False)
        if found is None or generator.reading_ not in (None, labels.UNSEEN):
            return generator.reading_
        rows = table.rows._replace(vectors=table.rows.vectors[:, :0])
        return generator._reading(rows, found)

    def _keep(self, generator: CounterfactualGenerator, columns: pd.Index) -> None:
        self.generator_, self.n_features_in_, self._columns = generator, len(columns), columns
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in columns):
            self.feature_names_in_ = columns.to_numpy(object)

    def _check_fitted(self) -> None:
        check_is_fitted(self, "_outputs")

    def _read(self, X: TableLike, groups: object) -> Table:
        self._check_fitted()
        frame = frames.as_pandas(X)
        if not hasattr(X, "columns"):  # an array's columns are known by their places
            if frame.shape[1] != self.n_features_in_:
                raise ValueError(
                    f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input"
                )
            frame = frame.set_axis(self._columns, axis=1)
        table = Table.read(self.generator_._fitted, self.generator_._with_groups(frame, groups))
        if frame.empty:
            raise ValueError("the table has no rows")
        self.generator_._warn_if_far(table.rows)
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
        """A copy that keeps a trained model, an edit, and a generator that is already fitted."""
        params = self.get_params(deep=False)
        kept = [*self._kept, *["generator"] * callable(self.generator)]
        return type(self)(
            **{k: v if k in kept else clone(v, safe=False) for k, v in params.items()}
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.target_tags.required = "model" not in self.get_params(deep=False)
        inner = get_tags(self._inner) if hasattr(self._inner, "__sklearn_tags__") else tags
        tags.target_tags.multi_output = inner.target_tags.multi_output
        if models.classifies(self._inner) or hasattr(self, "classes_"):
            tags.estimator_type = "classifier"
            tags.classifier_tags = inner.classifier_tags or ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def _may_give_probabilities(self: "Wrapper") -> bool:
    if hasattr(self.model, "__sklearn_tags__"):
        return models.classifies(self.model)
    return getattr(self, "_gives_probabilities", True)  # a function shows it in fit


class Wrapper(Method):
    """A method that calls a trained model, and never refits it."""

    model: UserModel

    @property
    def _inner(self) -> UserModel:
        return self.model

    @available_if(_may_give_probabilities)
    def predict_proba(
        self, X: TableLike, *, groups: object = None
    ) -> np.ndarray | list[np.ndarray]:
        """In the shape of the model's own. A function's one probability stands for two classes."""
        return self._probabilities(self._read(X, groups))

    def _study(self, X: TableLike) -> Outputs:
        model = self.model
        if is_edit(self.generator) and not isinstance(model, Metered):
            model = Metered(model)
        if isinstance(model, Metered):
            frame = frames.as_pandas(X)
            X = frames.like(frame.iloc[:: 1 + len(frame) // _STUDIED_ROWS], X)
        outputs = Outputs.of(model, X)
        values = outputs.split(outputs(frames.as_pandas(X).iloc[:1000]))
        self._gives_probabilities = all(map(models.are_probabilities, values))
        return outputs
