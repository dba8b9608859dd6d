"""Proxies against the models that made their data."""

import copy
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cfjax
from cfjax.nn import Training, monotone
from cfjax.proxies import Proxy, variables
from cfjax.proxies.mechanisms.neural import Network, Neural
from cfjax.proxies.mechanisms.neural_forms import Shifted
from experiments._common.resources import compilations
from tests.helpers import assert_mean

SAVED = Path(__file__).parents[1] / "saved" / "proxy_v1.safetensors"
GRAPH = {"shop": ["price"], "visits": ["price"], "sales": ["visits", "shop"], "stock": ["sales"]}
price, shop, visits, sales, stock = map(cfjax.Var, ["price", *GRAPH])


def table(rows, seed=0, **do):
    u = np.random.default_rng(seed).normal(size=(5, rows))
    cells = {"price": do.get("price", 100 + 10 * u[0]) + np.zeros(rows)}
    cells["shop"] = np.where(
        u[1] > (cells["price"] - 95) / 10, "web", np.where(u[1] > -1, "b", "a")
    )
    rate = np.exp(1 - (cells["price"] - 100) / 30)
    cells["visits"] = stats.poisson.ppf(stats.norm.cdf(u[2]), rate).astype(int)
    cells["sales"] = do.get("sales", 3 * cells["visits"] + 4 * (cells["shop"] == "web") + u[3])
    cells["stock"] = 50 * np.tanh(cells["sales"] / 10 - 1) + 3 * u[4]
    return pd.DataFrame(cells)


@pytest.fixture(scope="module")
def proxy():
    """It was fitted to `table(6000)`."""
    return cfjax.load(SAVED)


@pytest.fixture(scope="module", params=["saved", "fresh"])
def fitted(request, proxy):
    if request.param == "saved":
        return proxy
    return cfjax.fit_scm(jax.random.key(0), table(6000), GRAPH)


def test_it_fits_each_kind_of_column_in_its_own_units(fitted):
    held_out = fitted.held_out
    assert not fitted.doubts
    assert not fitted._findings.no_overlap
    assert held_out["calibration"].max() < 2 / 1200**0.5
    for name, spread in {"price": 10, "sales": 1, "stock": 3}.items():
        gap = held_out.loc[name, "log_likelihood"] + stats.norm(0, spread).entropy()
        assert abs(gap) < 4 * held_out.loc[name, "stderr"]


def test_interventions_on_several_variables_are_right(key, fitted):
    """One acts on the other through variables that are not forced."""
    drawn = fitted.sample(key, 1000, {"price": 90, "sales": 8})
    true = table(10**5, price=90, sales=8)
    assert drawn["visits"].dtype.kind == "i"
    assert np.all(drawn["sales"] == 8)
    assert_mean(drawn["visits"], true["visits"].mean())
    assert_mean(drawn["stock"], true["stock"].mean(), stderrs=5)
    assert_mean(drawn["shop"] == 2, np.mean(true["shop"] == "web"))


def test_labels_are_eliminated_and_a_new_mechanism_keeps_the_caveats(key, proxy):
    found = cfjax.probability(key, proxy, shop.do(price=90) == "web")
    assert found.method == "exact"
    assert_mean(proxy.sample(key, 1000, {"price": 90, "sales": 8})["shop"] == 2, found.value)
    other = cfjax.probability(key, proxy.replace({"price": lambda: 90.0}), shop == "web")
    assert other.value == pytest.approx(found.value)
    assert found.caveats[-1] in other.caveats


def test_rows_keep_their_own_noise(key, fitted):
    rows, true = table(1000, seed=1).set_axis(np.arange(1000)[::-1]), table(1000, seed=1, sales=8)
    found = cfjax.counterfactual(key, fitted, rows.assign(note="kept"), {"sales": 8})
    assert found[["price", "shop", "visits"]].equals(rows[["price", "shop", "visits"]])
    assert np.std(found["stock"].to_numpy() - true["stock"]) < 0.2 * 3
    assert cfjax.counterfactual(key, fitted, rows, {"sales": rows["sales"]}).equals(rows)
    with pytest.warns(UserWarning, match="'sales' lies outside the data"):
        cfjax.counterfactual(key, fitted, rows, {"sales": 500})
    with pytest.raises(ValueError, match=r"'shop' has cells .* such as 'mall' \(1,000 in all\)"):
        cfjax.counterfactual(key, fitted, rows.assign(shop="mall"), {"sales": 8})


def test_a_rare_tail_is_truncated_by_the_mechanisms_own_inverse(key, proxy):
    row = table(1).assign(sales=8.0, stock=5.0)  # five standard deviations up
    edge = cfjax.counterfactual(key, proxy, row, {"sales": 12})["stock"].item()
    found = cfjax.probability(key, proxy, [stock.do(sales=8) > 5, stock.do(sales=12) > edge])
    assert found.hit_rate.min() > 0.99
    assert found.value[0] < 1e-3
    np.testing.assert_allclose(found.value[0], found.value[1], rtol=0.01)
    assert "too rare for 6,000 rows" in found.caveats[0]


@pytest.mark.long
def test_a_search_reaches_both_extreme_couplings(key, proxy):
    gain = stock.do(sales=9) - stock.do(sales=8)
    found = cfjax.bounds(key, proxy, gain**2, num_samples=20_000)
    mean = 50 * (np.tanh(-0.1) - np.tanh(-0.2))
    assert found.reliable
    np.testing.assert_allclose(found.inner, [mean**2, mean**2 + 36], rtol=0.15)


def test_it_survives_saving_and_pickling(key, fitted, tmp_path):
    cfjax.save(fitted, tmp_path / "file")
    rows = table(50, seed=2)
    expected = cfjax.counterfactual(key, fitted, rows, {"sales": 8})
    for again in (cfjax.load(tmp_path / "file"), pickle.loads(pickle.dumps(fitted))):
        assert again.held_out.equals(fitted.held_out)
        assert again._design == fitted._design
        for part in ("mechanisms", "errors", "law_errors", "stand_ins", "tallies"):
            own = (getattr(x._fit, part) for x in (again, fitted))
            jax.tree.map(np.testing.assert_array_equal, *own)
        assert cfjax.counterfactual(key, again, rows, {"sales": 8}).equals(expected)


def test_other_weights_compile_nothing(key, proxy):
    def answers(model):
        mean = cfjax.expectation(key, model, stock.do(sales=8), num_samples=100).value
        return mean, cfjax.counterfactual(key, model, table(50), {"sales": 8})["stock"].mean()

    (weights, deep), curves = proxy._fit.mechanisms["stock"]
    network = Network(weights._replace(second=0.5 * weights.second), deep)
    design, before = copy.deepcopy(proxy._design), answers(proxy)
    mechanisms = proxy._fit.mechanisms | {"stock": Neural(network, curves)}
    other = Proxy(proxy._fit._replace(design=design, mechanisms=mechanisms))
    with compilations() as compiled:
        assert np.all(abs(np.subtract(answers(other), before)) > 0.1)
    assert not compiled


def test_changed_params_never_meet_the_fitted_networks(key, proxy, tmp_path):
    slopes, values = proxy.params["weights_price"]
    changed = proxy.with_params(weights_price=Shifted(slopes, values + 1))
    with pytest.raises(ValueError, match="params were changed after its fit"):
        cfjax.counterfactual(key, changed, table(50), {"sales": 8})
    with pytest.raises(ValueError, match="params were changed after its fit"):
        cfjax.save(changed, tmp_path / "file")
    cfjax.save(jax.device_put(proxy), tmp_path / "file")


def test_a_proxy_of_format_1_still_answers(key, proxy):
    rows, true = table(2000, seed=3), table(2000, seed=3, price=90)
    found = cfjax.counterfactual(key, proxy, rows, {"price": 90})
    numbers = ["visits", "sales", "stock"]
    assert ((found[numbers] - true[numbers]).mean().abs() < 0.1 * true[numbers].std()).all()
    assert_mean(found["shop"] == "web", stats.norm.sf(-0.5))


def test_a_missing_edge_is_named(key):
    rows = table(2000).eval("stock = stock + (price - 100) / 10")
    with pytest.warns(UserWarning, match="between 'price' and 'stock'"):
        cfjax.fit_scm(key, rows, GRAPH)


def test_a_far_intervention_gets_a_caveat(key, proxy):
    found = cfjax.expectation(key, proxy, stock.do(sales=500), num_samples=100)
    assert "an intervention on 'sales' lies outside the data" in found.caveats[0]
    assert not found.reliable
    (only,) = cfjax.expectation(key, proxy, stock.do(sales=8), num_samples=100).caveats
    assert only.startswith("assumes the graph, and leaves out the error of a fit")


@pytest.mark.filterwarnings("ignore:The mechanism for .0. fits poorly")
@pytest.mark.long
def test_no_overlap_is_noticed_and_dates_stay_dates(key):
    rng = np.random.default_rng(0)
    age, start = rng.normal(50, 10, 1000), pd.Timestamp("2020-01-01")
    rows = pd.DataFrame({"age": age, 0: age > 50, "coin": rng.random(1000) < 0.1})
    rows["coin"] = np.where(rows["coin"], 2.2, 1.0)
    days = 10 * age + 100 * rows[0] + rng.normal(0, 30, 1000)
    rows["end"] = start + pd.to_timedelta(days.round(), "D")
    graph = {0: ["age"], "end": ["age", 0, "coin"]}
    fitted = cfjax.fit_scm(key, rows, graph)
    assert fitted._findings.no_overlap == ("0",)
    found = cfjax.bounds(key, fitted, cfjax.Var("end").do(**{"0": 1}) > start, num_samples=100)
    assert not found.reliable
    assert "lack overlap" in repr(found)
    with pytest.warns(UserWarning, match="lack overlap"):
        moved = cfjax.counterfactual(key, fitted, rows, {0: True})["end"]
    assert moved.equals(moved.dt.normalize())
    assert (cfjax.counterfactual(key, fitted, rows, {"end": rows["end"][0]})["end"].nunique()) == 1
    assert (cfjax.counterfactual(key, fitted, rows, {"coin": 1.0})["coin"] == 1).all()
    assert_mean(rows["coin"], cfjax.expectation(key, fitted, cfjax.Var("coin")).value)
    with pytest.raises(ValueError, match="another index"):
        cfjax.counterfactual(key, fitted, rows, {"age": rows["age"].sort_values()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"graph": GRAPH | {"price": ["stock"]}}, "a cycle, .*price → "),
        ({"graph": nx.DiGraph([("price", "sails")])}, "node 'sails' is not a column"),
        ({"frame": table(9)}, "too few rows.* got 9"),
        ({"frame": table(60).eval("price = price.where(price > 112)")}, "cells are not missing"),
        ({"sample_weight": -np.ones(60)}, "sample_weight must be finite, not negative"),
        ({"frame": table(60).assign(price=1)}, "'price', which cannot be modelled.* constant"),
        ({"frame": table(60).eval("price = price + 1e9")}, "'price' varies by too little"),
        ({"frame": table(60).assign(price=[10**9, 10**9 + 1] * 30)}, "'price' are too close"),
        ({"confounded": ["price", "shop"]}, "must list pairs"),
        ({"confounded": [("price", "shop")], "method": "flow"}, "cannot model hidden causes"),
    ],
)
def test_bad_input_is_named(key, change, message):
    with pytest.raises(ValueError, match=message):
        cfjax.fit_scm(key, **{"frame": table(60), "graph": GRAPH} | change)


@pytest.mark.filterwarnings("ignore:The mechanism for")
@pytest.mark.long
def test_adversarial_training_learns_a_strong_effect(key):
    rng = np.random.default_rng(0)
    x = rng.random(2000) < 0.5
    rows = pd.DataFrame({"x": x, "y": x ^ (rng.random(2000) < 0.1)})
    settings = Training(epochs=30, batch_size=64, learning_rate=3e-3, momentum=0.5, keep_best=False)
    fitted = cfjax.fit_scm(key, rows, {"y": "x"}, method="adversarial", training=settings)
    assert fitted.method == "adversarial"
    assert abs(cfjax.effects.ate(key, fitted, "x", "y").value - 0.8) < 0.2


def test_a_value_goes_to_the_nearest_level():
    found = variables.nearest(np.array([5000002, 5000001, 7]), np.array([5000001, 5000002]))
    assert found.tolist() == [1, 0, -1]


def test_unbend_inverts_bend():
    slopes, x = np.exp(np.random.default_rng(0).normal(size=13)), jnp.linspace(-9, 9, 101)
    there = jax.jit(lambda x: monotone.bend(x, slopes, 6.0)[0])(x)
    back = jax.jit(jax.vmap(lambda y: monotone.unbend(y, slopes, 6.0)))(there)
    np.testing.assert_allclose(back, x, atol=1e-4)


def test_a_steep_cubic_gives_back_each_rows_noise(key):
    x, u = np.random.default_rng(0).normal(size=(2, 10_000))
    rows = pd.DataFrame({"x": x + 1, "y": 2 * (x + 1) ** 3 + u})
    moved = cfjax.counterfactual(key, cfjax.fit_scm(key, rows, "x -> y"), rows, {"x": 0.0})
    assert np.std(moved["y"] - u) < 0.06
