"""The audit, on tables whose answers are known."""

import gc
import html.parser
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multioutput import MultiOutputClassifier

import cfjax
from cfjax import _compilation
from cfjax.fairness.auditing import bound
from cfjax.fairness.auditing.measures import Population
from cfjax.fairness.models import Outputs
from cfjax.fairness.worlds import Table
from experiments import coverage
from tests.fairness.test_estimators import NOISE, A, U, X, Y, truth

SHIFT = cfjax.CounterfactualGenerator("a", method="shift")


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("a").fit(X)


def page_of(report, folder, **settings):
    report.to_html(folder / "page.html", **settings)
    return re.sub(r'src="[^"]*"', "", (folder / "page.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def report(generator):
    return cfjax.audit(truth, X, Y, generator=generator)


def test_the_audit_finds_the_effect_and_what_carries_it(report):
    low, high = report.total_effect_interval
    assert low < 3 < high
    assert high - low == pytest.approx(NOISE, rel=0.4)  # it counts the fit, as no row differs
    assert report.permuted_effect < NOISE
    assert report.direct_effect == pytest.approx(1)
    assert 3 - 2 * NOISE < report.lower_bound < 3
    assert (report.refuted, report.left_out, report.outputs) == (False, (), {})
    np.testing.assert_allclose(report.effect_range, 3, atol=NOISE)
    np.testing.assert_allclose(report.by_group["mean_change"], [3, -3], atol=NOISE)
    np.testing.assert_allclose(
        report.by_column["effect"][["p", "a", "<b>q"]], [2, 1, 0], atol=NOISE
    )
    assert report.by_column["effect"].sum() == pytest.approx(report.total_effect)
    assert report.top_rows["effect"].iloc[0] == report.row_effects.max()
    assert f"{report.total_effect:.2f}" in str(report).splitlines()[0]


@pytest.mark.long
def test_pcf_is_never_graded_by_its_own_generator(report, generator):
    assert generator.method_ not in set(report.trade_off["graded_by"])
    curve = report.trade_off.groupby("strength")[["error", "effect"]].mean()
    np.testing.assert_allclose(curve["error"][[0, 1]], [1, 1.7], rtol=0.05)
    assert 1e-3 < curve["effect"][1] < NOISE
    again = cfjax.audit(cfjax.PCF(truth, generator=generator).fit(X), X, sensitive="a")
    assert generator.method_ not in again.by_generator.index
    assert 1e-3 < again.total_effect < NOISE
    assert "by construction" in str(again)


@pytest.mark.usefixtures("_quick")
def test_the_audit_notices_drift(generator):
    rows = X.assign(p=X["p"] + 3 * A, **{"<b>q": X["<b>q"].mask(A * U[:, 2] > 1)})
    with pytest.warns(UserWarning, match="figure is wrong"):
        report = cfjax.audit(lambda r: r["p"] + r["<b>q"].isna() / 99, rows, generator=generator)
    assert report.left_out == ("whether '<b>q' is missing, which differs between the groups",)
    assert "generator does not fit these rows" in str(report)
    assert 4 - 2 * NOISE < report.total_effect < 4


def test_the_page_is_whole_and_keeps_text_as_text(report, tmp_path):
    report.to_html(tmp_path / "page.html")
    text, tags = (tmp_path / "page.html").read_text(encoding="utf-8"), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text)
    assert [found["src"][:14] for tag, found in tags if tag == "img"] == ["data:image/svg"] * 2
    assert "&lt;b&gt;q" in text
    assert not re.search(r"<b>q|<script|https?:|\bnan\b", re.sub(r'src="[^"]*"', "", text))
    opening = re.findall("<p>(.*?)</p>", text, re.DOTALL)[:3]
    assert html.unescape(" ".join(opening)) == report.summary
    assert report.record["sha256"]["X"] in text


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("strays", [1, 10])
def test_other_groups_count_by_their_sizes(strays):
    a = np.where(X.index < 20, 2 + X.index % strays, A)
    shares, rows = np.bincount(a) / len(a), pd.DataFrame({"a": a})
    exact = shares[1] + np.sum(np.delete(shares * shares[1] / (1 - shares), 1))
    report = cfjax.audit(lambda rows: 1.0 * (rows["a"] == 1), rows, sensitive="a")
    assert report.total_effect == pytest.approx(exact, abs=1e-9 if strays == 1 else 0.003)
    assert report.direct_effect == pytest.approx(report.total_effect)
    assert report.by_column["effect"].sum() == pytest.approx(exact, abs=0.01)
    assert exact - 0.07 < report.lower_bound <= exact


@pytest.mark.usefixtures("_quick")
def test_direct_use_is_found_where_its_signs_cancel(generator):
    report = cfjax.audit(lambda r: 2 * r["p"] + np.sign(r["<b>q"]) * r["a"], X, generator=generator)
    assert report.direct_effect == pytest.approx(1)
    assert abs(report.by_column["effect"]["a"]) < 0.1
    assert re.search(r"direct effect.*1\.00", str(report))


@pytest.mark.usefixtures("_quick")
def test_the_bound_replaces_an_effect_that_it_refutes(generator, tmp_path):
    with pytest.warns(UserWarning, match="recorded scores"):
        report = cfjax.audit(lambda rows: X["p"][rows.index], X, Y, generator=generator)
    assert report.refuted
    assert 1 - NOISE < report.total_effect == report.lower_bound < 1 + NOISE / 4
    assert report.total_effect_interval == report.effect_range == (report.lower_bound, np.inf)
    for text in (str(report), page_of(report, tmp_path)):
        assert f"at least {report.lower_bound:.3f}" in text
        assert not re.search("By group|95% interval:|95% interval \\d", text)


Z, W = np.random.default_rng(1).normal(size=(2, len(X)))


@pytest.fixture(scope="module")
def holding():
    rows = pd.DataFrame({"a": A, "x": U[:, 0], "z": Z, "w": W, "kind": W > 0})
    return cfjax.CounterfactualGenerator("a", method="shift", unaffected=["z", "w", "kind"]).fit(
        rows
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("logit", "x", "model", "exact"),
    [
        (Z, lambda a: U[:, 0], lambda r: 3 * r["z"], 0),
        (
            Z * np.sin(2 * W) * 4,
            lambda a: U[:, 0],
            lambda r: np.sign(r["z"] * np.sin(2 * r["w"])),
            0,
        ),
        (Z * W, lambda a: Z * W, lambda r: r["x"], 0),
        (2 * Z, lambda a: np.exp(Z) * U[:, 0], lambda r: r["x"], 0),
        (100 * Z, lambda a: np.tanh(5 * Z), lambda r: r["x"], 0),
        (Z, lambda a: a + 3 * Z + U[:, 0], lambda r: r["x"], 1),
        (Z, lambda a: a * np.sign(W) + U[:, 0], lambda r: r["x"], 1),
    ],
    ids=["read", "checkered", "product", "spread", "no overlap", "shift", "opposite shifts"],
)
def test_the_bound_holds_given_the_unaffected_columns(holding, logit, x, model, exact):
    a = (stats.norm.cdf(U[:, 1]) < special.expit(logit)).astype(int)
    rows = pd.DataFrame({"a": a, "x": x(a), "z": Z, "w": W, "kind": W > 0})
    outputs, table = Outputs.of(model, rows), Table.read(holding._fitted, rows)
    found = bound.lower_bound(
        0, outputs, holding._fitted, Population.of(holding._fitted, table), outputs(rows)
    )
    assert 0.7 * exact <= found.value[0] <= exact


@pytest.mark.long
@pytest.mark.usefixtures("_quick")
def test_the_report_says_what_was_held_fixed(holding, tmp_path):
    rows = pd.DataFrame({"a": A, "x": U[:, 0], "z": Z + A, "w": W, "kind": W > 0})
    report = cfjax.audit(lambda r: r["z"], rows, generator=holding)
    assert report.total_effect == report.lower_bound == 0
    assert "Held fixed: kind, w, z." in str(report)
    assert "<b>Held fixed:</b> kind, w, z." in page_of(report, tmp_path)


@pytest.mark.long
@pytest.mark.usefixtures("_quick")
@pytest.mark.filterwarnings("ignore:.*(carried|figure is wrong|seen in fit)")
def test_a_figure_is_incomplete_only_if_the_model_reads_what_cannot_move(tmp_path):
    rows = X[["a", "p"]].assign(note=[f"n{i}" for i in X.index], job=np.where(W > 0, "x", "y"))[
        :400
    ]
    generator = cfjax.CounterfactualGenerator("a", method="shift", unaffected="job").fit(rows)
    rows = rows.assign(bonus=Z[:400], job=rows["job"].mask(rows.index == 7, "pilot"))

    def model(r):
        reads = {"note": r["note"] == "n5", "bonus": r["bonus"], "job": r["job"] == "pilot"}
        return pd.DataFrame({"p": 0, **reads}).add(r["p"], axis=0).astype(float)

    report = cfjax.audit(model, rows, generator=generator)
    for name, part in report.outputs.items():
        headline = str(part).splitlines()[0]
        assert ("incomplete" in headline) == (name != "p")
        assert [repr(name) in what for what in part.left_out] == [True] * (name != "p")
    assert page_of(report, tmp_path).count("(incomplete: ") == 3


@pytest.mark.long
def test_each_output_is_audited_as_if_alone_and_by_its_own_rule(generator):
    y = np.c_[U[:, 1] + U[:, 2] > 0, Y + 3 * U[:, 2] > 4].astype(int)
    model = MultiOutputClassifier(FixedThresholdClassifier(LogisticRegression(), threshold=0.2))
    report = cfjax.audit(model.fit(X, y), X, y, generator=generator)
    assert report.output == 1
    for k, part in report.outputs.items():
        alone = cfjax.audit(model.estimators_[k], X, y[:, k], generator=generator)
        assert part.total_effect_interval == pytest.approx(alone.total_effect_interval)
        pd.testing.assert_frame_equal(part.by_column, alone.by_column)
        pd.testing.assert_frame_equal(part.trade_off, alone.trade_off)
        assert str(part).splitlines()[0] in str(report)
        fair = cfjax.PCF(model.estimators_[k], generator=generator).fit(X)
        errors = [1 - fair.set_params(strength=s).score(X, y[:, k]) for s in (0, 1)]
        np.testing.assert_allclose(part.trade_off["error"].iloc[[0, -1]], errors)


@pytest.mark.long
@pytest.mark.usefixtures("_quick")
def test_polars_frames_and_arrays_give_the_same_effect(report):
    table = pl.DataFrame(X.to_dict("list"))
    by_polars = cfjax.audit(lambda r: r.select(pl.col("a") + 2 * pl.col("p")), table, sensitive="a")
    by_array = cfjax.audit(lambda r: r @ [1, 2, 0], X.to_numpy(), Y, sensitive=0)
    assert by_polars.total_effect == pytest.approx(by_array.total_effect, abs=1e-4)
    assert by_polars.total_effect == pytest.approx(report.total_effect, abs=0.02)


@pytest.mark.usefixtures("_quick")
def test_nothing_personal_is_shown_unless_asked(tmp_path):
    rows = pd.DataFrame({"a": A, "member": 770_000 + 1e3 * A + U[:, 0]})[:400]
    rows = rows.set_axis([f"label-{i}" for i in rows.index])
    report = cfjax.audit(lambda r: r["member"] % 1, rows, generator=SHIFT)
    assert not re.search(r"label-|77\d,?\d{3}", str(report) + page_of(report, tmp_path))
    assert report.top_rows.index[0] in page_of(report, tmp_path, show_index=True)


@pytest.mark.long
@pytest.mark.usefixtures("_no_rivals")
def test_the_interval_allows_for_the_sign_and_the_noise_of_a_fit():
    """A plain bootstrap is too narrow about an effect of 0, and too high with many idle columns."""
    noise = U[:200, 0]
    mirrored = pd.DataFrame({"a": np.repeat([0, 1], 200), "x": np.r_[noise, noise + 0.01]})
    found = coverage.measure(coverage.DESIGNS["spread"], mirrored, 0)
    assert found["high"] == pytest.approx(0.01 + 1.96 * noise.std() / 10, rel=0.25)
    report = cfjax.audit(lambda rows: rows["x"], mirrored, sensitive="a")
    assert report.total_effect_interval == (found["low"], found["high"])

    idle = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 12))).assign(a=mirrored["a"])
    report = cfjax.audit(lambda r: (r.iloc[:, :12] > 0).sum(axis=1), idle, generator=SHIFT)
    assert report.total_effect > 0.2
    assert report.total_effect_interval[0] == 0


@pytest.mark.long
def test_the_interval_covers_the_truth(tmp_path):
    coverage.main(coverage.Settings(tables=4, out=str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv")
    assert len(results) == 40
    assert results["covered"].mean() >= 0.9
    assert results.eval("lower_bound <= truth").mean() >= 0.95


@pytest.mark.long
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")
@pytest.mark.usefixtures("_quick")
def test_many_audits_leave_memory_flat(monkeypatch):
    """Every fifth table has a new length, and so new programs, which replace the oldest."""
    monkeypatch.setattr(_compilation, "_PROGRAMS", _compilation._Pool(4))

    def usage(audits):
        for i in audits:
            cfjax.audit(lambda rows, i=i: i * rows["p"], X[i:][: 100 + i // 5], generator=SHIFT)
        gc.collect()
        resident = re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        return np.array([Path("/proc/self/maps").read_text().count("\n"), int(resident) / 1024])

    before = usage(range(25))
    maps, mebibytes = usage(range(25, 100)) - before
    assert maps < 30
    assert mebibytes < 30
