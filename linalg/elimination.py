"""LU with partial or full pivoting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import real_of
from pullback.linalg import primitives
from pullback.linalg.algebra import column, indices, offsets, row, take_columns, take_rows
from pullback.linalg.arguments import ArrayLike, matrices
from pullback.linalg.declarations import Tangents, public
from pullback.linalg.replays import replayed
from pullback.linalg.solvers import substitute


class FullPivLUResult(NamedTuple):
    lu: Tensor
    rows: Tensor
    columns: Tensor


def _lu_tangent(packed: Tensor, da: Tensor) -> Tensor:
    """The tangent of the packed factors of a matrix that needs no pivoting, from da = dl u + l du."""
    m, n = packed.shape[-2:]
    k = min(m, n)
    top = packed[..., :k, :]
    square = top[..., :k]
    # With a 1 for each zero pivot, the part of the factors that comes before it still gets its derivative.
    square = square + ((offsets(square) == 0) & (square == 0))
    spread = substitute(square, da[..., :k, :], lower=True, unit=True)
    mixing = pb.tril(substitute(square, spread[..., :k], lower=False, left=False), -1)  # inv(l) dl
    dl, du = mixing + pb.tril(square, -1) @ mixing, pb.triu(spread - mixing @ pb.triu(top))
    if m < n:
        return pb.concat([dl + du[..., :k], du[..., k:]], axis=-1)
    if m == n:
        return dl + du
    below = substitute(square, da[..., k:, :] - packed[..., k:, :] @ du, lower=False, left=False)
    return pb.concat([dl + du, below], axis=-2)


@primitives.lu.def_jvp
def _lu_jvp(tangents: Tangents, results: Sequence[Tensor], a: Tensor) -> Tangents:
    packed, _, rows, _ = results
    return _lu_tangent(packed, take_rows(tangents[0], rows)), None, None, None


@primitives.full_pivot_lu.def_jvp
def _full_pivot_lu_jvp(tangents: Tangents, results: Sequence[Tensor], a: Tensor) -> Tangents:
    packed, rows, columns = results
    return _lu_tangent(packed, take_columns(take_rows(tangents[0], rows), columns)), None, None


@replayed
@public
def lu_factor(a: ArrayLike) -> tuple[Tensor, Tensor]:
    """`(lu, pivots)` for `lu_solve`: both factors in one matrix, and the row that each step swapped in."""
    packed, pivots, _, _ = primitives.lu(matrices("lu_factor", a))
    return packed, pivots


@replayed
@public
def lu(a: ArrayLike, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Tensor, ...]:
    """`(p, l, u)` with `a = p @ l @ u`; `(p @ l, u)` with `permute_l`. With `p_indices`, `a = l[p] @ u`."""
    packed, _, rows, _ = primitives.lu(matrices("lu", a))
    k = min(packed.shape[-2:])
    side = offsets(packed[..., :k])
    lower, upper = pb.where(side < 0, packed[..., :k], side == 0), pb.triu(packed[..., :k, :])
    if permute_l or p_indices:
        order = pb.argsort(rows, axis=-1)
        return (take_rows(lower, order), upper) if permute_l else (order, lower, upper)
    return (column(indices(rows, rows.shape[-1])) == row(rows)).astype(real_of(packed.dtype)), lower, upper


@public
def full_piv_lu(a: ArrayLike) -> FullPivLUResult:
    """LU with full pivoting, which reveals the rank: `lu` packs the factors of `a[rows][:, columns]`."""
    return FullPivLUResult(*primitives.full_pivot_lu(matrices("full_piv_lu", a)))
