"""Factorizations and solves of small matrices, row by row in plain arithmetic, for loop kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback import Tensor
from pullback.extend import is_complex
from pullback.linalg import primitives

_LARGEST = 10  # rows; the text of a kernel grows with their cube
_LARGEST_FULLY_PIVOTED = 5  # every step searches and swaps the whole matrix


def _rows(a: Tensor) -> list[Tensor]:
    return [a[..., i, :] for i in range(a.shape[-2])]


def _entries(a: Tensor) -> list[list[Tensor]]:
    """Each with a last axis of 1, so that it scales a row."""
    return [[row[..., j : j + 1] for j in range(a.shape[-1])] for row in _rows(a)]


def _first(conditions: Sequence[Tensor]) -> Tensor:
    """1 + the index of the first that holds, or 0."""
    info = pb.zeros_like(conditions[0], dtype=pb.int32)
    for number, holds in reversed([*enumerate(conditions, 1)]):
        info = pb.where(holds, number, info)
    return info[..., 0]


def _swapped(items: list[Tensor], k: int, pivot: Tensor) -> list[Tensor]:
    """With the items `k` and `pivot` exchanged, where `pivot` is not before `k`."""
    items, old = list(items), items[k]
    for i in range(k + 1, len(items)):
        items[k], items[i] = pb.where(pivot == i, items[i], items[k]), pb.where(pivot == i, old, items[i])
    return items


def _divided(row: Tensor, divisor: Tensor) -> Tensor:
    """A real row shares one division. Scaling keeps the reciprocal of a subnormal divisor finite."""
    if row.shape[-1] == 1 or is_complex(row.dtype):
        return row / divisor
    info = pb.finfo(row.dtype)
    scale = pb.where(abs(divisor) < info.smallest_normal, 1 / info.eps, pb.ones_like(divisor))
    return row * scale * (1 / (divisor * scale))


def _size(x: Tensor) -> Tensor:
    """What LAPACK chooses pivots by."""
    return abs(x.real) + abs(x.imag) if is_complex(x.dtype) else abs(x)


def _numbers(batch: Sequence[int], count: int) -> list[Tensor]:
    return [pb.full((*batch, 1), i, dtype=pb.int32) for i in range(count)]


def _eliminated(rows: list[Tensor], k: int) -> list[Tensor]:
    """With the multipliers below the pivot `k`, and the rest reduced. A zero pivot changes nothing."""
    columns, pivot = pb.arange(rows[k].shape[-1]), rows[k][..., k : k + 1]

    def reduced(row: Tensor) -> Tensor:
        factor = row[..., k : k + 1] / pb.where(pivot == 0, 1, pivot)
        return pb.where(columns < k, row, pb.where(columns == k, factor, row - factor * rows[k]))

    return [*rows[: k + 1], *map(reduced, rows[k + 1 :])]


@primitives.lu.def_small
def _lu(a: Tensor) -> Any:
    *batch, m, n = a.shape
    if not a.size or max(m, n) > _LARGEST:
        return NotImplemented
    rows, order, pivots, zeros = _rows(a), _numbers(batch, m), [], []
    for k, pivot in enumerate(_numbers(batch, min(m, n))):
        best, *sizes = (_size(row[..., k : k + 1]) for row in rows[k:])
        for i, size in enumerate(sizes, k + 1):
            best, pivot = pb.where(size > best, size, best), pb.where(size > best, i, pivot)
        rows, order = _eliminated(_swapped(rows, k, pivot), k), _swapped(order, k, pivot)
        pivots.append(pivot)
        zeros.append(best == 0)
    return pb.stack(rows, axis=-2), pb.concat(pivots, axis=-1), pb.concat(order, axis=-1), _first(zeros)


@primitives.full_pivot_lu.def_small
def _full_pivot_lu(a: Tensor) -> Any:
    *batch, m, n = a.shape
    if not a.size or max(m, n) > _LARGEST_FULLY_PIVOTED:
        return NotImplemented
    rows, columns = _numbers(batch, m), _numbers(batch, n)
    for k in range(min(m, n)):
        place = pb.argmax(_size(a[..., k:, k:]).reshape((*batch, -1)), axis=-1, keepdims=True)
        row, column = k + place // (n - k), k + place % (n - k)
        a = pb.stack(_swapped(_rows(a.mT), k, column), axis=-1)
        a = pb.stack(_eliminated(_swapped(_rows(a), k, row), k), axis=-2)
        rows, columns = _swapped(rows, k, row), _swapped(columns, k, column)
    return a, pb.concat(rows, axis=-1), pb.concat(columns, axis=-1)


@primitives.pivots_to_permutation.def_small
def _permutation(pivots: Tensor, *, size: int) -> Any:
    if not 0 < size <= _LARGEST:
        return NotImplemented
    order, places = pb.concat(_numbers(pivots.shape[:-1], size), axis=-1), pb.arange(size)
    for k in range(min(pivots.shape[-1], size)):
        pivot = pivots[..., k : k + 1]
        chosen = places == pb.where((pivot >= 0) & (pivot < size), pivot, k)
        other = pb.max(pb.where(chosen, order, 0), axis=-1, keepdims=True)
        order = pb.where(places == k, other, pb.where(chosen, order[..., k : k + 1], order))
    return order


def _reflection(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """As larfg: `(v, tau, beta)`, where `(1 - tau v v^H)^H` leaves `beta` at `k`, then zeros."""
    places, alpha = pb.arange(x.shape[-2])[:, None], x[..., k : k + 1, :]
    x = pb.where(places >= k, x, 0)
    largest = pb.max(_size(x), axis=-2, keepdims=True)
    unit = x / pb.where(largest == 0, 1, largest)
    beta = -pb.copysign(
        largest * pb.sqrt(pb.sum((unit * unit.conj()).real, axis=-2, keepdims=True)), alpha.real
    )
    done = pb.all(x == pb.where(places == k, alpha.real, 0), axis=-2, keepdims=True)
    v = pb.where(places == k, 1, x / pb.where(done, 1, alpha - beta))
    return v, pb.where(done, 0, (beta - alpha) / beta), pb.where(done, alpha.real, beta)


@primitives.qr.def_small
def _qr(a: Tensor, *, vectors: primitives.Vectors) -> Any:
    *batch, m, n = a.shape
    if not a.size or max(m, n) > _LARGEST:
        return NotImplemented
    inner, rows, columns = m if vectors == "complete" else min(m, n), pb.arange(m)[:, None], pb.arange(n)
    reflections = []
    for k in range(min(m, n)):
        v, tau, beta = _reflection(a[..., k : k + 1], k)
        reflections.append((v, tau))
        below = pb.where(
            columns > k, a - tau.conj() * v * (v.mH @ a), pb.where((rows == k) & (columns == k), beta, 0)
        )
        a = pb.where(rows < k, a, below)
    q = pb.broadcast_to((rows == pb.arange(inner)).astype(a.dtype), (*batch, m, inner))
    for v, tau in reversed(reflections):
        q = q - tau * v * (v.mH @ q)
    return (a[..., :inner, :],) if vectors == "none" else (q, a[..., :inner, :])


@primitives.triangular_solve.def_small
def _substitute(a: Tensor, b: Tensor, *, left: bool, lower: bool, adjoint: bool, unit: bool) -> Any:
    n = a.shape[-1]
    if not 0 < n <= _LARGEST:
        return NotImplemented
    if adjoint:
        a, lower = a.mH, not lower
    if not left:
        return _substitute(a.mT, b.mT, left=True, lower=not lower, adjoint=False, unit=unit).mT
    t, x = _entries(a), _rows(b)
    order = range(n) if lower else range(n)[::-1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] = x[i] - t[i][j] * x[j]
        x[i] = x[i] if unit else _divided(x[i], t[i][i])
    return pb.stack(x, axis=-2)


@primitives.lu_solve.def_small
def _lu_solve(lu: Tensor, permutation: Tensor, b: Tensor, *, adjoint: bool) -> Any:
    n = lu.shape[-1]
    if not 0 < n <= _LARGEST:
        return NotImplemented

    def permuted(x: Tensor) -> Tensor:
        """Row `i` comes from row `permutation[i]`, or for the adjoint goes there."""
        rows, moved = _rows(x), []
        for i in range(n):
            row = rows[0]
            for j in range(1, n):
                source, target = (j, i) if adjoint else (i, j)
                row = pb.where(permutation[..., source : source + 1] == target, rows[j], row)
            moved.append(row)
        return pb.stack(moved, axis=-2)

    x = b if adjoint else permuted(b)
    for lower in (False, True) if adjoint else (True, False):
        x = _substitute(lu, x, left=True, lower=lower, adjoint=adjoint, unit=lower)
    return permuted(x) if adjoint else x


@primitives.cholesky.def_small
def _cholesky(a: Tensor) -> Any:
    n = a.shape[-1]
    if not 0 < n <= _LARGEST:
        return NotImplemented
    given, failed = _entries(a), []
    factor = [[pb.zeros_like(given[0][0])] * n for _ in range(n)]
    for j in range(n):
        for i in range(j, n):
            rest = given[i][j]
            for k in range(j):
                rest = rest - factor[i][k] * factor[j][k].conj()
            if i == j:
                failed.append(~(rest.real > 0))
                root = pb.sqrt(rest.real)
            factor[i][j] = root.astype(a.dtype) if i == j else rest / root
    return pb.stack([pb.concat(row, axis=-1) for row in factor], axis=-2), _first(failed)
