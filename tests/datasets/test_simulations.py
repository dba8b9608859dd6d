"""Law-Sim and Adult-Sim, from a true model that is trained briefly."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

from cfjax.datasets import published, real, semisynthetic
from cfjax.nn import Training
from experiments import estimation_error
from experiments._studies.estimation_error import ORACLE, PANELS
from tests.helpers import assert_mean

pytestmark = pytest.mark.usefixtures("unoptimised")


@functools.cache
def truth(dataset, protocol, amplify=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(published, "_TRAINING", Training(epochs=10))
        patch.setattr(published, "_DCEVAE_TRAINING", Training(epochs=1, learning_rate=1e-3))
        return semisynthetic.make_truth(jax.random.key(0), dataset, protocol, amplify)


def changes(simulation):
    return np.asarray(simulation.worlds[:, 1] - simulation.worlds[:, 0])


@pytest.mark.long
@pytest.mark.parametrize("dataset", ["law", "adult"])
def test_a_simulation_resembles_its_table_and_redraws_the_group(dataset):
    simulation = truth(dataset, "shared").simulation
    x, a, y = (np.asarray(array) for array in semisynthetic.real_arrays(dataset)[1])
    assert_mean(simulation.a, a.mean())
    assert_mean((simulation.a - a.mean()) * (a - a.mean()), 0)
    np.testing.assert_allclose(simulation.x.mean(axis=0), x.mean(axis=0), atol=0.04)
    assert float(simulation.y.mean()) == pytest.approx(y.mean(), abs=0.04)
    assert not changes(simulation)[:, ~simulation.layout.affected].any()


@pytest.mark.parametrize(("dataset", "others"), [("law", 1), ("adult", 3)])
def test_race_as_the_attribute_leaves_the_rows_and_sex_stays_fixed(dataset, others):
    layout, (x, a, _) = semisynthetic.real_arrays(dataset, "race")
    table = getattr(real, dataset)()
    np.testing.assert_array_equal(a, table["race"] == "White")
    np.testing.assert_array_equal(x[:, 0], table["sex"] == "Male")
    assert not {"race", "white"} & {column.name for column in layout.columns}
    assert np.flatnonzero(~layout.affected).tolist() == list(range(others))


@pytest.mark.long
def test_a_law_pair_shares_its_noise_and_its_latent_comes_from_the_real_row():
    simulation = truth("law", "shared").simulation
    assert changes(simulation)[:, -2:].std(axis=0).max() < 0.2
    assert simulation.x[:, -2:].std(axis=0).min() > 1
    assert (
        np.corrcoef(simulation.x[:, -1], semisynthetic.real_arrays("law")[1][0][:, -1])[0, 1] > 0.1
    )


@pytest.mark.long
def test_amplifying_adds_to_both_affected_columns():
    plain, amplified = truth("law", "shared").simulation, truth("law", "shared", 2.0).simulation
    assert np.allclose(changes(amplified) - changes(plain), [0] * 8 + [2, 2], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("dataset", ["law", "adult"])
def test_a_resampled_pair_shares_only_its_latent(dataset):
    simulation = truth(dataset, "resampled").simulation
    np.testing.assert_array_equal(simulation.a, semisynthetic.real_arrays(dataset)[1][1])
    assert_mean(simulation.latent**2, 1)
    assert changes(simulation)[:, ~simulation.layout.affected].any()
    assert (simulation.oracle_worlds != simulation.worlds).any()
    if dataset == "law":
        np.testing.assert_allclose(changes(simulation)[:, -2:].std(axis=0), 2**0.5, atol=0.05)
        np.testing.assert_allclose(changes(simulation)[:, -2:].mean(axis=0), 2, atol=0.4)


@pytest.mark.long
def test_every_estimate_costs_cfr_its_fairness(tmp_path, monkeypatch):
    true = truth("law", "shared")
    small = true._replace(simulation=jax.tree.map(lambda leaf: leaf[:2000], true.simulation))
    monkeypatch.setattr(estimation_error, "make_truth", lambda *args, **kwargs: small)
    estimation_error.main(estimation_error.Settings(("law",), seeds=1, out=str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv")
    effects = results[results["method"] == "cfr"].set_index("generator")["te"]
    assert set(effects.index) == {name for panel in PANELS.values() for name in panel}
    assert effects[ORACLE] < 1e-5 < effects.drop([ORACLE, "D*(u*) noise lost"]).min()
    assert (tmp_path / "law.png").exists()
