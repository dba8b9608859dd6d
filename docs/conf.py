"""The site. Its source is the repository's root, so that every link works in both places."""

import importlib
import re
from pathlib import Path

from sphinx.util import logging

import cfjax

project, release = "cfjax", cfjax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**", "cfjax/**.md"]
exclude_patterns = [".*", "docs/templates"]
templates_path = [str(Path(__file__).with_name("templates"))]
myst_heading_anchors = 3

default_role = "literal"
autodoc_typehints = "none"  # the docstrings say it in words
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = html_copy_source = False


def _skip(app, kind, name, value, skipped, options):
    """What `cfjax` itself exports is shown there alone. Libraries' members are not shown."""
    if kind == "module":
        return name in cfjax.__all__ and app.env.current_document.autodoc_module != "cfjax"
    home = getattr(value, "__module__", None) or type(value).__module__
    return skipped or home.startswith(("sklearn", "collections", "_collections"))


def _keep_bars(app, kind, name, value, options, lines):
    """|x| is an absolute value, where reStructuredText would see a substitution."""
    for place, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[place] = re.sub(r"(`[^`]*`)|\|", lambda found: found[1] or r"\|", line)


def _check(app, env):
    """Autodoc is silent about what it leaves out."""
    shown = env.domains["py"].objects
    packages = [f"cfjax.{x}" for x in cfjax.__all__ if hasattr(getattr(cfjax, x), "__all__")]
    for package in ["cfjax", *packages]:
        for name in importlib.import_module(package).__all__:
            if f"cfjax.{name}" not in shown and f"{package}.{name}" not in shown:
                logging.getLogger(__name__).warning("the reference lacks %s.%s", package, name)


def setup(app):
    """Sphinx calls this."""
    app.connect("autodoc-skip-member", _skip)
    app.connect("autodoc-process-docstring", _keep_bars)
    app.connect("env-check-consistency", _check)
