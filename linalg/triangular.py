"""Factorizations into triangular matrices: Cholesky, and LU with partial or full pivoting."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import BackendKind, real_of
from pullback.linalg import primitives
from pullback.linalg.common import (
    ArrayLike,
    Tangents,
    checked,
    column,
    hermitian,
    indices,
    matrices,
    offsets,
    public,
    row,
    rule_op,
    take_columns,
    take_rows,
)
from pullback.linalg.solvers import substitute

_cholesky = rule_op("cholesky", 2)
_slope = rule_op(
    "cholesky_slope", 2, 2
)  # (l, x): the tangent of l if a has tangent x, or the adjoint of that
_LARGEST_UNSPLIT = {
    BackendKind.CPU: 96,
    BackendKind.CUDA: 1024,
}  # below this, more calls cost more than flops


class FullPivLUResult(NamedTuple):
    lu: Tensor
    rows: Tensor
    columns: Tensor


@_cholesky.def_decomposition
def _cholesky_value(a: Tensor, *, name: str) -> Tensor:
    lower, info = primitives.cholesky(a)
    return checked(lower, info != 0, name, "is not positive definite; add to its diagonal, or use eigh")


def _cholesky_tangent(unsplit: int, lower: Tensor, da: Tensor) -> Tensor:
    """dl = l phi(inv(l) da inv(l)^H), where phi keeps the lower triangle and halves the diagonal.

    That takes 4 n^3 flops. Following the block factorization instead brings it towards 2 n^3 / 3.
    """
    n = lower.shape[-1]
    if n <= unsplit:
        inner = substitute(lower, hermitian(da), lower=True)
        inner, side = substitute(lower, inner, lower=True, left=False, adjoint=True), offsets(da)
        return lower @ pb.where(side < 0, inner, pb.where(side == 0, 0.5 * inner.real, 0))
    h = n // 2
    l11, l21 = lower[..., :h, :h], lower[..., h:, :h]
    d11 = _cholesky_tangent(unsplit, l11, da[..., :h, :h])
    d21 = substitute(l11, da[..., h:, :h] - l21 @ d11.mH, lower=True, left=False, adjoint=True)
    update = d21 @ l21.mH
    d22 = _cholesky_tangent(unsplit, lower[..., h:, h:], da[..., h:, h:] - update - update.mH)
    top = pb.concat([d11, pb.zeros_like(d21.mT)], axis=-1)
    return pb.concat([top, pb.concat([d21, d22], axis=-1)], axis=-2)


def _slope_value(unsplit: int, lower: Tensor, x: Tensor, *, adjoint: bool) -> Tensor:
    push = partial(_cholesky_tangent, unsplit, lower)
    result: Tensor = pb.vjp(push, pb.zeros_like(lower))[1](x)[0] if adjoint else push(x)
    return result


_cholesky.def_jvp(lambda tangents, lower, a, *, name: _slope(lower, tangents[0], adjoint=False))
_slope.def_infer(lambda lower, x, *, adjoint: x)
_slope.def_transpose(1)(lambda ct, lower, x, *, adjoint: _slope(lower, ct, adjoint=not adjoint))
_slope.def_decomposition(partial(_slope_value, max(_LARGEST_UNSPLIT.values())))
for _backend, _size in _LARGEST_UNSPLIT.items():
    primitives.family.decompose(_slope, _backend, partial(_slope_value, _size))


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


def _cholesky_of(name: str, a: ArrayLike, upper: bool) -> Tensor:
    a = matrices(name, a, square=True)
    return _cholesky(a.mT, name=name).mT if upper else _cholesky(a, name=name)


@public
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The lower `l` with `a = l @ l.mH`, or with `upper` its adjoint. Only that triangle of `a` is used."""
    return _cholesky_of("cholesky", a, upper)


@public
def cho_factor(a: ArrayLike, lower: bool = False) -> tuple[Tensor, bool]:
    """`(c, lower)` for `cho_solve`, where `c` is the upper or `lower` Cholesky factor."""
    return _cholesky_of("cho_factor", a, not lower), lower


@public
def lu_factor(a: ArrayLike) -> tuple[Tensor, Tensor]:
    """`(lu, pivots)` for `lu_solve`: both factors in one matrix, and the row that each step swapped in."""
    packed, pivots, _, _ = primitives.lu(matrices("lu_factor", a))
    return packed, pivots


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
