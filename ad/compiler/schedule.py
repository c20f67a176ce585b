"""The compiler's passes, in order."""

from __future__ import annotations

from pullback.compiler import rewrites  # noqa: F401  (importing it gives the ops their rewrites)
from pullback.compiler.layout import choose_layouts
from pullback.compiler.simplify import simplify
from pullback.core.engine import BackendKind
from pullback.core.program import Program


def schedule(
    program: Program, backend: BackendKind, scalars: frozenset[int] = frozenset(), *, fusing: bool = True
) -> Program:
    """An equal program of ops that `backend` has plans for, and of reshapes."""
    program = choose_layouts(simplify(program, backend), backend)
    if not fusing:
        return program
    from pullback.compiler.fuse import fuse

    return fuse(program, backend, scalars)
