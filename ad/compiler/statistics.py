"""What follows from a program's reductions. The fuser walks backwards, and so must be told beforehand."""

from __future__ import annotations

from pullback.core.program import Atom, Program
from pullback.core.spec import Shape
from pullback.ops import views
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction

VIEWS = (views.reshape, views.transpose, views.broadcast, views.slice_)


def statistics(program: Program) -> set[Atom]:
    """The results of reductions, and what follows from them element by element: likely one value a row."""
    found: set[Atom] = set()
    for op, inputs, (var, *_), _ in program.equations:
        follows = any(x in found and x.spec.size == var.spec.size for x in inputs)
        if isinstance(op, Reduction) or (follows and (isinstance(op, Elementwise) or op in VIEWS)):
            found.add(var)
    return found


def second_passes(program: Program) -> set[Atom]:
    """The reductions that wait for another along the same axes, as a variance waits for the mean."""
    found: set[Atom] = set()
    latest: dict[Atom, tuple[Shape, Shape]] = {}  # the shape and axes of the reduction that a value follows
    for op, inputs, (var, *_), params in program.equations:
        if isinstance(op, Reduction):
            latest[var] = inputs[0].spec.shape, params["axes"]
            found.update([var] * (latest.get(inputs[0]) == latest[var]))
        elif isinstance(op, Elementwise) or op in VIEWS:
            latest.update((var, latest[x]) for x in inputs if x in latest)
    return found
