"""PCF, CDA, CFE and CFR as scikit-learn estimators over tables."""

from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils.metaestimators import available_if

from cfjax._checks import check_share
from cfjax.fairness import examples, methods, models, worlds
from cfjax.fairness.base import GeneratorLike, Method, Wrapper
from cfjax.fairness.decisions import UserModel
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Read, Table
from cfjax.generators.tabular.settings import Names, RandomState
from cfjax.tables import frames
from cfjax.tables.frames import TableLike
from cfjax.tables.schema import Rows


class PCF(Wrapper):
    """Makes a trained model fair by averaging it over each row's counterfactuals.

    The prediction is Σₐ P(a | unaffected columns)·E φ(x̂ₐ, a). It is as fair as the generator is
    right.

    Args:
        model: A trained estimator, or a function from a table to predictions. It is never
            refitted. A classifier's probabilities are averaged, or its votes if it has none, and
            then its own rule decides. Each of several outputs is averaged by itself.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. An SCM will also serve,
            or a function `edit(rows, to)` that gives the rows in the group `to`.
        strength: From 0, the model as it is, to 1, fully fair.
        random_state: For the default generator.

    Attributes:
        generator_: The fitted generator.
        reading_: If the label goes with the group, how the generator read that, in words.
        classes_: A classifier's own labels.
        feature_names_in_: The columns seen in `fit`, if their names are text.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"group": ["a", "b"] * 50, "score": np.sin(range(100)) + [0, 2] * 50})
        >>> generator = cfjax.CounterfactualGenerator("group", method="shift")
        >>> fair = cfjax.PCF(lambda rows: rows["score"], generator=generator).fit(X)
        >>> pd.Series(fair.predict(X)).groupby(X["group"]).mean().round().tolist()
        [1.0, 1.0]

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.

        Zhou, Liu, Bai, Gao, Kocaoglu and Inouye, *Counterfactual Fairness by Combining Factual
        and Counterfactual Predictions*, 2024.
    """

    def __init__(
        self,
        model: UserModel,
        sensitive: Names = None,
        *,
        generator: GeneratorLike = None,
        strength: float = 1.0,
        random_state: RandomState = 0,
    ) -> None:
        self.model = model
        self.sensitive = sensitive
        self.generator = generator
        self.strength = strength
        self.random_state = random_state

    def fit(
        self, X: TableLike, y: object = None, sample_weight: object = None, *, groups: object = None
    ) -> Self:
        """Fits the generator to rows like the model's inputs, if it needs it.

        `y` changes only a generator with `label_unaffected=True`. `groups` gives the attribute
        beside an X that lacks it, here and in every later call. The model does not see it.
        """
        check_share("strength", self.strength)
        outputs = self._study(X)
        table = self._fit_generator(X, y, examples.weights_of(X, sample_weight), groups)
        self._outputs, self.reading_ = outputs, self._reading(X, y, table)
        return self

    def summary(self) -> str:
        """What it averages over: the generator, and its reading of the label."""
        self._check_fitted()
        lines = (x for x in self.generator_.summary().splitlines() if x != self.generator_.reading_)
        return "\n".join(filter(None, [self.reading_, *lines]))

    def __str__(self) -> str:
        return f"{self!r}\n{self.summary()}" if hasattr(self, "_outputs") else repr(self)

    @property
    def _changes_nothing(self) -> bool:
        return self.strength == 0

    def _average(self, table: Table, read: Read) -> np.ndarray:
        check_share("strength", self.strength)
        if self.strength == 0:
            return read(table.frame)
        fair = worlds.average(self.generator_._fitted, table, read)
        return fair if self.strength == 1 else methods.blend(fair, read(table.frame), self.strength)


class _Retrained(Method):
    """Trains a clone of an estimator on what a generator makes of the rows."""

    def __init__(
        self,
        estimator: BaseEstimator,
        sensitive: Names = None,
        *,
        generator: GeneratorLike = None,
        random_state: RandomState = 0,
    ) -> None:
        self.estimator = estimator
        self.sensitive = sensitive
        self.generator = generator
        self.random_state = random_state

    @property
    def _inner(self) -> UserModel:
        return self.estimator

    def fit(
        self, X: TableLike, y: object, sample_weight: object = None, *, groups: object = None
    ) -> Self:
        """Fits the generator if it needs it, and then a clone of the estimator.

        A row with a `sample_weight` of 2 counts as two rows.
        """
        labels, estimator = frames.align(X, y), clone(self.estimator)
        weights = examples.weights_of(X, sample_weight)
        table = self._fit_generator(X, y, weights, groups)
        if weights is not None:
            positions, weights = examples.copies(weights, estimator)
            table, labels = table.take(positions), labels[positions]
        rng = np.random.default_rng(self.generator_._fitted.seed)
        inputs, row = self._examples(rng, table, X)
        settings = {}
        if weights is not None:
            settings = dict.fromkeys(examples.weight_arguments(estimator), weights[row])
        self.estimator_ = estimator.fit(inputs, labels[row], **settings)
        self._outputs = Outputs.of(self.estimator_, inputs)
        return self

    @available_if(lambda self: models.classifies(self.estimator))
    def predict_proba(
        self, X: TableLike, *, groups: object = None
    ) -> np.ndarray | list[np.ndarray]:
        """In the shape of the estimator's own. One with no probabilities gives its votes."""
        return self._probabilities(self._read(X, groups))

    def _examples(
        self, rng: np.random.Generator, table: Table, X: TableLike
    ) -> tuple[TableLike, np.ndarray]:
        """The inputs to train on, and the row that each comes from."""
        raise NotImplementedError


class CDA(_Retrained):
    """Counterfactual data augmentation: trains on each row in every group, with the same label.

    It assumes that the label should not depend on the group, and guarantees nothing. The estimator
    sees X's own columns.

    Args:
        estimator: A scikit-learn estimator. A clone of it is trained.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. An SCM will also serve.
        random_state: For the default generator.

    Attributes:
        estimator_: The trained clone.
        generator_: The fitted generator.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> from sklearn.linear_model import Ridge
        >>> X = pd.DataFrame({"group": [0, 1] * 50, "score": np.sin(range(100)) + [0, 2] * 50})
        >>> generator = cfjax.CounterfactualGenerator("group", method="shift")
        >>> fair = cfjax.CDA(Ridge(), generator=generator).fit(X, y=X["score"])
        >>> pd.Series(fair.predict(X)).groupby(X["group"]).mean().round().tolist()
        [1.0, 1.0]

    References:
        Zhou, Bai and Inouye, *Improving Practical Counterfactual Fairness with Limited Causal
        Knowledge*, 2024.
    """

    def _examples(
        self, rng: np.random.Generator, table: Table, X: TableLike
    ) -> tuple[TableLike, np.ndarray]:
        fitted = self.generator_._fitted
        row, to = methods.augment(table.rows.a, np.arange(len(table.frame)), fitted.num_groups)
        moved = table.take(row).moved(fitted, to, rng).frame.iloc[:, : self.n_features_in_]
        return frames.like(moved.set_axis(self._columns, axis=1).reset_index(drop=True), X), row

    def _average(self, table: Table, read: Read) -> np.ndarray:
        return read(table.frame)


class CFE(_Retrained):
    """Trains on each individual's noise, and the unaffected columns.

    Fair if the generator infers the same noise in every group. Where cells are discrete, it trains
    on one draw of the noise and averages its predictions over many, because the noise's own mean
    would reveal the group. The estimator sees numbers with no gaps, and not X's columns.

    Args:
        estimator: A scikit-learn estimator. A clone of it is trained.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. An SCM will also serve.
        random_state: For the default generator.

    Attributes:
        estimator_: The trained clone.
        generator_: The fitted generator.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> from sklearn.linear_model import Ridge
        >>> X = pd.DataFrame({"group": ["a", "b"] * 50, "score": np.sin(range(100)) + [0, 2] * 50})
        >>> generator = cfjax.CounterfactualGenerator("group", method="shift")
        >>> fair = cfjax.CFE(Ridge(), generator=generator).fit(X, y=X["score"])
        >>> pd.Series(fair.predict(X)).groupby(X["group"]).mean().round().tolist()
        [1.0, 1.0]

    References:
        Kusner, Loftus, Russell and Silva, *Counterfactual Fairness*, 2017.
    """

    def _examples(
        self, rng: np.random.Generator, table: Table, X: TableLike
    ) -> tuple[TableLike, np.ndarray]:
        if not (table.rows.numbers.size or table.rows.vectors.size or self.generator_.edit):
            raise ValueError(
                f"X has {table.frame.shape[1]} feature(s), and none but the sensitive attribute "
                "can be modelled, so there is nothing to train on"
            )
        draw = rng.integers(2**64, size=len(table.frame), dtype=np.uint64)
        return self._inputs(table.rows, draw), np.arange(len(draw))

    def _average(self, table: Table, read: Read) -> np.ndarray:
        draws, parts = self.generator_._fitted.draws, []
        for batch in table.batches(4 * draws):
            row, draw = np.indices((len(batch), draws)).reshape(2, -1)
            values = read(self._inputs(table.rows.take(batch[row]), draw))
            parts.append(values.reshape(len(batch), draws, *values.shape[1:]).mean(axis=1))
        return np.concatenate(parts)

    def _inputs(self, rows: Rows, draw: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(self.generator_._fitted.codes(rows, draw)).add_prefix("code_")


class CFR(CFE):
    """Trains on CFE's inputs, and the row's mean over the groups.

    Fair if the generator gives the same noise and the same rows in every group. The estimator sees
    numbers with no gaps, and not X's columns.

    Args:
        estimator: A scikit-learn estimator. A clone of it is trained.
        sensitive: The sensitive column's name, or several. A `generator` brings its own.
        generator: Used as it is if fitted, and otherwise cloned and fitted. An SCM will also serve.
        random_state: For the default generator.

    Attributes:
        estimator_: The trained clone.
        generator_: The fitted generator.

    Examples:
        >>> import cfjax, numpy as np, pandas as pd
        >>> from sklearn.linear_model import Ridge
        >>> X = pd.DataFrame({"group": ["a", "b"] * 50, "score": np.sin(range(100)) + [0, 2] * 50})
        >>> generator = cfjax.CounterfactualGenerator("group", method="shift")
        >>> fair = cfjax.CFR(Ridge(), generator=generator).fit(X, y=X["score"])
        >>> pd.Series(fair.predict(X)).groupby(X["group"]).mean().round().tolist()
        [1.0, 1.0]

    References:
        Zuo, Khalili and Zhang, *Counterfactually Fair Representation*, 2023.
    """

    def _inputs(self, rows: Rows, draw: np.ndarray) -> pd.DataFrame:
        fitted = self.generator_._fitted
        targets = (np.full_like(rows.a, group) for group in range(fitted.num_groups))
        moved = (fitted.coordinates(fitted.move(rows, to, draw)) for to in targets)
        inputs = methods.representation(codes := fitted.codes(rows, draw), moved, fitted.num_groups)
        sizes = {"code": codes.shape[1], "mean": inputs.shape[1] - codes.shape[1]}
        return pd.DataFrame(inputs, columns=[f"{k}_{i}" for k in sizes for i in range(sizes[k])])
