"""The site. Its source is the repository's root, so that every link works in both places."""

import cfjax

project, release = "cfjax", cfjax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**", "cfjax/**.md"]
exclude_patterns = [".*", "docs/templates"]
templates_path = ["templates"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_typehints = "none"  # the docstrings say it in words
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = html_copy_source = False


def setup(app):
    """A name that `cfjax` itself exports is shown there alone."""

    def skip(app, what, name, value, skipped, options):
        elsewhere = app.env.current_document.autodoc_module != "cfjax" and name in cfjax.__all__
        return True if what == "module" and elsewhere else None

    app.connect("autodoc-skip-member", skip)
