"""Sphinx's settings. The site's root is the repository's, so that links work in both."""

import re
from typing import Any

import fastconvlstm

project = html_title = "fastconvlstm"
release = fastconvlstm.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["*.md", "docs/*.md", "docs/*.rst"]
root_doc = "README"

myst_heading_anchors = 4
default_role = "code"
autodoc_default_options = {"members": True, "inherited-members": "Module,tuple,BaseException"}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
html_show_sourcelink = False


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """Lists the pages of the README's last table in its order, and then any others."""
    if name == root_doc:
        listed = re.findall(r"\]\(([\w/-]+)\.md\)", source[0].partition("## Documentation")[2])
        pages = dict.fromkeys([*listed, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```\n"])


def escape_stars(app: Any, kind: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """In a docstring's shape such as (B, C, *size), the star does not start italics."""
    for index, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[index] = re.sub(r"(`+.*?`+)|\*(?=\w)", lambda match: match[1] or r"\*", line)


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", escape_stars, priority=0)
    app.connect("source-read", add_navigation)
