"""Banded systems, stored by diagonals as in SciPy: `ab[upper + i - j, j]` is `a[i, j]`."""

from __future__ import annotations

from collections.abc import Sequence, Sized

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, add_tangents
from pullback.linalg import primitives
from pullback.linalg.algebra import column
from pullback.linalg.arguments import ArrayLike, as_int, checked, inexact, matrices
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.solvers import batch_as_columns, broadcast_solve

_solve = rule_op("solve_banded")  # (ab, b, lower)


def _shifted(x: Tensor, by: int) -> Tensor:
    """Row i of the result is row `i + by` of `x`, or zero if there is none."""
    count = min(abs(by), x.shape[-2])
    blank = pb.zeros_like(x[..., :count, :])
    parts = [x[..., count:, :], blank] if by >= 0 else [blank, x[..., : x.shape[-2] - count, :]]
    return pb.concat(parts, axis=-2)


def _diagonals(ab: Tensor) -> list[Tensor]:
    return [column(diagonal) for diagonal in pb.unstack(ab, axis=-2)]


@_solve.def_decomposition
def _solve_value(ab: Tensor, b: Tensor, *, lower: int) -> Tensor:
    if not b.size:
        return b
    x, info = primitives.banded_solve(ab, b, lower=lower)
    problem = (
        "is singular, or has a pivot whose reciprocal is out of range; scale it, or use pb.on_error('nan')"
    )
    return checked(x, info != 0, "solve_banded", problem)


@_solve.def_jvp
def _solve_jvp(tangents: Tangents, x: Tensor, ab: Tensor, b: Tensor, *, lower: int) -> Tensor:
    dab, db = tangents
    if dab is not None:  # a x = b, so a dx = db - da x
        upper = ab.shape[-2] - 1 - lower
        db = add_tangents(db, *(-_shifted(part * x, upper - d) for d, part in enumerate(_diagonals(dab))))
    return _solve(ab, db, lower=lower)


@_solve.def_transpose(1)
def _solve_transpose(ct: Tensor, ab: Tensor, b: Spec, *, lower: int) -> Tensor:
    adjoint = [_shifted(part.conj(), d - lower)[..., 0] for d, part in enumerate(reversed(_diagonals(ab)))]
    return _solve(pb.stack(adjoint, axis=-2), ct, lower=ab.shape[-2] - 1 - lower)


_solve.def_infer(lambda ab, b, *, lower: b)
batch_as_columns(_solve)


@public
def solve_banded(l_and_u: Sequence[int], ab: ArrayLike, b: ArrayLike) -> Tensor:
    """Solve a system with `l` diagonals below the main one and `u` above, where `ab[u + i - j, j] = a[i, j]`.

    It pivots by rows. `b` is as in `solve`, and batches broadcast.
    """
    name = "solve_banded"
    if not isinstance(l_and_u, Sized) or len(l_and_u) != 2:
        raise pb.ArgumentError(f"{name}: l_and_u must be a pair of integers, as in (1, 1); got {l_and_u!r}")
    lower, upper = (as_int(name, "a count of diagonals", count, 0) for count in l_and_u)
    ab, b = inexact(name, ab, b)
    if matrices(name, ab).shape[-2] != lower + upper + 1:
        raise pb.ShapeError(f"{name}: ab must have l + u + 1 = {lower + upper + 1} rows; got {ab.spec}")
    return broadcast_solve(name, ab, b, lambda y: _solve(ab, y, lower=lower), rows=ab.shape[-1])
