import pytest

from cfjax.fairness.auditing import sensitivity, uncertainty


@pytest.fixture
def _no_rivals(monkeypatch):
    """Other generators take most of an audit's time."""
    monkeypatch.setattr(sensitivity, "_plans", lambda *_: ())


@pytest.fixture
def _quick(_no_rivals, monkeypatch):
    """Refits take most of the rest, and only the interval and the permuted effect need them."""
    monkeypatch.setattr(uncertainty, "REFITS", (2, 2))
    monkeypatch.setattr(uncertainty, "PERMUTATIONS", (2, 2))
