"""Sphinx's settings for the manual."""

project = "pullback"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
default_role = "code"  # docstrings quote code as Markdown does
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_typehints = "none"
