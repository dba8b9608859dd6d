"""The docs' examples run, and their commands and links are real."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pytest
from absl.flags import FlagValues

from cfjax.cli import arguments
from experiments._common import flags
from launch import __main__ as launch
from launch import sweep
from tests.helpers import WordVectors, like_compas, like_nsw

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: (path, path.read_text(encoding="utf-8"))
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The reflection generator does not fit")  # made-up texts
@pytest.mark.parametrize("page", [name for name, (_, text) in PAGES.items() if "```python" in text])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sentence_transformers", WordVectors.as_module())
    like_compas(1000).to_csv("compas-scores-two-years.csv", index=False)
    like_nsw().to_stata("nsw_mixtape.dta", write_index=False)
    examples = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page][1], re.DOTALL))
    assert "assert " in examples
    exec(compile(examples, page, "exec"), {"__name__": __name__})


def test_commands_parse():
    text = "\n".join(text for _, text in PAGES.values())
    commands = re.findall(r"-m (experiments\.\w+)((?: --[\w=,.:]+)*)", text)
    assert commands
    for name, argv in commands:
        module = importlib.import_module(name)
        settings = flags.parse(module.Settings, [name, *argv.split()], FlagValues())
        getattr(module, "resolve", id)(settings)
    for line in re.findall(r"^cfjax ((?:audit|counterfactual|predict) .*)", text, re.MULTILINE):
        assert arguments.parser().parse_args(shlex.split(line)).sensitive
    for line in re.findall(r"^python -m launch (.*)", text, re.MULTILINE):
        assert launch.parser().parse_args(shlex.split(line)).action


def test_sweeps_have_the_jobs_that_the_docs_say(tmp_path):
    text = PAGES["batch.md"][1]
    (tmp_path / "sweep.toml").write_text(*re.findall(r"```toml\n(.*?)```", text, re.DOTALL))
    assert len(sweep.read(str(tmp_path / "sweep.toml")).jobs) == 6
    listed = {}
    for names, counts in re.findall(r"^\| (`.*`) \| ([\d, ]+) \|", text, re.MULTILINE):
        listed |= zip(re.findall(r"\w+", names), map(int, counts.split(",")), strict=True)
    assert listed == {name: len(sweep.read(name).jobs) for name in sweep.READY}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path, text = PAGES[page]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = path.parent / target if target else path
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in slugs


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest$", PAGES["README.md"][1], re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text(encoding="utf-8")
