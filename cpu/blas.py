"""`contract` on NumPy arrays.

NumPy and SciPy each bundle a BLAS with its own threads, and alternating the two is slow. Linear algebra
needs SciPy's, so NumPy's is left only the products that are too small to wake its threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array, DType, is_complex, is_inexact
from pullback.core.primitive import Rule
from pullback.core.spec import Shape, Spec, picker
from pullback.cpu import strided
from pullback.cpu.fortran import Fortran
from pullback.ops.gemm import ADJOINT, PLAIN, TRANSPOSED, Conj, Labels, is_few_long_sums

Product = Callable[[Array, Array], Array]
Pick = Callable[[Shape], Shape]

_SERIAL_MATRIX, _SERIAL_VECTOR = 1 << 15, 1 << 13  # multiply-adds
_WIDE = 256  # rows and columns
_TINY, _MANY = 9, 1024  # multiply-adds of a matrix, and matrices


class _Groups(NamedTuple):
    """A contraction as a batch of matrix products. The `axes` put each tensor's labels in that order."""

    picks: list[Pick]  # for the sizes of the batch, the rows, the columns and the inner axes
    left_axes: Shape
    right_axes: Shape
    out_axes: Shape


# Matrices and vectors as they lie, which `dot` multiplies in half the time that `matmul` takes.
_PLAIN_PRODUCTS = {((0, 1), (1, 2), (0, 2)), ((0, 1), (1,), (0,)), ((0,), (0, 1), (1,)), ((0,), (0,), ())}


@functools.lru_cache(1024)
def _groups(labels: Labels, by_size: Shape) -> _Groups:
    """A group of labels is ordered as in the largest tensor that has it, which then needs no copy."""
    left, right, out = labels
    order = dict.fromkeys(label for i in by_size for label in labels[i])
    batch = tuple(k for k in order if k in left and k in right and k in out)
    rows, columns, inner = (tuple(k for k in order if k not in term) for term in (right, left, out))
    left_axes, right_axes = map(left.index, batch + rows + inner), map(right.index, batch + inner + columns)
    out_axes = map((batch + rows + columns).index, out)
    picks = [sizes_of(labels, group) for group in (batch, rows, columns, inner)]
    return _Groups(picks, tuple(left_axes), tuple(right_axes), tuple(out_axes))


@functools.lru_cache(1024)
def sizes_of(labels: Labels, group: Shape) -> Pick:
    """What takes the sizes of some labels from the two operands' shapes, joined."""
    return picker([(labels[0] + labels[1]).index(label) for label in group])


def plan(a: Spec, b: Spec, *, labels: Labels, conj: Conj) -> Product:
    (left, right, out), sizes = labels, a.shape + b.shape
    result = sizes_of(labels, out)(sizes)
    lightness = -a.size, -b.size, -math.prod(result)
    by_size = tuple(sorted(range(3), key=lightness.__getitem__))
    picks, left_axes, right_axes, out_axes = _groups(labels, by_size)
    batch, rows, columns, inner = [pick(sizes) for pick in picks]
    if rows and columns and out[-1] not in right:
        swapped = plan(b, a, labels=(right, left, out), conj=conj[::-1])
        return lambda x, y: swapped(y, x)
    if not inner:
        aligned = [_aligned(term, out, result) for term in (left, right)]
        multiply = _conjugating(np.multiply, conj)
        return lambda x, y: multiply(aligned[0](x), aligned[1](y))

    count, m, n, k = map(math.prod, (batch, rows, columns, inner))
    product = _product(count, m, n, k, a.dtype, conj)
    if product is np.matmul and labels in _PLAIN_PRODUCTS and k > 1:
        return np.ndarray.dot  # but for k = 1, where it skips a zero even beside NaN
    lead = (count,) if batch else ()
    first, second, shape = (*lead, m, k), (*lead, k, n), batch + rows + columns
    reshape: Rule = np.ndarray.reshape
    if max(a.size, b.size) >= strided.MANY:
        reshape = strided.reshape

    def run(x: Array, y: Array) -> Array:
        """It copies an operand only if its strides make it."""
        x, y = reshape(x.transpose(left_axes), first), reshape(y.transpose(right_axes), second)
        return product(x, y).reshape(shape).transpose(out_axes)

    return run


def _aligned(term: Shape, out: Shape, result: Shape) -> Callable[[Array], Array]:
    """A view that broadcasts against the result."""
    axes = [term.index(label) for label in out if label in term]
    shape = [size if label in term else 1 for label, size in zip(out, result)]
    return lambda x: x.transpose(axes).reshape(shape)


def _conjugating(product: Product, conj: Conj) -> Product:
    if not any(conj):
        return product
    return lambda x, y: product(x.conj() if conj[0] else x, y.conj() if conj[1] else y)


def _by_elements(x: Array, y: Array) -> Array:
    """Multiplies two long stacks of tiny matrices, for each of which `matmul` would call BLAS."""
    out = np.zeros((*x.shape[:2], y.shape[2]), x.dtype)
    for i, j, k in np.ndindex(*out.shape[1:], x.shape[2]):
        out[:, i, j] += x[:, i, k] * y[:, k, j]
    return out


def _product(count: int, m: int, n: int, k: int, dtype: DType, conj: Conj) -> Product:
    """Multiplies two matrices, or two stacks of them."""
    thin = min(m, n) == 1
    serial = m * n * k <= (_SERIAL_VECTOR if thin or is_complex(dtype) else _SERIAL_MATRIX)
    if m * n * k <= _TINY and count >= _MANY:
        return _conjugating(_by_elements, conj)
    if serial or not is_inexact(dtype) or max(m, n, k) >= 1 << 31:  # SciPy's sizes are 32-bit
        return _conjugating(np.matmul, conj)
    two_rows = m == 2 and min(n, k) >= _WIDE  # GEMM's copy of the matrix takes longer than a second pass
    few = two_rows or (not thin and is_few_long_sums(m, n, k))
    by_rows = _product(1, 1, n, k, dtype, conj) if few else None
    gemm, gemv = Fortran.GEMM.function(dtype), Fortran.GEMV.function(dtype)

    def multiply(x: Array, y: Array, out: Array) -> None:
        """BLAS is column-major, so it computes `out.T = y.T @ x.T`."""
        if thin:
            vector, matrix, flags = (x[0], y, conj) if m == 1 else (y[:, 0], x.T, conj[::-1])
            matrix, op = _transposed(matrix, flags[1])
            gemv(1, matrix, vector.conj() if flags[0] else vector, 0, out.ravel(), trans=op, overwrite_y=True)
        else:
            (y, op_y), (x, op_x) = _transposed(y, conj[1]), _transposed(x, conj[0])
            gemm(1, y, x, 0, out.T, op_y, op_x, True)

    def product(x: Array, y: Array) -> Array:
        if by_rows and x.ndim == 2 and x.flags.c_contiguous and (y.flags.forc if two_rows else y.flags.fnc):
            return np.concatenate([by_rows(row, y) for row in x[:, None]])
        out = (np.zeros if thin else np.empty)(
            (*x.shape[:-1], n), dtype
        )  # some gemv scale what is there by 0
        for matrices in zip(x, y, out) if out.ndim > 2 else [(x, y, out)]:
            multiply(*matrices)
        return out

    return product


def _transposed(x: Array, conj: bool) -> tuple[Array, int]:
    """A column-major array, and the op that makes it the transpose of `x`, conjugated if `conj`."""
    if x.flags.f_contiguous:
        return x, ADJOINT if conj else TRANSPOSED
    return (x.conj() if conj else x).T, PLAIN
