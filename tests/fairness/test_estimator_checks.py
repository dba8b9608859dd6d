"""scikit-learn's own checks of an estimator, on its tables with a sensitive column put first."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import estimator_checks

import cfjax
from cfjax.tables import frames
from tests.helpers import long

OWN_WORDS = "it refuses, in its own words"
NO_GROUPS = "the table has no column that could be sensitive"
NOT_FOR_ANY = {
    "check_complex_data": OWN_WORDS,
    "check_estimators_empty_data_messages": OWN_WORDS,
    "check_fit2d_1sample": OWN_WORDS,
    "check_estimators_pickle": "it puts gaps in the sensitive column",
    "check_sample_weight_equivalence_on_dense_data": NO_GROUPS,
    "check_classifiers_one_label_sample_weights": NO_GROUPS,
}
NOT_FOR_PCF = dict.fromkeys(("check_regressors_train", "check_supervised_y_2d"), "it ignores y")


class Still(cfjax.CounterfactualGenerator):
    """Holds every column fixed, so that none of the many small fits compiles anything."""

    def fit(self, X, y=None, sample_weight=None, *, groups=None):
        self.unaffected = list(frames.as_pandas(X).columns[1:])
        return super().fit(X, y, sample_weight)


def last_column(rows):
    return np.nan_to_num(np.asarray(rows, float)[:, -1])


@pytest.fixture(autouse=True)
def _groups(monkeypatch):
    def grouped(estimator, X, X_test=None, kernel=None):
        tables = [np.insert(x, 0, np.arange(len(x)) % 2, 1) for x in (X, X_test) if x is not None]
        return tables[0] if X_test is None else tables

    monkeypatch.setattr(estimator_checks, "_enforce_estimator_tags_X", grouped)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fair",
    [
        cfjax.PCF(last_column, generator=Still(0)),
        *long(
            cfjax.CDA(LogisticRegression(), generator=Still(0)),
            cfjax.CFE(LogisticRegression(), generator=Still(0)),
            cfjax.CFR(Ridge(), generator=Still(0)),
        ),
    ],
    ids=lambda fair: type(fair).__name__,
)
def test_the_checks_that_apply_pass(fair):
    exempt = NOT_FOR_ANY | (NOT_FOR_PCF if isinstance(fair, cfjax.PCF) else {})
    results = estimator_checks.check_estimator(fair, expected_failed_checks=exempt, on_fail=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert sum(r["status"] == "passed" for r in results) > 40
