"""Functions of Hermitian matrices, with first and second derivatives that are exact at ties.

In the basis of the eigenvectors of `a`, which is held fixed, Daleckii and Krein's expansion is

    f(a + e)[i, j] = f(w[i]) 1[i, j] + f[i, j] e[i, j] + sum(f[i, k, j] e[i, k] e[k, j] for k) + ...

with the divided differences of `f` over the eigenvalues. Under a derivative, these three terms are computed
with e = a - stop_gradient(a), and the transforms differentiate them as they would any polynomial.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import BackendKind, multiply_tangent, operand
from pullback.linalg.algebra import column, eps, hermitian, largest, row
from pullback.linalg.arguments import ArrayLike, as_lower, checked
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.eigen import hermitian_spectrum
from pullback.linalg.primitives import family
from pullback.linalg.ties import gaps, masked_reciprocal, resolution

_function = rule_op("funm", 2, 1, 2, 1, 1, 1)  # (a, w, v, f(w), f'(w), f''(w))
_remainder = rule_op("funm_remainder", 2)  # (e, order): zero, as are its derivatives below that order


def _divided(quotient: Tensor, limit: Tensor, noise: Tensor, tied: Tensor) -> tuple[Tensor, Tensor]:
    """A difference `quotient`, or its `limit` wherever that is within the quotient's `noise`; and where."""
    close = tied | (abs(quotient - limit) <= noise)
    return pb.where(close, limit, quotient), close


@_function.def_decomposition
def _expansion(a: Tensor, w: Tensor, v: Tensor, f: Tensor, slope: Tensor, bend: Tensor) -> Tensor:
    gap, scale = gaps(w), column(largest(w))
    tied = abs(gap) <= resolution(w) * scale
    over = masked_reciprocal(gap, tied)
    error = 4 * eps(w) * (abs(f) + abs(multiply_tangent(w, slope))).detach()
    noise = (row(error) + column(error)) * abs(over)
    noise = pb.where(pb.isfinite(noise), noise, 0)
    quotient = gaps(f) * over
    correction = gap * gaps(bend) / 12  # Euler and Maclaurin's, to the trapezoid rule for the mean slope
    limit = 0.5 * (row(slope) + column(slope)) - pb.where(pb.isfinite(correction), correction, 0)
    first, _ = _divided(quotient, limit, noise, tied)
    limit = column(bend) / 3 + row(bend) / 6
    second, close = _divided((quotient - column(slope)) * over, limit, noise * abs(over), tied)  # f[i, i, j]

    # f[i, k, j] is (f[k, j] - f[i, k]) / (w[j] - w[i]) for a distant pair, and for a close one the mean of
    # f[i, i, k] and f[j, j, k]. Either way the sum over k is made of matrix products.
    close = close & close.mT
    close = (
        tied | (close & (abs(gap) <= eps(w) ** 0.25 * scale)) | pb.all(close, axis=(-2, -1), keepdims=True)
    )
    e = v.mH @ hermitian(a - a.detach()) @ v
    linear = multiply_tangent(e, first)
    near = multiply_tangent(e, second) @ e + e @ multiply_tangent(e, second.mT)
    quadratic = pb.where(close, 0.5 * near, (e @ linear - linear @ e) * over)
    return (v * row(f) + v @ (linear + quadratic + _remainder(e, order=3))) @ v.mH


@_remainder.def_jvp
def _remainder_jvp(tangents: Tangents, y: Tensor, e: Tensor, *, order: int) -> Tensor:
    if order == 1:
        raise pb.MissingRuleError(
            "funm_hermitian, sqrtm, logm and inv_sqrtm have two derivatives in the matrix, not three; for "
            "more, build the function from eigh, which is exact away from ties, or use expm"
        )
    return pb.multiply(tangents[0], _remainder(e, order=order - 1))


_remainder.def_decomposition(lambda e, *, order: pb.zeros_like(e))
_function.def_infer(lambda a, w, v, f, *_: a.with_dtype(np.promote_types(a.dtype, f.dtype)))
for _backend in BackendKind:
    family.decompose(_function, _backend, lambda a, w, v, f, *_: (v * row(f)) @ v.mH)


def _apply(name: str, a: Tensor, f: Callable[[Tensor], Any], w: Tensor, v: Tensor) -> Tensor:
    def values(x: Tensor) -> Tensor:
        y = operand(f(x))
        if y.shape != x.shape:
            raise pb.ShapeError(f"{name}: f must act on each element; it turned {x.spec} into {y.spec}")
        return y if y.dtype.kind in "fc" else y.astype(x.dtype)

    def with_slope(x: Tensor) -> Any:
        return pb.jvp(values, (x,), (pb.ones_like(x),))

    (y, slope), (_, bend) = pb.jvp(with_slope, (w,), (pb.ones_like(w),))
    return _function(a, w, v, y, slope, bend)


def _of_positive(name: str, a: ArrayLike, UPLO: str, f: Callable[[Tensor], Tensor], definite: bool) -> Tensor:
    a = as_lower(name, a, UPLO)
    w, v = hermitian_spectrum(name, a.detach())
    outside = w <= 0 if definite else w < -resolution(w) * largest(w)
    problem = (
        f"is not positive {'' if definite else 'semi'}definite; use funm_hermitian with a function that fits"
    )
    return _apply(name, a, f, checked(pb.maximum(w, 0), pb.any(outside, axis=-1), name, problem), v)


@public
def funm_hermitian(a: ArrayLike, f: Callable[[Tensor], Any], *, UPLO: str = "L") -> Tensor:
    """`f` of the Hermitian matrix in triangle `UPLO` of `a`.

    `f` acts on each element of a real tensor, with pullback's ops, and may return complex values.
    Derivatives also reach the tensors that it closes over.
    """
    a = as_lower("funm_hermitian", a, UPLO)
    return _apply("funm_hermitian", a, f, *hermitian_spectrum("funm_hermitian", a.detach()))


@public
def sqrtm(a: ArrayLike, *, UPLO: str = "L") -> Tensor:
    """The square root of a Hermitian positive semidefinite matrix, with derivatives at constant rank."""

    def root(w: Tensor) -> Tensor:
        return pb.sqrt(pb.where(w <= resolution(w) * largest(w), w.detach(), w))

    return _of_positive("sqrtm", a, UPLO, root, definite=False)


@public
def inv_sqrtm(a: ArrayLike, *, UPLO: str = "L") -> Tensor:
    """The inverse square root of a Hermitian positive definite matrix."""
    return _of_positive("inv_sqrtm", a, UPLO, pb.rsqrt, definite=True)


@public
def logm(a: ArrayLike, *, UPLO: str = "L") -> Tensor:
    """The logarithm of a Hermitian positive definite matrix."""
    return _of_positive("logm", a, UPLO, pb.log, definite=True)
