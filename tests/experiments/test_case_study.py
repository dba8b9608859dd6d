import numpy as np
import pytest

from cfjax import datasets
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
