import functools

import pandas as pd
import pytest

import cfjax
from experiments import fit_error, proxy, proxy_accuracy
from experiments._baselines import reference
from experiments._studies import proxies
from tests.helpers import assert_right

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("unoptimised")]


@pytest.fixture
def short_fits(monkeypatch):
    training = cfjax.nn.Training(epochs=3, keep_best=False, clip=20.0)
    monkeypatch.setattr(cfjax, "fit_scm", functools.partial(cfjax.fit_scm, training=training))


def test_table_2s_terms_add_up_to_the_effects(key):
    model = cfjax.scm.benchmark("fairness")
    terms = proxies.terms(model, "ctf_de")
    exact = proxies.combine("ctf_de", reference.reference(key, "fairness", terms, 0)[0])
    assert_right(cfjax.effects.ctf_de(key, model, "x", "y", "w"), exact, within=0.2)


@pytest.mark.usefixtures("short_fits")
@pytest.mark.filterwarnings("ignore::UserWarning")  # of poor fits, which the errors show
def test_table_2_by_rejection_sampling(tmp_path, monkeypatch):
    monkeypatch.setattr(proxy, "_OWN_DRAWS", 100_000)
    settings = proxy.Settings(("rs",), (1,), ("ctf_de",), rows=2000, events=32, out=str(tmp_path))
    proxy.main(settings)
    results = pd.read_csv(tmp_path / "results.csv").set_index(["query", "model"])
    assert len(results) == 4
    assert (results["measured"]["K=1"] > 0.89 - 4 * (0.89 * 0.11 / 32) ** 0.5).all()  # as published
    assert 0 < results["true_error"]["ctf_de", "original"] < 0.02
    assert 0 < results["measured"]["ctf_de", "proxy"] < 0.02


@pytest.mark.usefixtures("short_fits")
def test_proxy_accuracy_finds_the_bounds_of_tian_and_pearl(tmp_path):
    proxy_accuracy.main(proxy_accuracy.Settings(("ranges",), 1, str(tmp_path)))
    values = pd.read_csv(tmp_path / "results.csv").set_index(["measure", "case"])["value"]
    assert values["error in PNS's bounds"].max() < 0.03
    widths = values["width of the ATE's range"].to_dict()
    assert widths == pytest.approx({"unconfounded": 0, "confounded": 1}, abs=0.01)


def test_intervals_and_ranges_hold_the_truth(tmp_path):
    parts = "coverage", "ranges"
    fit_error.main(
        fit_error.Settings(parts, ("curved",), (300,), ("yes",), 2, 1, out=str(tmp_path))
    )
    results = pd.read_csv(tmp_path / "results.csv").set_index("part")
    assert results.loc["ranges", "holds"].all()
    assert (results["error"].abs() / results["stderr"]).loc["coverage"].max() < 4
    with pytest.raises(ValueError, match="'nsw' needs --data"):
        fit_error.main(fit_error.Settings(("nsw",), out=str(tmp_path)))
