"""Cholesky's factorization of positive definite matrices."""

from __future__ import annotations

from functools import partial

import pullback as pb
from pullback import Tensor
from pullback.extend import BackendKind
from pullback.linalg import primitives
from pullback.linalg.algebra import hermitian, offsets
from pullback.linalg.arguments import ArrayLike, checked, matrices
from pullback.linalg.declarations import public, rule_op
from pullback.linalg.replays import replayed
from pullback.linalg.solvers import substitute

_cholesky = rule_op("cholesky", 2)

# (l, x): the tangent of l if a has tangent x, or the adjoint of that.
_slope = rule_op("cholesky_slope", 2, 2)

# Below these sizes, more calls cost more than the flops that they save.
_LARGEST_UNSPLIT = {BackendKind.CPU: 96, BackendKind.CUDA: 1024}


@_cholesky.def_decomposition
def _cholesky_value(a: Tensor, *, name: str) -> Tensor:
    lower, info = primitives.cholesky(a)
    return checked(lower, info != 0, name, "is not positive definite; add to its diagonal, or use eigh")


def _cholesky_tangent(unsplit: int, lower: Tensor, da: Tensor) -> Tensor:
    """dl = l phi(inv(l) da inv(l)^H), where phi keeps the lower triangle and halves the diagonal.

    For da = dl l^H + l dl^H gives inv(l) da inv(l)^H = x + x^H, where x = inv(l) dl is lower triangular.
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


def cholesky_of(name: str, a: ArrayLike, upper: bool) -> Tensor:
    """`cholesky` for the function `name`."""
    a = matrices(name, a, square=True)
    return _cholesky(a.mT, name=name).mT if upper else _cholesky(a, name=name)


@replayed
@public
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The lower `l` with `a = l @ l.mH`, or with `upper` its adjoint. Only that triangle of `a` is used."""
    return cholesky_of("cholesky", a, upper)


@public
def cho_factor(a: ArrayLike, lower: bool = False) -> tuple[Tensor, bool]:
    """`(c, lower)` for `cho_solve`, where `c` is the upper or `lower` Cholesky factor."""
    return cholesky_of("cho_factor", a, not lower), lower
