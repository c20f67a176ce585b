"""The core can be read in one order: no module names a later one, even for its types."""

import ast
import graphlib
from pathlib import Path

import pullback.core


def test_the_modules_of_the_core_form_no_circle():
    imports = {}
    for path in Path(pullback.core.__file__).parent.glob("*.py"):
        named = [
            node.module for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.ImportFrom
        ]
        imports[path.stem] = {name.split(".")[2] for name in named if name.startswith("pullback.core.")}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("memory") < order.index("tensor") < order.index("primitive") < order.index("engine")
