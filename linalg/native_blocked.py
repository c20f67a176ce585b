"""LU and triangular solves of one middling matrix, by blocks that the kernels' own threads share.

At these sizes LAPACK's threads gain little, and go on spinning afterwards.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback.extend import Spec, native
from pullback.linalg.native_lapack import call, cell, record_swaps
from pullback.linalg.native_numbers import Batch

_BLOCK = 64
_SIDES = range(4 * _BLOCK, 24 * _BLOCK + 1)
_INT = np.dtype(np.int32)


def _write_lu(b: native.Builder, given: native.Pointer, task: Any, _: Any, dtype: np.dtype[Any]) -> None:
    """One step, in which each later block of columns takes in the finished one that starts at `k`.

    The first task also factors the next. Before the first block all are copied in, and after the last, out.
    """
    k, n, getrf, laswp, trsm, gemm, flip = (given[i] for i in range(7))
    dtypes = dtype, dtype, _INT, _INT, _INT, dtype
    a, packed, pivots, permutation, info, x = (Batch(given[7 + i], each) for i, each in enumerate(dtypes))
    swaps, after, one = x.after(n * n)._replace(dtype=_INT), k + _BLOCK, cell(b, dtype, 1)
    j = task * _BLOCK + (k < n).select(after, 0)
    width, block = (n - j).intrinsic("smin", _BLOCK), x.after(j * n)
    with b.when(k < 0):
        b.call(flip, a.after(j).address, n, block.address, n, n, width)
    with b.when((k >= 0) & (k < n)):
        call(b, laswp, width, block, n, k + 1, after, swaps, 1)
        call(b, trsm, *"LLNU", _BLOCK, width, one, x.after(k * n + k), n, block.after(k), n)
        factors = x.after(k * n + after), n, block.after(k), n
        call(
            b, gemm, *"NN", n - after, width, _BLOCK, cell(b, dtype, -1), *factors, one, block.after(after), n
        )
    with b.when((k < n) & (task == 0)):
        call(b, getrf, n - j, width, block.after(j), n, swaps.after(j), own := cell(b, _INT))
        before, found = (j == 0).select(0, info.at(0).real), own.at(0).real
        info.put(0, ((before == 0) & (found != 0)).select(found + j.astype(_INT), before))
        with b.loop(j, j + width, once=True) as i:
            swaps.put(i, swaps.at(i).real + j.astype(_INT))
    with b.when(k >= n):
        with b.when(j + width < n):
            call(b, laswp, width, block, n, j + width + 1, n, swaps, 1)
        b.call(flip, block.address, n, packed.after(j).address, n, width, n)
        with b.when(task == 0):
            record_swaps(b, swaps, pivots, permutation, n, n)


def lu_factor(a: Spec) -> native.Routine | None:
    n = a.shape[-1]
    if a.size != n * n or a.shape[-2] != n or n not in _SIDES:
        return None
    blocks = -(-n // _BLOCK)

    def emit(code: native.Assembler, *addresses: native.Address) -> None:
        routines = [native.fortran_routine(name, a.dtype) for name in ("getrf", "laswp", "trsm", "gemm")]
        steps = [((i - 1) * _BLOCK, blocks - i) for i in range(blocks)]
        with code.serial_blas():
            for k, tasks in [*steps, (n, blocks)]:
                given = k, n, *routines, native.transposer(a.dtype.itemsize), *addresses
                code.launch(_write_lu, (a.dtype,), tasks, *given)

    return native.Routine("library call lu_factor, by blocks", emit, a.nbytes + 4 * n)


def triangular_solve(
    a: Spec, b: Spec, *, left: bool, lower: bool, adjoint: bool, unit: bool
) -> native.Routine | None:
    """One triangular solve, whose right-hand sides are shared among threads, if that is worthwhile."""
    (m, n), side, size = b.shape[-2:], a.shape[-1], b.dtype.itemsize
    shares = native.blas_shares(n if left else m, b.size * side)
    if a.size > side * side or not shares or len(shares) == 1:
        return None

    def emit(
        code: native.Assembler,
        triangle: native.Address,
        rhs: native.Address,
        out: native.Address,
        _: native.Address,
    ) -> None:
        letters = "LR"[left], "LU"[lower], "NC"[adjoint], "NU"[unit]
        rows, columns, lead, width = (code.constant(np.int32(x)) for x in (n, m, side, n))
        part = native.Stepping(code.constant(np.array(shares, np.int32)), 4)
        flags, sizes = (
            (code.constant(np.uint8(ord(x))) for x in letters),
            (part, columns) if left else (rows, part),
        )
        x = native.Stepping(out, shares[0] * size * (1 if left else n))
        given = *flags, *sizes, code.constant(b.dtype.type(1)), triangle, lead, x, width
        code.copy(out, rhs, b.nbytes)
        with code.serial_blas():
            code.call_each(native.fortran_routine("trsm", b.dtype), len(shares), b.size * side, *given)

    return native.Routine("library call triangular_solve", emit)
