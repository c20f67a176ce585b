"""The QR and RQ factorizations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, overload

import pullback as pb
from pullback import Tensor
from pullback.extend import is_complex
from pullback.linalg import primitives
from pullback.linalg.algebra import (
    column,
    diagonal_of,
    identity,
    largest,
    nonzero,
    offsets,
    row,
    take_columns,
)
from pullback.linalg.arguments import ArrayLike, check_option, matrices
from pullback.linalg.declarations import Tangents, public
from pullback.linalg.least_squares import pinv
from pullback.linalg.primitives import Vectors
from pullback.linalg.replays import direct, replayed, trying
from pullback.linalg.solvers import substitute
from pullback.linalg.ties import resolution

_WithQ: TypeAlias = Literal["reduced", "economic", "complete", "full"]
_Factors: TypeAlias = Tensor | tuple[Tensor, ...]

_VECTORS: dict[str, Vectors] = {
    "reduced": "reduced",
    "economic": "reduced",
    "complete": "complete",
    "full": "complete",
    "r": "none",
}


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class PivotedQRResult(NamedTuple):
    Q: Tensor
    R: Tensor
    P: Tensor


class RQResult(NamedTuple):
    R: Tensor
    Q: Tensor


def _rotation(c: Tensor) -> Tensor:
    """The skew-Hermitian matrix whose difference from `c` is upper triangular with a real diagonal."""
    side = offsets(c)
    half = pb.where(side < 0, c, pb.where(side == 0, 0.5 * c, 0) if is_complex(c.dtype) else 0)
    return half - half.mH


def _reduced_tangents(q: Tensor, r: Tensor, da: Tensor) -> tuple[Tensor, Tensor]:
    """From da = dq r + q dr, where q^H dq is skew-Hermitian and dr is upper triangular.

    The pivot of a column that depends on earlier ones is raised, to keep everything finite. The earlier
    columns of `q`, and rows of `r`, do not feel that.
    """
    m, k = q.shape[-2:]
    if not k:
        return pb.zeros_like(q), pb.zeros_like(r)
    square = r[..., :k]
    sizes = largest(square, -2)
    dependent = abs(row(diagonal_of(square.detach()))) <= resolution(sizes) * sizes
    raised = pb.where(dependent & (offsets(square) == 0), nonzero(largest(sizes)), pb.triu(square))
    spread = substitute(raised, da[..., :k], lower=False, left=False)
    within = q.mH @ spread
    rotation = _rotation(within)
    if m > k:
        excess = rotation - within
        dq, dr = spread + q @ excess, rotation @ (raised - r) - excess @ raised
    else:
        dq, dr = q @ rotation, q.mH @ da - rotation @ r
    # Below a raised pivot, `dr` keeps what `q` cannot follow, so that the product q r stays right.
    free = pb.concat([dependent, pb.ones_like(r[..., :1, k:], dtype=pb.bool)], axis=-1)
    return dq, pb.where(free | (offsets(r) >= 0), dr, 0)


def _complement_tangent(q: Tensor, dq1: Tensor) -> Tensor:
    """The tangent of the columns q2 that complete the leading ones, q1.

    Orthogonality fixes all but their rotation among themselves. That follows from the Householder form:
    with e the identity, q2 = e2 + (q1 - e1) z^H and z = q21 inv(q11 - e11).
    """
    k = dq1.shape[-1]
    q1, q2 = q[..., :k], q[..., k:]
    inverse = pinv(q1[..., :k, :] - identity(q1))  # singular where a reflection was skipped
    z = q1[..., k:, :] @ inverse
    dz = (dq1[..., k:, :] - z @ dq1[..., :k, :]) @ inverse
    leak = q2.mH @ dq1
    rotation = leak @ z.mH - (dz @ q2[..., :k, :]).mH
    return q2 @ (0.5 * (rotation - rotation.mH)) - q1 @ leak.mH


def _qr_tangents(q: Tensor, r: Tensor, da: Tensor) -> tuple[Tensor, Tensor]:
    k = min(da.shape[-2:])
    if q.shape[-1] == k:
        return _reduced_tangents(q, r, da)
    dq, dr = _reduced_tangents(q[..., :k], r[..., :k, :], da)
    return pb.concat([dq, _complement_tangent(q, dq)], axis=-1), pb.concat(
        [dr, pb.zeros_like(r[..., k:, :])], axis=-2
    )


@primitives.qr.def_jvp
def _qr_jvp(tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, vectors: str) -> Tangents:
    q, r = primitives.qr(a, vectors="reduced") if vectors == "none" else results
    return _qr_tangents(q, r, tangents[0])[vectors == "none" :]


@primitives.pivoted_qr.def_jvp
def _pivoted_qr_jvp(tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, vectors: str) -> Tangents:
    q, r, order = primitives.pivoted_qr(a, vectors="reduced") if vectors == "none" else results
    return *_qr_tangents(q, r, take_columns(tangents[0], order))[vectors == "none" :], None


def _with_positive_diagonal(results: Sequence[Tensor], vectors: Vectors) -> tuple[Tensor, ...]:
    """The results of a QR primitive, with the signs that leave no negative entry on the diagonal of `r`."""
    at = int(vectors != "none")
    r = results[at]
    flipped = pb.any((offsets(r) == 0) & (r.real < 0), axis=-1)
    q = [pb.where(row(flipped), -x, x) for x in results[:at]]
    return *q, pb.where(column(flipped), 0 - r, r), *results[at + 1 :]


_direct_qr = direct("reduced_qr", QRResult)


def _plain_qr(a: ArrayLike, /, mode: object = "reduced", *more: object, **options: object) -> object:
    return _direct_qr(a) if isinstance(mode, str) and mode == "reduced" and not (more or options) else None


@overload
def qr(
    a: ArrayLike, mode: Literal["r"], *, pivoting: Literal[False] = ..., positive: bool = ...
) -> Tensor: ...
@overload
def qr(
    a: ArrayLike, mode: _WithQ = ..., *, pivoting: Literal[False] = ..., positive: bool = ...
) -> QRResult: ...
@overload
def qr(
    a: ArrayLike, mode: _WithQ = ..., *, pivoting: Literal[True], positive: bool = ...
) -> PivotedQRResult: ...
@overload
def qr(a: ArrayLike, mode: str = ..., *, pivoting: bool = ..., positive: bool = ...) -> _Factors: ...
@trying(_plain_qr)
@replayed
@public
def qr(a: ArrayLike, mode: str = "reduced", *, pivoting: bool = False, positive: bool = False) -> _Factors:
    """`(Q, R)` with `a = Q @ R`. `Q` is square if `mode` is "complete", and left out if it is "r".

    With `pivoting`, the diagonal of `R` decreases and reveals the rank, and one more result `P` has the
    order of the columns: `a[:, P] = Q @ R`. With `positive`, that diagonal is not negative, which makes the
    factors of independent columns unique and continuous.
    """
    check_option("qr", "mode", mode, _VECTORS)
    op = primitives.pivoted_qr if pivoting else primitives.qr
    results = op(matrices("qr", a), vectors=_VECTORS[mode])
    if positive:
        results = _with_positive_diagonal(results, _VECTORS[mode])
    if mode == "r":
        return results if pivoting else results[0]
    return PivotedQRResult(*results) if pivoting else QRResult(*results)


@public
def rq(a: ArrayLike, mode: str = "full", *, positive: bool = False) -> RQResult | Tensor:
    """`(R, Q)` with `a = R @ Q`, where `Q` has orthonormal rows and `R` is zero below its last diagonal.

    As in SciPy, `Q` is square unless `mode` is "economic" or "reduced", and "r" gives `R` alone.
    `positive` is as in `qr`.
    """
    check_option("rq", "mode", mode, _VECTORS)
    mirrored = pb.flip(matrices("rq", a), axis=(-2, -1)).mH
    factors = qr(mirrored, "full" if mode == "r" else mode, positive=positive)
    q, r = (pb.flip(x.mH, axis=(-2, -1)) for x in factors)
    return r if mode == "r" else RQResult(r, q)
