"""The audit, on tables whose answers are known."""

import html.parser
import re

import numpy as np
import pytest

import cfjax
from tests.test_estimators import NOISE, A, U, X, Y, truth


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("a").fit(X)


@pytest.fixture(scope="module")
def report(generator):
    return cfjax.audit(truth, X, Y, generator=generator)


def test_the_audit_finds_the_effect_and_what_carries_it(report):
    low, high = report.total_effect_interval
    assert low < 3 < high
    assert high - low == pytest.approx(NOISE, rel=0.4)  # it counts the fit, as no row differs
    assert report.permuted_effect < NOISE
    np.testing.assert_allclose(report.effect_range, 3, atol=NOISE)
    np.testing.assert_allclose(report.by_group["mean_change"], [3, -3], atol=NOISE)
    np.testing.assert_allclose(
        report.by_column["effect"][["p", "a", "<b>q"]], [2, 1, 0], atol=NOISE
    )
    assert report.by_column["effect"].sum() == pytest.approx(report.total_effect)
    assert report.top_rows["effect"].iloc[0] == report.row_effects.max()
    assert f"{report.total_effect:.2f}" in str(report).splitlines()[0]


def test_pcf_is_never_graded_by_its_own_generator(report, generator):
    assert generator.method_ not in set(report.trade_off["graded_by"])
    curve = report.trade_off.groupby("strength")[["error", "effect"]].mean()
    np.testing.assert_allclose(curve["error"][[0, 1]], [1, 1.7], rtol=0.05)
    assert 1e-3 < curve["effect"][1] < NOISE
    again = cfjax.audit(cfjax.PCF(truth, generator=generator).fit(X), X, sensitive="a")
    assert generator.method_ not in again.by_generator.index
    assert 1e-3 < again.total_effect < NOISE
    assert "by construction" in str(again)


def test_the_audit_notices_drift_and_unequal_gaps(generator):
    rows = X.assign(p=(X["p"] + 3 * A).mask((A == 1) & (U[:, 2] > 1)))
    with pytest.warns(UserWarning, match="figure is wrong"):
        text = str(cfjax.audit(lambda rows: rows["p"].fillna(0), rows, generator=generator))
    assert "generator does not fit these rows" in text
    assert "depends on whether 'p' is missing" in text.splitlines()[0]


def test_the_page_is_whole_and_keeps_text_as_text(report, tmp_path):
    report.to_html(tmp_path / "page.html")
    text, tags = (tmp_path / "page.html").read_text(encoding="utf-8"), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text)
    assert [found["src"][:14] for tag, found in tags if tag == "img"] == ["data:image/svg"] * 2
    assert "&lt;b&gt;q" in text
    assert not re.search(r"<b>q|<script|https?:|\bnan\b", re.sub(r'src="[^"]*"', "", text))
    assert re.findall("<h2>(.*?)</h2>", text)[0] == "Assumptions"
