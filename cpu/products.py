"""`contract` as native code: BLAS calls on the operands where they lie, or on permuted copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core.dtypes import DType, is_complex, is_inexact, real_of
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, Stepping, blas_shares
from pullback.cpu.fortran import Fortran
from pullback.cpu.machine import vector_lanes
from pullback.cpu.segment import decomposed
from pullback.cpu.threads import thread_count
from pullback.cpu.tiled import tiling
from pullback.ops import views
from pullback.ops.contract import multiplied_and_summed
from pullback.ops.gemm import (
    ADJOINT,
    PLAIN,
    Arrangement,
    Axis,
    Conj,
    Gemm,
    Labels,
    arrange,
    extent,
    is_few_long_sums,
    strided_axes,
)

_CALL = 200  # cycles
_GAIN = 2000  # cycles that the tiled kernel must save, for the time that it takes to compile
_LEAST = 64  # multiply-adds that make a call worthwhile
_VECTOR_COST = 16  # of a multiply-add that waits for memory


def _sizes(code: Assembler, *values: int) -> list[Address]:
    return [code.constant(np.int32(value)) for value in values]


def _flag(code: Assembler, op: int) -> Address:
    return code.constant(np.uint8(b"NTC"[op]))


def _gemv(code: Assembler, gemm: Gemm, dtype: DType, x: Stepping, y: Stepping, c: Stepping) -> list[Any]:
    """The arguments of gemv, for a product with one column or one row."""
    (op_x, op_y), (ldx, ldy, ldc) = gemm.ops, gemm.leading
    if gemm.n == 1:
        op, size, matrix, vector, steps = op_x, gemm.m, x, y, (ldx, 1 if op_y == PLAIN else ldy, 1)
    else:
        op, size, matrix, vector, steps = 1 - op_y, gemm.n, y, x, (ldy, ldx if op_x == PLAIN else 1, ldc)
    rows, columns, lead, step, c_step = _sizes(code, *(size, gemm.k)[:: 1 if op == PLAIN else -1], *steps)
    one, zero = code.constant(dtype.type(1)), code.constant(dtype.type(0))
    return [_flag(code, op), rows, columns, one, matrix, lead, vector, step, zero, c, c_step]


def _gemm(code: Assembler, gemm: Gemm, dtype: DType, x: Stepping, y: Stepping, c: Stepping) -> list[Any]:
    m, n, k, ldx, ldy, ldc = _sizes(code, gemm.m, gemm.n, gemm.k, *gemm.leading)
    one, zero = code.constant(dtype.type(1)), code.constant(dtype.type(0))
    return [*(_flag(code, op) for op in gemm.ops), m, n, k, one, x, ldx, y, ldy, zero, c, ldc]


def _calls(gemm: Gemm, dtype: DType) -> Routine:
    if is_few_long_sums(gemm.m, gemm.n, gemm.k) and gemm.ops[0] != PLAIN == gemm.ops[1] and not gemm.loops:
        gemm = gemm._replace(n=1, loops=(Axis(gemm.n, (0, *gemm.leading[1:])),))
    (m, n, k), (op_x, op_y), (ldx, ldy, ldc) = (gemm.m, gemm.n, gemm.k), gemm.ops, gemm.leading
    (count, steps), *_ = gemm.loops or [(1, (0, 0, 0))]
    # GEMM copies its operands into panels, which for a product with a vector takes as long as the product.
    by_vector = op_y != ADJOINT and (n == 1 or (m == 1 and op_x != ADJOINT))
    call, arguments = (Fortran.GEMV, _gemv) if by_vector else (Fortran.GEMM, _gemm)
    work = m * n * k * (4 if is_complex(dtype) else 1) * (_VECTOR_COST if by_vector else 1)
    # Threads take whole matrices if there are enough of them, and else rows or columns of the result.
    shares = [0] if count >= 2 * thread_count() else blas_shares(max(m, n), work)
    by_rows = m > n
    across = (1 if op_x == PLAIN else ldx, 0, 1) if by_rows else (0, ldy if op_y == PLAIN else 1, ldc)

    def emit(code: Assembler, a: Address, b: Address, out: Address, _: Address) -> None:
        routine, addresses = call.address(dtype), (b, a, out) if gemm.swapped else (a, b, out)
        if by_vector:  # some gemv scale what is there by 0, which keeps a NaN
            code.zero(out, count * m * n * dtype.itemsize)
        with code.serial_blas(shares is not None):
            if not shares or len(shares) == 1:
                places = (Stepping(at, step * dtype.itemsize) for at, step in zip(addresses, steps))
                cycles = count * (_CALL + work / 16) if shares else 0
                return code.call_each(routine, count, cycles, *arguments(code, gemm, dtype, *places))
            for i in range(count):
                places = (
                    Stepping(at + i * step * dtype.itemsize, shares[0] * stride * dtype.itemsize)
                    for at, step, stride in zip(addresses, steps, across)
                )
                given = arguments(code, gemm, dtype, *places)
                side = 1 + ((op_x if by_rows else 1 - op_y) != PLAIN) if by_vector else 3 - by_rows
                given[side] = Stepping(code.constant(np.array(shares, np.int32)), 4)
                code.call_each(routine, len(shares), work, *given)

    return Routine(f"library call {call.name.lower()} {m}x{n}x{k}{f', {count} times' * (count > 1)}", emit)


def _rearranging(arrangement: Arrangement, dtype: DType) -> Routine:
    product, copies = _calls(arrangement.gemm, dtype), list[Routine]()
    for permutation in arrangement.permutations:
        copy = decomposed(views.transpose, permutation.source, axes=permutation.axes)
        assert copy is not None
        copies.append(copy)

    def emit(code: Assembler, a: Address, b: Address, out: Address, scratch: Address) -> None:
        def emitter(routine: Routine) -> Callable[..., None]:
            return lambda *places: routine.emit(code, *places, scratch + arrangement.scratch)

        arrangement.run(emitter(product), list(map(emitter, copies)), (a, b, out), scratch)

    label = product.label + "".join(f", permuting {p.source}" for p in arrangement.permutations)
    return Routine(label, emit, arrangement.scratch + max((copy.scratch for copy in copies), default=0))


def library_cycles(arrangement: Arrangement, dtype: DType) -> float:
    """BLAS copies both operands into panels, and clears the result."""
    m, n, k, item = arrangement.gemm.m, arrangement.gemm.n, arrangement.gemm.k, dtype.itemsize
    parts, lanes = 1 + is_complex(dtype), vector_lanes(real_of(dtype))
    products = parts**2 * max(m, lanes) * max(n, 4) * k / (1.7 * lanes)
    call = 2 * _CALL + products + (m * k + k * n + m * n) * item / 8
    return extent(arrangement.gemm.loops) * call + sum(1.5 * p.source.size for p in arrangement.permutations)


def contract(a: Spec, b: Spec, *, labels: Labels, conj: Conj) -> Routine | None:
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    if is_inexact(a.dtype) and a.size and b.size:
        arrangement = arrange(labels, sizes, conj, a.dtype)
        gemm = arrangement.gemm
        small = gemm.m * gemm.n * gemm.k < _LEAST and extent(gemm.loops) > 16
        if not small and gemm.k > 1 and gemm.m * gemm.n > 1:
            cycles = library_cycles(arrangement, a.dtype) - _GAIN
            if cycles > 0 and min(gemm.m, gemm.n) > 1:
                own = tiling(strided_axes(labels, sizes), a.dtype, conj)
                if own.fits and own.cycles() < cycles:
                    return own.routine()
            return _rearranging(arrangement, a.dtype) if gemm.fits_32_bits else None
    return decomposed(multiplied_and_summed, a, b, labels=labels, conj=conj)
