"""`contract` as native code: BLAS calls on the operands where they lie, or on permuted copies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.cpu.assembler import Address, Assembler, Routine, Stepping, aligned
from pullback.cpu.fortran import fortran_routine
from pullback.cpu.segment import traced
from pullback.ops import views
from pullback.ops.gemm import ADJOINT, PLAIN, Conj, Gemm, Labels, as_gemm, extent, gemm_labels
from pullback.ops.reduce import reduce_sum

_CALL = 200  # cycles
_LEAST = 64  # multiply-adds that make a call worthwhile
_SERIAL = 1 << 18  # real multiply-adds, up to which BLAS leaves its own threads asleep


def _calls(gemm: Gemm, like: Spec) -> Routine:
    dtype, (m, n, k), (ldx, ldy, ldc) = like.dtype, (gemm.m, gemm.n, gemm.k), gemm.leading
    (count, steps), *_ = gemm.loops or [(1, (0, 0, 0))]
    work, ops = m * n * k * (4 if dtype.kind == "c" else 1), gemm.ops
    # GEMM copies its operands into panels, which for a product with a vector takes as long as the product.
    by_vector = n == 1 and ops[1] != ADJOINT, m == 1 and ADJOINT not in ops
    name, serial = ("gemv", _SERIAL >> 5) if any(by_vector) else ("gemm", _SERIAL)

    def emit(code: Assembler, a: Address, b: Address, out: Address, _: Address) -> None:
        def ints(*values: int) -> list[Address]:
            return [code.constant(np.int32(value)) for value in values]

        def flag(op: int) -> Address:
            return code.constant(np.uint8(b"NTC"[op]))

        def gemv(op: int, size: int, matrix: Stepping, ld: int, v: Stepping, *steps: int) -> Sequence[object]:
            shape, (lead, v_step, c_step) = (size, k) if op == PLAIN else (k, size), ints(ld, *steps)
            return flag(op), *ints(*shape), one, matrix, lead, v, v_step, zero, c, c_step

        addresses = (b, a, out) if gemm.swapped else (a, b, out)
        x, y, c = (Stepping(address, step * dtype.itemsize) for address, step in zip(addresses, steps))
        one, zero = code.constant(dtype.type(1)), code.constant(dtype.type(0))
        if by_vector[0]:
            arguments = gemv(ops[0], m, x, ldx, y, 1 if ops[1] == PLAIN else ldy, 1)
        elif by_vector[1]:
            arguments = gemv(1 - ops[1], n, y, ldy, x, ldx if ops[0] == PLAIN else 1, ldc)
        else:
            lds = ints(ldx, ldy, ldc)
            arguments = *map(flag, ops), *ints(m, n, k), one, x, lds[0], y, lds[1], zero, c, lds[2]
        if any(by_vector):  # some gemv scale what is there by 0, which keeps a NaN
            code.zero(out, count * m * n * dtype.itemsize)
        cycles = count * (_CALL + work / 8) if work <= serial else 0
        code.call_each(fortran_routine(name, dtype), count, cycles, *arguments)  # type: ignore[arg-type]

    return Routine(f"library call {name} {m}x{n}x{k}{f', {count} times' * (count > 1)}", emit)


def _permuted(x: Tensor, labels: Sequence[int], wanted: Sequence[int]) -> Tensor:
    return views.transposed(x, [labels.index(label) for label in wanted])


def _rearranging(product: Routine, specs: Sequence[Spec], labels: Labels, wanted: Labels) -> Routine:
    """`product`, which needs the `wanted` orders, between copies of the tensors that have others."""
    copies: dict[int, Routine] = {}
    for i, (spec, term, order) in enumerate(zip(specs, labels, wanted)):
        if term != order:
            source = spec.with_shape(spec.shape[term.index(label)] for label in order) if i == 2 else spec
            before, after = (order, term) if i == 2 else (term, order)
            copy = traced(lambda x: [_permuted(x, before, after)], source)  # noqa: B023
            assert copy is not None
            copies[i] = copy
    *offsets, total = itertools.accumulate((aligned(specs[i].nbytes) for i in copies), initial=0)

    def emit(code: Assembler, *addresses: Address) -> None:
        scratch = addresses[3]
        places = dict(enumerate(addresses[:3])) | {i: scratch + offset for i, offset in zip(copies, offsets)}
        for i in copies.keys() - {2}:
            copies[i].emit(code, addresses[i], places[i], scratch + total)
        product.emit(code, *places.values(), scratch + total)
        if 2 in copies:
            copies[2].emit(code, places[2], addresses[2], scratch + total)

    label = product.label + "".join(f", permuting {specs[i]}" for i in copies)
    return Routine(label, emit, total + max((copy.scratch for copy in copies.values()), default=0))


def multiplied_and_summed(*operands: Tensor, labels: Labels, conj: Conj) -> Tensor:
    order, factors = list(dict.fromkeys(labels[2] + labels[0])), []
    for x, term, flag in zip(operands, labels, conj):
        shape = [x.shape[term.index(label)] if label in term else 1 for label in order]
        x = _permuted(x.conj() if flag else x, term, [label for label in order if label in term])
        factors.append(views.reshaped(x, shape))
    product, axes = factors[0] * factors[1], tuple(range(len(labels[2]), len(order)))
    return reduce_sum(product, axes=axes, keepdims=False) if axes else product


def contract(a: Spec, b: Spec, *, labels: Labels, conj: Conj) -> Routine | None:
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    if a.dtype.kind in "fc" and a.size and b.size:
        wanted = gemm_labels(labels, sizes, conj)
        gemm = as_gemm(wanted, sizes, conj)
        assert gemm is not None
        small = gemm.m * gemm.n * gemm.k < _LEAST and extent(gemm.loops) > 16
        if not small and gemm.k > 1 and gemm.m * gemm.n > 1:
            if max(gemm.m, gemm.n, gemm.k, *gemm.leading) >= 1 << 31:
                return None
            result = a.with_shape(sizes[label] for label in labels[2])
            return _rearranging(_calls(gemm, a), (a, b, result), labels, wanted)
    return traced(lambda *operands: [multiplied_and_summed(*operands, labels=labels, conj=conj)], a, b)
