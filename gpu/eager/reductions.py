"""Eager sums, maxima and minima along some axes, by one kernel that takes the sizes as arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.engine import Apply, Resize, Signature
from pullback.core.primitive import AnyOp
from pullback.core.spec import Shape, Spec, spec_of
from pullback.core.tensor import Tensor
from pullback.gpu.device import CudaDevice
from pullback.gpu.eager.windows import address
from pullback.gpu.emit.text import HEADER
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch, ceil_div, ctype, cuda_source
from pullback.ops.cumulative import widened
from pullback.ops.reduce import dropped, kept, reduce_max, reduce_min, reduce_sum

SOURCE = HEADER + cuda_source(__file__, "reductions.cu")
FUNCTORS: dict[AnyOp, str] = {reduce_sum: "Sum", reduce_max: "Max", reduce_min: "Min"}

_MAX_SIZE = 1 << 20  # elements; above it, a kernel that is made for its shape gains more than it costs
_THREADS, _WARP = 256, 32
_GRIDS = 4, 32, 256, 1024  # few, since each is bound once
_FEW_TERMS = 4  # that a thread takes, where threads are to spare
_MANY_TERMS = 32  # that a thread takes, before a second launch costs less than waiting for them


class Layout(NamedTuple):
    """The sizes that the kernel takes, as `reductions.cu` describes them."""

    outputs: int
    terms: int
    run: int
    inner: int
    chunks: int
    lanes: int

    @property
    def grid(self) -> int:
        jobs = ceil_div(self.outputs * self.lanes, _THREADS) * self.chunks
        return next((grid for grid in _GRIDS if jobs <= grid), _GRIDS[-1])


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _layout(outputs: int, terms: int, run: int, inner: int, may_split: bool) -> Layout:
    side_by_side = 1 if inner == 1 else min(_WARP, _power_above(outputs))
    lanes = min(_THREADS // side_by_side, _power_above(ceil_div(terms, _FEW_TERMS)))
    chunks = ceil_div(2 * terms, lanes * _MANY_TERMS) if may_split and terms > lanes * _MANY_TERMS else 1
    return Layout(outputs, terms, run, inner, chunks, lanes)


def layouts(shape: Shape, axes: Shape) -> list[Layout]:
    """Of one launch, or of two if the first leaves chunks. None do if the axes alternate too often."""
    sizes, place = [1, 1, 1, 1], 3  # reduced, kept, reduced and kept, filled from the last
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            place -= (axis in axes) == place % 2
            if place < 0:
                return []
            sizes[place] *= shape[axis]
    lead, outer, run, inner = sizes
    first = _layout(outer * inner, lead * run, run, inner, may_split=True)
    if first.chunks == 1:
        return [first]
    return [first, _layout(first.outputs, first.chunks, first.chunks, first.outputs, may_split=False)]


def _wide(op: AnyOp, dtype: dt.DType) -> dt.DType:
    return dt.int32 if dtype.itemsize < 4 else widened(dtype) if op is reduce_sum else dtype


@catalogue.entry(
    "engine.reduce_axes",
    samples=[
        (reduce_sum, dt.float32, dt.float64, 4),
        (reduce_max, dt.bool_, dt.bool_, 4),
        (reduce_min, dt.float32, dt.float32, 4),
    ],
)
def reduce_launch(op: AnyOp, source: dt.DType, result: dt.DType, grid: int) -> Launch:
    types = ", ".join(map(ctype, (_wide(op, source), source, result)))
    return Launch(SOURCE, f"reduce_axes<{FUNCTORS[op]}, {types}>", grid, _THREADS, (...,) * 8)


def along_axes(engine: CudaDevice, signature: Signature) -> Resize:
    op, (given,), _, params, _ = signature
    axes, pool, real = params["axes"], engine.pool, dt.real_of(given.dtype)
    parts = (2,) * dt.is_complex(given.dtype)  # a last axis that is kept
    wide, result_shape = _wide(op, real), kept if params["keepdims"] else dropped

    @functools.cache
    def bound(source: dt.DType, result: dt.DType, grid: int) -> Callable[..., None]:
        return engine.bind(reduce_launch(op, source, result, grid))

    @engine.guarded
    def reduce(x: Tensor, spec: Spec, passes: Sequence[Layout], grids: Sequence[int]) -> Tensor:
        source, result = address(x), pool.allocate(spec.nbytes)
        if len(passes) == 1:
            bound(real, real, grids[0])(source, result.ptr, *passes[0])
        else:
            first, second = passes
            chunks = pool.workspace(first.chunks * first.outputs * wide.itemsize)
            bound(real, wide, grids[0])(source, chunks.ptr, *first)
            bound(wide, real, grids[1])(chunks.ptr, result.ptr, *second)
        return Tensor(result, spec, engine)

    def resize(specs: Sequence[Spec]) -> Apply | None:
        (x,) = specs
        if not (0 < x.size <= _MAX_SIZE and (passes := layouts(x.shape + parts, axes))):
            return None
        spec, grids = spec_of(result_shape(x.shape, axes), x.dtype), [layout.grid for layout in passes]
        return lambda x: reduce(x, spec, passes, grids)

    return resize
