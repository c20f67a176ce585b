"""Determinants. `det` is a polynomial, and its first two derivatives are computed as one, at any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, add_tangents, is_complex, multiply_tangent
from pullback.linalg import primitives
from pullback.linalg.algebra import (
    column,
    diagonal_of,
    identity,
    indices,
    nonzero,
    offsets,
    row,
    take_columns,
    take_rows,
    times_power_of_two,
)
from pullback.linalg.arguments import ArrayLike, matrices
from pullback.linalg.declarations import Tangents, multi_rule_op, public, rule_op
from pullback.linalg.replays import replayed
from pullback.linalg.solvers import inverse, solver, substitute

_det = rule_op("det", 2, 2, 1, 1, 0)  # (a, *lu(a)), as are the next two
_slogdet = multi_rule_op("slogdet", 2, 2, 1, 1, 0)
_adjugate = rule_op("adjugate", 2, 2, 1, 1, 0)
_adjugate_slope = rule_op("adjugate_slope", 2, 2)  # (a, e): the derivative of the adjugate along e

_RUN = 1024  # mantissas, each within a factor of sqrt(2) of 1, whose product is surely in range
_ALWAYS_FULL_PIVOTING = 32  # up to this size it costs less than a branch, for which CUDA would have to wait


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Product(NamedTuple):
    """A product that stays in range, and from which factors can be taken out again even if they are zero."""

    mantissa: Tensor
    exponent: Tensor
    zeros: Tensor

    @classmethod
    def factors(cls, x: Tensor) -> Product:
        """Each element of `x` by itself."""
        wide = nonzero(x).astype(np.promote_types(x.dtype, np.float64))
        exponent = pb.round(pb.log2(pb.where(pb.isfinite(wide), abs(wide), 1)))
        return cls(times_power_of_two(wide, -exponent), exponent, (x == 0).astype(pb.int64))

    def total(self) -> Product:
        """The product along the last axis, which is kept."""
        parts = [
            self.mantissa[..., start : start + _RUN] for start in range(0, self.mantissa.shape[-1], _RUN)
        ]
        exponent, zeros = (pb.sum(x, axis=-1, keepdims=True) for x in (self.exponent, self.zeros))
        if len(parts) < 2:
            return Product(pb.prod(self.mantissa, axis=-1, keepdims=True), exponent, zeros)
        runs = Product.factors(pb.stack([pb.prod(part, axis=-1) for part in parts], axis=-1)).total()
        return Product(runs.mantissa, exponent + runs.exponent, zeros)

    def without(self, other: Product) -> Product:
        return Product(
            self.mantissa / other.mantissa, self.exponent - other.exponent, self.zeros - other.zeros
        )

    def all_but_one(self) -> Product:
        """For each factor along the last axis, the product of the others."""
        return self.total().without(self)

    def all_but_two(self) -> Product:
        """The same for each pair of factors, as a matrix whose diagonal means nothing."""
        return Product(*map(column, self.all_but_one())).without(Product(*map(row, self)))

    def value(self, like: Tensor) -> Tensor:
        size = times_power_of_two(self.mantissa, pb.clip(self.exponent, -2040, 2040))
        return pb.where((self.zeros > 0) & pb.isfinite(self.mantissa), 0, size).astype(like.dtype)


def _sign_of(flips: Tensor, axis: int | tuple[int, ...], like: Tensor) -> Tensor:
    return (1 - 2 * (pb.sum(flips, axis=axis) & 1)).astype(like.dtype)


def _swap_sign(pivots: Tensor, like: Tensor) -> Tensor:
    return _sign_of(pivots != indices(pivots, pivots.shape[-1]), -1, like)


def permutation_sign(order: Tensor, like: Tensor) -> Tensor:
    """1 or -1, in the dtype of `like`."""
    inverted = column(order) > row(order)
    return _sign_of(inverted & (offsets(inverted) > 0), (-2, -1), like)


def _balanced(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(left, d, right, sign)` with left a right = diag(d), where det(left right) = sign is 1 or -1.

    Full pivoting puts all that is small into `d`, and so leaves `left` and `right` well conditioned.
    """
    packed, rows, columns = primitives.full_pivot_lu(a)
    d, eye = diagonal_of(packed), identity(a)
    left = substitute(packed, take_rows(eye, rows), lower=True, unit=True)
    right = substitute(
        packed / column(nonzero(d)), take_columns(eye, columns), lower=False, left=False, unit=True
    )
    return left, d, right, column(column(permutation_sign(rows, a) * permutation_sign(columns, a)))


@_det.def_decomposition
def _det_value(a: Tensor, packed: Tensor, pivots: Tensor, *_: Tensor) -> Tensor:
    product = Product.factors(diagonal_of(packed)).total().value(a)
    return product.reshape(a.shape[:-2]) * _swap_sign(pivots, a) + 0.0  # a singular matrix gives +0


def _adjugate_at_any_rank(a: Tensor) -> Tensor:
    left, d, right, sign = _balanced(a)
    return (right * (sign * row(Product.factors(d).all_but_one().value(a)))) @ left


@_adjugate.def_decomposition
def _adjugate_value(a: Tensor, packed: Tensor, pivots: Tensor, permutation: Tensor, info: Tensor) -> Tensor:
    """det(a) inv(a). From one factorization, the error of a small pivot cancels between the two."""
    if a.shape[-1] <= _ALWAYS_FULL_PIVOTING:
        return _adjugate_at_any_rank(a)
    inverted = primitives.lu_solve(packed, permutation, identity(a), adjoint=False)
    mantissa, exponent, zeros = map(column, Product.factors(diagonal_of(packed)).total())
    scaled = Product(mantissa * column(column(_swap_sign(pivots, a))) * inverted, exponent, zeros)
    regular = pb.all(info == 0) & pb.all(pb.isfinite(inverted))
    adjugate: Tensor = pb.cond(regular, lambda: scaled.value(a), lambda: _adjugate_at_any_rank(a))
    return adjugate


@_adjugate_slope.def_decomposition
def _adjugate_slope_value(a: Tensor, e: Tensor) -> Tensor:
    """At a diagonal matrix, every term is an entry of `e` times the product of all pivots but two."""
    left, d, right, sign = _balanced(a)
    on_diagonal = offsets(a) == 0
    minors = pb.where(on_diagonal, 0, Product.factors(d).all_but_two().value(a))
    moved = left @ e @ right
    inner = pb.where(on_diagonal, minors @ column(diagonal_of(moved)), -minors * moved)
    return right @ (sign * inner) @ left


@_adjugate_slope.def_jvp
def _adjugate_slope_jvp(tangents: Tangents, slope: Tensor, a: Tensor, e: Tensor) -> Tensor | None:
    """At an invertible a, the slope is det(a) (trace(inv(a) e) inv(a) - inv(a) e inv(a))."""

    def through_inverse(x: Tensor) -> Tensor:
        inverted = inverse(x, "det, in its third derivative")
        moved = inverted @ e
        return column(column(det(x))) * (
            column(column(pb.sum(diagonal_of(moved), axis=-1))) * inverted - moved @ inverted
        )

    da, de = tangents
    bend = None if da is None else pb.jvp(through_inverse, (a,), (da,))[1]
    return add_tangents(bend, None if de is None else _adjugate_slope(a, de))


@_adjugate_slope.def_transpose(1)
def _adjugate_slope_transpose(ct: Tensor, a: Tensor, e: Spec) -> Tensor:
    return _adjugate_slope(a, ct.mH).mH  # second derivatives are symmetric


def _written_cofactors(a: Tensor) -> Tensor:
    """Of matrices with two or three rows. Each is exact for entries that differ from `a`'s by rounding."""
    size, wide = a.shape[-1], a.astype(np.promote_types(a.dtype, np.float64))

    def cofactor(i: int, j: int) -> Tensor:
        def at(down: int, across: int) -> Tensor:
            return wide[..., (i + down) % size, (j + across) % size]

        return (-1) ** (i + j) * at(1, 1) if size == 2 else at(1, 1) * at(2, 2) - at(1, 2) * at(2, 1)

    rows = [pb.stack([cofactor(i, j) for j in range(size)], axis=-1) for i in range(size)]
    return pb.stack(rows, axis=-2).astype(a.dtype)


@_det.def_jvp
def _det_jvp(tangents: Tangents, _: Tensor, a: Tensor, *factors: Tensor) -> Tensor:
    """Expanding by cofactors, d det = trace(adjugate(a) da)."""
    cofactors = _written_cofactors(a) if a.shape[-1] in (2, 3) else _adjugate(a, *factors).mT
    return pb.sum(multiply_tangent(tangents[0], cofactors), axis=(-2, -1))


_adjugate.def_jvp(lambda t, y, a, *_: _adjugate_slope(a, t[0]))


@_slogdet.def_decomposition
def _slogdet_value(a: Tensor, packed: Tensor, pivots: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    d = diagonal_of(packed)
    return pb.prod(pb.sign(d), axis=-1) * _swap_sign(pivots, a) + 0.0, pb.sum(pb.log(abs(d)), axis=-1)


@_slogdet.def_jvp
def _slogdet_jvp(tangents: Tangents, results: Sequence[Tensor], a: Tensor, *factors: Tensor) -> Tangents:
    """d log det = trace(inv(a) da), whose imaginary part turns the sign."""
    inverted = solver(a, None, factors)(identity(a))
    growth = pb.sum(multiply_tangent(tangents[0], inverted.mT), axis=(-2, -1))
    return (growth - growth.real) * results[0] if is_complex(a.dtype) else None, growth.real


@replayed
@public
def det(a: ArrayLike) -> Tensor:
    """The determinant of each matrix."""
    a = matrices("det", a, square=True)
    return _det(a, *primitives.lu(a.detach()))


@public
def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign, or phase, of the determinant, and the logarithm of its magnitude: 0 and -inf if singular."""
    a = matrices("slogdet", a, square=True)
    return SlogdetResult(*_slogdet(a, *primitives.lu(a.detach())))
