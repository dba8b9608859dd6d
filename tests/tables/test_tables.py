import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cfjax import datasets
from cfjax.datasets.semisynthetic import real_arrays
from cfjax.tables import Column, Layout


def test_law_is_whole_and_named():
    law = datasets.law()
    assert law.shape == (21_791, 6)
    assert not law.isna().any(axis=None)
    assert law["sex"].value_counts().to_dict() == {"Male": 12_254, "Female": 9_537}
    assert list(law["race"].cat.categories) == [
        "Amerindian", "Asian", "Black", "Hispanic", "Mexican", "Other", "Puertorican", "White",
    ]  # fmt: skip
    assert law["lsat"].mean() == pytest.approx(36.7724, abs=1e-4)


def test_raw_adult_has_each_row_once_and_keeps_unknown_cells():
    adult = datasets.adult()
    assert adult.shape == (48_842, 15)
    assert len(adult.dropna()) == 45_222  # as the UCI description says
    assert list(adult["income"].cat.categories) == ["<=50K", ">50K"]


def test_binary_adult_has_the_papers_counts():
    adult = datasets.adult(binary=True)
    assert len(adult) == 48_842
    assert not adult.isna().any(axis=None)
    training = adult[:32_561]
    assert (training["sex"] == "Male").sum() == 21_790
    assert (training["income"] == ">50K").sum() == 7_841
    assert training.select_dtypes(bool).sum().tolist() == [
        15_880, 27_816, 29_170, 22_696, 17_807, 17_585, 28_462, 8_305, 9_581,
    ]  # fmt: skip


def test_the_papers_arrays_are_one_hot_and_standardised():
    law, (layout, (x, _, _)) = datasets.law(), real_arrays("law")
    np.testing.assert_array_equal(x[:, :8], pd.get_dummies(law["race"]))
    np.testing.assert_allclose(x[:, 8:], stats.zscore(law[["lsat", "ugpa"]]), atol=1e-6)
    assert layout.affected.tolist() == [False] * 8 + [True] * 2
    assert layout.slices == [slice(0, 8), slice(8, 9), slice(9, 10)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Column("x", "ordinal"), "one of continuous, binary, categorical"),
        (lambda: Column("x", "categorical"), "'x' must have levels"),
        (lambda: Layout([Column("x", affected=False)]), "at least one affected"),
    ],
)
def test_bad_columns_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
