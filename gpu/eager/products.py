"""Eager products of shapes that may never come again. Weighing every method would cost fifty launches."""

from __future__ import annotations

import struct
from collections.abc import Callable

from pullback.core.dtypes import INEXACT, DType, float64
from pullback.core.engine import Signature
from pullback.core.program import Program
from pullback.gpu.device import CudaDevice
from pullback.gpu.gemm import bind_gemm
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch, ceil_div, ctype, cuda_source
from pullback.gpu.pool import Buffer
from pullback.ops.gemm import Axis, Conj, as_gemm, extent, strided_axes

Multiply = Callable[[int, int, int], None]  # of the addresses of the operands and the result

SOURCE = cuda_source(__file__, "products.cu")
_THREADS, _WARP = 128, 32
_SMALL, _MAX_TERMS = 1 << 19, 1024  # multiply-adds in all and for one element, which hide behind a launch
_TERMS_EACH = 8  # that a thread adds up
_WIDE, _MODERATE = 32, 1 << 26  # sides, and multiply-adds, at which nothing beats a plain call of cuBLAS
_NO_AXIS, _LOOPS = Axis(1, (0, 0, 0)), struct.Struct("=16i")


@catalogue.entry("small_product", samples=[(float64, 4)])
def small_launch(dtype: DType, blocks: int) -> Launch:
    """Multiplies small tensors, given the loops at the call. Threads past the last element do nothing."""
    return Launch(SOURCE, f"small_product<{ctype(dtype)}>", blocks, _THREADS, (...,) * 7)


def _small(engine: CudaDevice, dtype: DType, kept: list[Axis], terms: Axis, conj: Conj) -> Multiply:
    """For up to three kept axes, innermost first, and one that is summed."""
    lanes = min(_WARP, 1 << (ceil_div(terms.size, _TERMS_EACH) - 1).bit_length())
    axes = *kept, *[_NO_AXIS] * (3 - len(kept)), terms
    loops = _LOOPS.pack(*[word for size, strides in axes for word in (size, *strides)])
    blocks = 1 << (ceil_div(extent(kept) * lanes, _THREADS) - 1).bit_length()
    launch = engine.resource((small_launch, dtype, blocks), lambda: engine.bind(small_launch(dtype, blocks)))
    return lambda a, b, out: launch(a, b, out, loops, lanes, *conj)


def _quick(engine: CudaDevice, signature: Signature) -> Multiply | None:
    (a, b), labels, conj = signature.operands, signature.params["labels"], signature.params["conj"]
    if signature.scalars or a.dtype not in INEXACT:
        return None
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    axes = strided_axes(labels, sizes)
    kept = sorted([axis for axis in axes if axis.strides[2]], key=lambda axis: axis.strides[2])
    terms, *more = [axis for axis in axes if not axis.strides[2]] or [_NO_AXIS]
    if more or len(kept) > 3 or (work := extent(axes)) > _MODERATE:
        return None
    if work <= _SMALL and terms.size <= _MAX_TERMS:
        return _small(engine, a.dtype, kept, terms, conj)
    gemm = as_gemm(labels, sizes, conj)
    if gemm and not gemm.loops and min(gemm.m, gemm.n, gemm.k) >= _WIDE and gemm.k <= _MAX_TERMS:
        return bind_gemm(engine.cublas, gemm, a.dtype)
    return None


def multiplier(engine: CudaDevice, signature: Signature) -> Callable[[Buffer, Buffer], Buffer]:
    """What computes a contraction of dense operands. The method depends on the signature alone."""
    op, specs, (result,), params, scalars = signature
    if not (launch := engine.guarded(_quick)(engine, signature)):
        run = engine.plan(Program.of_op(op, specs, (result,), params), scalars)
        return lambda a, b: run(a, b)[0]
    allocate, nbytes = engine.pool.allocator(result.nbytes), result.nbytes

    def multiply(a: Buffer, b: Buffer) -> Buffer:
        out = allocate(nbytes)
        launch(a.ptr, b.ptr, out.ptr)
        return out

    return engine.guarded(multiply)
