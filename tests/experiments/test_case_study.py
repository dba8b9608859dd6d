import numpy as np
import pandas as pd
import pytest

from cfjax import datasets
from experiments import case_study
from experiments._baselines import kusner


@pytest.mark.long
def test_kusners_figures_are_reproduced():
    law = datasets.law()
    predictors = kusner.fit(law[::2], law["zfya"][::2])
    errors = {name: np.std(f(law[1::2]) - law["zfya"][1::2]) for name, f in predictors.items()}
    for name, published in kusner.PUBLISHED.items():
        assert errors[name] == pytest.approx(published, abs=0.03)  # three splits' deviations
        gap = published - kusner.PUBLISHED["Full"]
        assert errors[name] - errors["Full"] == pytest.approx(gap, abs=0.01)


@pytest.mark.long
def test_pcf_beats_dropping_the_attribute_on_part_of_law(tmp_path, monkeypatch):
    law = datasets.law().query("sex == 'Female' and race in ['Black', 'White']")
    part = law.groupby("race", observed=True).head(300)
    monkeypatch.setattr(datasets, "law", part.copy)
    case_study.main(case_study.Settings("law", 1, str(tmp_path)))
    results = pd.read_csv(tmp_path / "results.csv").set_index("method")
    assert list(results.index) == [*kusner.PUBLISHED, "CFE", "CFR", "PCF"]
    assert 3 * results["te"]["PCF"] < results["te"]["Unaware"] < results["te"]["Full"]
    assert results["error"]["Full"] < results["error"]["PCF"]
    assert "lsat" in (tmp_path / "audit.html").read_text(encoding="utf-8")
