"""A continuous attribute."""

import numpy as np
import pandas as pd
import pytest

import cfjax
from cfjax.tables.bands import Bands

RNG = np.random.default_rng(0)
AGE, U = RNG.integers(20, 70, 3000), RNG.normal(size=3000)
X = pd.DataFrame({"age": AGE, "savings": 0.1 * AGE + U})


def score(rows):
    return rows["savings"] + 0.05 * rows["age"]


@pytest.mark.parametrize("seed", range(20))
def test_a_number_moves_to_a_real_one_in_the_band_asked_for(seed):
    rng = np.random.default_rng(seed)
    x = np.round(rng.gamma(rng.uniform(0.3, 5), 40, rng.integers(100, 2000)), rng.integers(3))
    x[rng.random(len(x)) < rng.choice([0, 0.6])] = 0
    bands = Bands.infer(pd.Series(x, name="income"), 9)
    assert len(set(bands.labels)) == len(bands.cuts) + 1 > 1
    for centred in (False, True):
        moved = bands.move(x, to := rng.integers(len(bands.labels), size=len(x)), centred=centred)
        assert np.isin(moved, x).all()
        np.testing.assert_array_equal(bands.places(moved), to)


@pytest.mark.parametrize("name", ["region", "zip_code"])
def test_numbers_that_may_be_codes_stay_groups(name):
    assert Bands.infer(pd.Series(AGE, name=name), 9) is None


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("age", method="shift").fit(X)


def test_rows_move_to_the_very_age(generator, tmp_path):
    cfjax.save(generator, tmp_path / "saved")
    moved = cfjax.load(tmp_path / "saved").counterfactual(X, to=45)
    assert moved["age"].eq(45).all()
    assert moved.dtypes.equals(X.dtypes)
    assert abs(moved["savings"] - (4.5 + U)).mean() < 0.25  # a band spans 0.55


@pytest.mark.long
def test_the_effect_is_that_of_another_age_at_random(generator):
    report = cfjax.audit(score, X, generator=generator, reference=45)
    exact = 0.15 * (50**2 - 1) / (3 * 50)
    assert report.total_effect_interval[0] < exact < report.total_effect_interval[1]
    assert report.total_effect == pytest.approx(exact, rel=0.05)
    assert report.by_group.index[0].startswith("20 to ")
    fair = cfjax.PCF(lambda rows: rows["age"], generator=generator).fit(X)
    assert np.ptp(fair.predict(X)) < 1e-9
