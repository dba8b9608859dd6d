import numpy as np
import pytest
from scipy import special, stats

from cfjax.scm import binomial, poisson

Z = np.linspace(-5.5, 5.5, 2001, dtype=np.float32)


@pytest.mark.parametrize(
    ("count", "law", "settings"),
    [(poisson, stats.poisson, (rate,)) for rate in (1e-3, 3.0, 24.0, 1e3, 1e5)]
    + [
        (binomial, stats.binom, x)
        for x in ((1, 0.3), (50, 0.5), (50, 0.99), (10**7, 1e-6), (10**6, 0.2))
    ],
)
def test_a_count_is_its_laws_quantile(count, law, settings):
    found, z = np.asarray(count(Z, *settings)), Z.astype(float)
    below, above = (special.ndtri(law.cdf(found + x, *settings)) for x in (-1, 0))
    assert np.all((below < z + 2e-3) & (z - 2e-3 < above))


def test_counts_at_the_ends_of_their_ranges():
    assert not poisson(Z, 0.0).any()
    assert not binomial(Z, 0, 0.5).any()
    assert (binomial(Z, 7, 1.0) == 7).all()
