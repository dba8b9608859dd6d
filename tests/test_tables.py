import numpy as np
import pandas as pd
import pytest

from cfjax import datasets
from cfjax.tables import Column, Layout
from cfjax.tables.encoding import encode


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


def test_encode_lays_out_each_kind():
    frame = pd.DataFrame(
        {"n": [1, 2, 3], "c": pd.Categorical(list("bab")), "f": [True, False, True]}
    )
    layout, x = encode(frame, unaffected=["c"])
    np.testing.assert_array_equal(x, [[-1, 0, 1, 1], [0, 1, 0, 0], [1, 0, 1, 1]])
    assert layout.affected.tolist() == [True, False, False, True]
    assert layout.mask("binary").tolist() == [False, False, False, True]
    assert layout.slices == [slice(0, 1), slice(1, 3), slice(3, 4)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Column("x", "ordinal"), "one of continuous, binary, categorical"),
        (lambda: Column("x", "categorical"), "'x' must have levels"),
        (lambda: Layout([Column("x", affected=False)]), "at least one affected"),
        (lambda: encode(pd.DataFrame({"x": [1, None]}), []), "'x' has 1 missing"),
    ],
)
def test_bad_columns_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
