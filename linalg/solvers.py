"""Square linear systems. One factorization serves a solution and all of its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    Failure,
    Primitive,
    Spec,
    add_tangents,
    as_axes,
    batch_all,
    broadcast_shapes,
    guard,
    is_integer,
    operand,
)
from pullback.linalg import primitives
from pullback.linalg.algebra import column, diagonal_of, identity, take_rows
from pullback.linalg.arguments import ArrayLike, as_int, check_option, checked, inexact, matrices
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.replays import replayed

_SINGULAR = "is singular; use lstsq or pinv, or pb.on_error('nan') to get NaN"

# (a, lu, permutation, info, b): inv(a) b, or inv(a)^H b. A singular `a` is an error of the op `name`, if any.
_solve = rule_op("solve")
_inv = rule_op("inv", 2)
_triangular = primitives.triangular_solve


def _as_columns(solve: Callable[[Tensor], Tensor], b: Tensor, axes: Sequence[int]) -> Tensor:
    """Apply `solve` with the batch `axes` of `b` moved among its columns, so that they share one matrix."""
    if not axes:
        return solve(b)
    last = tuple(range(b.ndim - len(axes), b.ndim))
    moved = pb.moveaxis(b, tuple(axes), last)
    rows = b.ndim - len(axes) - 1
    x = solve(moved.reshape((*moved.shape[:rows], math.prod(moved.shape[rows:]))))
    return pb.moveaxis(x.reshape(x.shape[:-1] + moved.shape[rows:]), last, tuple(axes))


def batch_as_columns(op: Primitive) -> None:
    """Give a solve, whose last operand is its right-hand side, a batching rule that shares one matrix."""

    @op.def_batch
    def batch(batched: Sequence[bool], *operands: Tensor, **params: bool | int | str | None) -> Tensor:
        *system, b = operands
        if any(batched[:-1]):
            return op(*batch_all(batched, operands), **params)
        if params.get("left", True):
            return _as_columns(lambda y: op(*system, y, **params), b, [0])
        return _as_columns(lambda y: op(*system, y.mT, **params).mT, b.mT, [0]).mT


def broadcast_solve(
    name: str, a: Tensor, b: Tensor, solve: Callable[[Tensor], Tensor], rows: int | None = None
) -> Tensor:
    """Apply `solve`, which takes matrices with the batch shape of `a`, to any `b` that NumPy would take.

    The system has as many `rows` as `a` has, unless `a` stores it otherwise.
    """
    if not b.ndim or b.shape[-min(b.ndim, 2)] != (a.shape[-2] if rows is None else rows):
        raise pb.ShapeError(
            f"{name}: b must be a vector or matrices with as many rows as a; got {a.spec} and {b.spec}. "
            "For a batch of vectors pass b[..., None]"
        )
    if b.ndim == 1:
        x = broadcast_solve(name, a, column(b), solve, rows)
        return x.reshape(x.shape[:-1])
    own = a.shape[:-2]
    if b.shape[:-2] == own:
        return solve(b)
    batch = broadcast_shapes(name, own, b.shape[:-2])
    shared = [i for i, size in enumerate((1,) * (len(batch) - len(own)) + own) if size != batch[i]]

    def solve_folded(y: Tensor) -> Tensor:
        x = solve(y.reshape(own + y.shape[-2:]))
        return x.reshape(y.shape[:-2] + x.shape[-2:])

    return _as_columns(solve_folded, pb.broadcast_to(b, batch + b.shape[-2:]), shared)


def substitute(
    a: Tensor, b: Tensor, *, lower: bool, left: bool = True, adjoint: bool = False, unit: bool = False
) -> Tensor:
    """`primitives.triangular_solve`, with defaults."""
    return _triangular(a, b, left=left, lower=lower, adjoint=adjoint, unit=unit)


@_triangular.def_jvp
def _triangular_jvp(tangents: Tangents, x: Tensor, a: Tensor, b: Tensor, **params: bool) -> Tensor:
    da, db = tangents
    if da is not None:  # t x = b, so t dx = db - dt x
        dt = pb.tril(da, -params["unit"]) if params["lower"] else pb.triu(da, +params["unit"])
        dt = dt.mH if params["adjoint"] else dt
        db = add_tangents(db, -(dt @ x if params["left"] else x @ dt))
    return _triangular(a, db, **params)


@_triangular.def_transpose(1)
def _triangular_transpose(ct: Tensor, a: Tensor, b: Spec, *, adjoint: bool, **params: bool) -> Tensor:
    return _triangular(a, ct, adjoint=not adjoint, **params)


@_solve.def_decomposition
def _solve_value(
    a: Tensor, lu: Tensor, permutation: Tensor, info: Tensor, b: Tensor, *, adjoint: bool, name: str | None
) -> Tensor:
    x = primitives.lu_solve(lu, permutation, b, adjoint=adjoint)
    return checked(x, info != 0, name, _SINGULAR) if name else x


@_solve.def_jvp
def _solve_jvp(tangents: Tangents, x: Tensor, *operands: Tensor, adjoint: bool, name: str | None) -> Tensor:
    da, *_, db = tangents
    if da is not None:  # a x = b, so a dx = db - da x
        db = add_tangents(db, (da.mH if adjoint else da) @ -x)
    return _solve(*operands[:-1], db, adjoint=adjoint, name=name)


@_solve.def_transpose(4)
def _solve_transpose(ct: Tensor, *operands: Tensor, adjoint: bool, name: str | None) -> Tensor:
    """The check goes before the solve, where it fuses with whatever made the cotangent."""
    ct = checked(ct, operands[3] != 0, name, _SINGULAR) if name else ct
    return _solve(*operands[:-1], ct, adjoint=not adjoint, name=None)


_solve.def_infer(lambda *operands, **_: operands[-1])
batch_as_columns(_solve)
batch_as_columns(_triangular)

_inv.def_decomposition(lambda a, *, name: solver(a, name)(identity(a)))
_inv.def_jvp(lambda tangents, x, a, *, name: -(x @ tangents[0] @ x))  # from a x = 1


def solver(a: Tensor, name: str | None, factors: Sequence[Tensor] = ()) -> Callable[[Tensor], Tensor]:
    """Multiplication by the inverse of `a`. Without an op's `name`, a singular one gives inf or NaN."""
    lu, _, permutation, info = factors or primitives.lu(a.detach())
    return lambda b: _solve(a, lu, permutation, info, b, adjoint=False, name=name)


def inverse(a: Tensor, name: str | None) -> Tensor:
    """The inverse of `a`, which fails as `solver` does."""
    return _inv(a, name=name)


def _system(name: str, a: ArrayLike, b: ArrayLike) -> tuple[Tensor, Tensor]:
    x, y = inexact(name, a, b)
    return matrices(name, x, square=True), y


def _solve_factored(
    name: str,
    a: Tensor,
    b: Tensor,
    trans: int | str,
    solve: Callable[[Tensor, bool], Tensor],
    unit: bool = False,
) -> Tensor:
    """Apply `solve(b, adjoint)` as SciPy's `trans` says, and fail at a zero on the diagonal of `a`."""
    check_option(name, "trans", trans, (0, 1, 2, "N", "T", "C"))

    def solve_matrices(y: Tensor) -> Tensor:
        x = solve(y.conj(), True).conj() if trans in (1, "T") else solve(y, trans in (2, "C"))
        return x if unit else checked(x, pb.any(diagonal_of(a.detach()) == 0, axis=-1), name, _SINGULAR)

    return broadcast_solve(name, a, b, solve_matrices)


def _solve_lu(
    name: str, lu: Tensor, rows: Tensor, columns: Tensor | None, b: Tensor, trans: int | str
) -> Tensor:
    """Solve with the matrix `a` for which `a[rows][:, columns]` has the packed factors `lu`."""

    def solve(y: Tensor, adjoint: bool) -> Tensor:
        before, after = (columns, rows) if adjoint else (rows, columns)
        y = y if before is None else take_rows(y, before)
        for lower in (not adjoint, adjoint):
            y = substitute(lu, y, lower=lower, adjoint=adjoint, unit=lower)
        return y if after is None else take_rows(y, pb.argsort(after, axis=-1))

    return _solve_factored(name, lu, b, trans, solve)


def _index_rows(name: str, what: str, value: ArrayLike, lu: Tensor) -> Tensor:
    """`value` as one index per row of `lu`."""
    x = operand(value)
    if not is_integer(x.dtype):
        raise pb.DTypeError(f"{name}: {what} must be integers, as the factorization gave them; got {x.spec}")
    if x.shape != lu.shape[:-1]:
        raise pb.ShapeError(f"{name}: {what} must have shape {lu.shape[:-1]} to fit {lu.spec}; got {x.spec}")
    failure = Failure(pb.IndexingError, f"{name}: {what} hold {{detail}}, which is no row of {lu.spec}")
    return guard(x, (x < 0) | (x >= lu.shape[-1]), failure, x).astype(pb.int32)


@replayed
@public
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The `x` with `a @ x = b`. `b` is one vector if it is 1-d, and otherwise matrices. Batches broadcast."""
    a, b = _system("solve", a, b)
    return broadcast_solve("solve", a, b, solver(a, "solve"))


@replayed
@public
def inv(a: ArrayLike) -> Tensor:
    """The inverse of each matrix."""
    return inverse(matrices("inv", a, square=True), "inv")


@replayed
@public
def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """Solve with the upper or `lower` triangle of `a`, transposed if `trans` is "T", the adjoint if "C"."""
    a, b = _system("solve_triangular", a, b)

    def solve(y: Tensor, adjoint: bool) -> Tensor:
        return substitute(a, y, lower=bool(lower), adjoint=adjoint, unit=bool(unit_diagonal))

    return _solve_factored("solve_triangular", a, b, trans, solve, unit_diagonal)


@public
def cho_solve(c_and_lower: tuple[ArrayLike, bool | Tensor], b: ArrayLike) -> Tensor:
    """Solve a positive definite system from what `cho_factor` returned."""
    c, b = _system("cho_solve", c_and_lower[0], b)
    side = c_and_lower[1]
    if isinstance(side, Tensor):  # the pair has passed through a transform
        c, side = pb.where(side, c, c.mH), True
    return _solve_cholesky(c, b, bool(side))


@replayed
def _solve_cholesky(c: Tensor, b: Tensor, lower: bool) -> Tensor:
    def solve(y: Tensor, _: bool) -> Tensor:
        return substitute(c, substitute(c, y, lower=lower, adjoint=not lower), lower=lower, adjoint=lower)

    return _solve_factored("cho_solve", c, b, 0, solve)


@public
def lu_solve(lu_and_piv: tuple[ArrayLike, ArrayLike], b: ArrayLike, trans: int | str = 0) -> Tensor:
    """Solve a system from what `lu_factor` returned. `trans` is as in `solve_triangular`."""
    lu, b = _system("lu_solve", lu_and_piv[0], b)
    pivots = _index_rows("lu_solve", "the pivots", lu_and_piv[1], lu)
    return _solve_lu(
        "lu_solve", lu, primitives.pivots_to_permutation(pivots, size=lu.shape[-1]), None, b, trans
    )


@public
def full_piv_lu_solve(
    factors: tuple[ArrayLike, ArrayLike, ArrayLike], b: ArrayLike, trans: int | str = 0
) -> Tensor:
    """Solve a system from what `full_piv_lu` returned. `trans` is as in `solve_triangular`."""
    name = "full_piv_lu_solve"
    lu, b = _system(name, factors[0], b)
    rows, columns = (_index_rows(name, "the permutations", order, lu) for order in factors[1:])
    return _solve_lu(name, lu, rows, columns, b, trans)


@public
def tensorinv(a: ArrayLike, ind: int = 2) -> Tensor:
    """The inverse of `a` as a map from its other axes to its first `ind` axes."""
    (a,), ind = inexact("tensorinv", a), as_int("tensorinv", "ind", ind, 1)
    front, back = a.shape[:ind], a.shape[ind:]
    matrix = matrices("tensorinv", a.reshape((math.prod(front), math.prod(back))), square=True)
    return inverse(matrix, "tensorinv").reshape(back + front)


@public
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Tensor:
    """The `x` with `tensordot(a, x, x.ndim) = b`, after the `axes` of `a` are moved to its end."""
    a, b = inexact("tensorsolve", a, b)
    if axes is not None:
        moved = as_axes("tensorsolve", axes, a.ndim)
        a = pb.moveaxis(a, moved, tuple(range(a.ndim - len(moved), a.ndim)))
    front, back = a.shape[: b.ndim], a.shape[b.ndim :]
    matrix = matrices("tensorsolve", a.reshape((math.prod(front), math.prod(back))), square=True)
    return broadcast_solve(
        "tensorsolve", matrix, b.reshape((b.size,)), solver(matrix, "tensorsolve")
    ).reshape(back)
