"""Sphinx's settings. The source directory is the repository's root, so that links work as on a Git host."""

import re

from reconvene import __version__

project = "reconvene"
release = __version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md"]
exclude_patterns = [".*", "build"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
highlight_language = "text"
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_mock_imports = ["lightning", "transformers"]  # They are slow to import, and only base classes.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "reconvene"
html_show_copyright = False


def add_navigation(_app, page, source):
    """Makes the site's navigation from the README's table of pages."""
    if page == root_doc:
        table = source[0].partition("\n## Manual\n")[2]
        for section, links in re.findall(r"^\| (.+?) \| (\[.*) \|$", table, re.MULTILINE):
            pages = "\n".join(re.findall(r"\]\((.+?)\)", links))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {section}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
