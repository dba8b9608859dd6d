"""Every public name has an example, and every example runs."""

import doctest
import importlib
from pathlib import Path

import pytest

import cfjax
from tests.helpers import long

ROOT = Path(cfjax.__file__).parents[1]
SLOW = ["cfjax.exom.amortized.fit", "cfjax.exom.paper.fit", "cfjax.io"]
SLOW += ["cfjax.fairness.repairing.estimator"]


def modules_with(text):
    files = (x for x in sorted(ROOT.glob("cfjax/**/*.py")) if text in x.read_text(encoding="utf-8"))
    return [
        ".".join(x.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for x in files
    ]


@pytest.mark.parametrize("name", modules_with("\n__all__ = "))
def test_public_names_have_examples(name):
    module = importlib.import_module(name)
    public = {x: getattr(module, x) for x in module.__all__}
    documented = {x: value.__doc__ or "" for x, value in public.items() if callable(value)}
    assert [
        x for x, text in documented.items() if "Examples:\n" not in text or ">>>" not in text
    ] == []


@pytest.mark.parametrize(
    "name", [*(x for x in modules_with(">>> ") if x not in SLOW), *long(*SLOW)]
)
def test_examples_run(name, tmp_path, monkeypatch):
    """Each starts with no names, so it must show its imports."""
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    found = doctest.testmod(
        importlib.import_module(name), globs={}, optionflags=flags, verbose=False
    )
    assert found.attempted > 0 == found.failed
