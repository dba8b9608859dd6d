"""Rows and fairness from an SCM, known or fitted."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression

import cfjax
from cfjax.generators.tabular.causal import Causal
from experiments._problems import table_models, tables
from tests.helpers import assert_mean

MODEL = cfjax.SCM(
    {name: dist.Normal() for name in ("u0", "u1", "u2", "u3", "u4")},
    {
        "age": lambda u0: u0,
        "sex": lambda age, u1: (age + 2 * u1 > 0).astype(int),
        "test": lambda sex, age, u2: sex + age + u2,
        "role": lambda sex, test, u3: 2 * sex + test / 2 + u3,
        "pay": lambda sex, role, u4: sex / 2 + role + u4,
    },
    {"sex": ["f", "m"]},
)


def table(rows, **do):
    frame = pd.DataFrame(MODEL.sample(jax.random.key(1), rows, do)).astype(float)
    return frame.assign(sex=np.array(["f", "m"])[frame["sex"].astype(int)])


def score(rows):
    return rows["test"] + rows["role"] + rows["pay"]


X = table(3000)
NUMBERS = ["test", "role", "pay"]


@pytest.fixture(scope="module")
def fitted():
    return cfjax.CounterfactualGenerator("sex", graph=MODEL.graph).fit(X)


@pytest.mark.long
def test_a_graph_moves_descendants_alone_and_pcf_is_fair(fitted):
    worlds = [table(3000, sex=sex) for sex in "fm"]
    moved = fitted.counterfactual(X, to="m")
    assert moved["age"].equals(X["age"])
    assert moved[X["sex"] == "m"].equals(X[X["sex"] == "m"])
    assert fitted.check_.passed
    assert isinstance(fitted.scm_, cfjax.SCM)
    fair = cfjax.PCF(score, generator=fitted).fit(X)
    before, after = (abs(f(worlds[1]) - f(worlds[0])).mean() for f in (score, fair.predict))
    assert after < 0.04 * before


@pytest.mark.long
def test_gaps_stay_and_codes_serve_cfr(fitted):
    gappy = X.assign(role=X["role"].where(X.index % 5 > 0))
    assert fitted.counterfactual(gappy, to="m").isna().equals(gappy.isna())
    cfr = cfjax.CFR(LinearRegression(), generator=fitted).fit(X, score(X))
    assert abs(cfr.predict(table(3000, sex="m")) - cfr.predict(table(3000, sex="f"))).mean() < 0.3


@pytest.mark.long
def test_it_survives_saving(fitted, tmp_path):
    given = cfjax.CounterfactualGenerator("sex", scm=fitted.scm_).fit(X[:90])
    for generator in (fitted, given):
        cfjax.save(generator, tmp_path / "file")
        copy = cfjax.load(tmp_path / "file")
        assert copy.counterfactual(X, "f").equals(generator.counterfactual(X, "f"))
        assert copy.summary() == generator.summary()
        assert (copy.scm is None) == (generator is fitted)


@pytest.mark.long
def test_a_known_model_gives_the_true_rows(tmp_path):
    generator = cfjax.PCF(score, "sex", generator=MODEL).fit(X).generator_
    moved = generator.counterfactual(X, to="m")
    np.testing.assert_allclose(moved[NUMBERS], table(3000, sex="m")[NUMBERS], atol=1e-3)
    with pytest.raises(TypeError, match="your own code"):
        cfjax.save(generator, tmp_path / "file")


@pytest.mark.long
def test_the_audit_reports_only_the_paths_that_are_not_allowed(fitted, monkeypatch):
    """With the role held, sex adds 1 to the test and ½ to the pay."""
    monkeypatch.setattr(Causal, "looser_graph", fitted.scm_.graph)  # which is compiled already
    generator = cfjax.CounterfactualGenerator("sex", scm=MODEL, allowed="role")
    report = cfjax.audit(score, X, generator=generator)
    assert abs(report.total_effect - 1.5) < 1e-3
    assert report.lower_bound == 0
    assert "through 'role' is allowed" in str(report)
    assert str(report).startswith("Path-specific effect of sex")
    assert abs(report.by_generator.loc["graph with more edges", "effect"] - 1.5) < 0.2


@pytest.mark.long
def test_hidden_noise_is_drawn_from_its_posterior(key):
    """Given y = h + u = 1, h is N(½, ½). A flag of 1 says that its noise is above −x."""
    model = cfjax.SCM(
        {name: dist.Normal() for name in ("ux", "uh", "uy", "uf")},
        {
            "x": lambda ux: ux,
            "h": lambda uh: uh,
            "y": lambda x, h, uy: (1 + x) * h + uy,
            "flag": lambda x, uf: 1 - 2 * x + uf > 0,
        },
    )
    rows = pd.DataFrame({"x": 0.0, "y": 1.0, "flag": True}, range(2000))
    found = cfjax.counterfactual(key, model, rows, {"x": 1})
    assert_mean(np.column_stack([found["y"], (found["y"] - 1.5) ** 2]), [1.5, 0.5])
    assert_mean(found["flag"], stats.norm.sf(1) / stats.norm.sf(-1))


@pytest.mark.long
def test_mixed_noise_is_solved_and_an_impossible_row_is_named(key):
    model = cfjax.SCM(
        {"ux": dist.Normal(), "u": dist.Normal(), "v": dist.Normal(), "w": dist.Uniform()},
        {
            "x": lambda ux: ux,
            "sum": lambda x, u, v: u + x * v,
            "gap": lambda u, v: u - v,
            "share": lambda gap, w: 0 * gap + w,
        },
    )
    rows = pd.DataFrame({"x": [1.0], "sum": 3.0, "gap": 1.0, "share": 2.0})
    assert abs(cfjax.counterfactual(key, model, rows, {"x": 2})["sum"].item() - 4) < 1e-4
    with pytest.raises(ValueError, match="cannot give a row's share = 2"):
        cfjax.counterfactual(key, model, rows, {"gap": 2})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed": "role"}, "allowed needs graph or scm"),
        ({"graph": {"pay": "role"}}, "does not have the sensitive column 'sex'"),
        ({"graph": MODEL.graph, "scm": MODEL}, "not both"),
        ({"graph": MODEL.graph, "method": "cvae"}, "give no method or order"),
        ({"scm": MODEL, "unaffected": "pay"}, "'pay' is listed as unaffected, but"),
        ({"scm": MODEL, "allowed": "rôle"}, "no column 'rôle', which allowed names"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        cfjax.CounterfactualGenerator("sex", **settings).fit(X)


@pytest.mark.long
@pytest.mark.parametrize("name", table_models._EQUATIONS)
@pytest.mark.usefixtures("unoptimised")
def test_the_benchmarks_models_are_its_tables(name):
    model, drawn = table_models.model(name), np.random.default_rng(0).normal(size=(12, 50))
    columns, _ = tables.TABLES[name].equations(np.ones((1, 1)), iter(drawn).__next__)
    noise, rest = {"u_group": np.ones(50, int)}, iter(drawn)
    for noise_name, law in list(model.noise.items())[:-1]:
        values = [next(rest) for _ in range(max(law.shape(), default=1))]
        noise[noise_name] = np.stack(values, axis=-1).reshape(50, *law.shape())
    found = jax.jit(jax.vmap(lambda u: model.solve(u, {})))(noise)
    for column, cells in columns.items():
        codes = [
            model.structure.levels.get(column, {}).get(cell, cell)
            for cell in cells.ravel().tolist()
        ]
        np.testing.assert_allclose(found[column], np.array(codes, float), rtol=1e-3, atol=1e-3)
