"""Windows that slide along some axes, and the sum that puts them back."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive, Rule
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.assemble import coordinate, flat_position, resized
from pullback.ops.cumulative import widened
from pullback.ops.reduce import reduce_sum

# (x, axes, sizes, steps): each of `axes` counts windows, and a new last axis for each runs through them.
windows = core.add(Primitive("windows"))
# (parts, axes, lengths, steps): the adjoint, with `lengths` elements along `axes`.
overlap_add = core.add(Primitive("overlap_add", dtypes=dt.INEXACT))


def _replaced(shape: Shape, axes: Shape, sizes: Any) -> Shape:
    given = dict(zip(axes, sizes))
    return tuple(given.get(axis, size) for axis, size in enumerate(shape))


def _windowed(shape: Shape, axes: Shape, sizes: Shape, steps: Shape) -> Shape:
    return _replaced(shape, axes, ((shape[a] - n) // k + 1 for a, n, k in zip(axes, sizes, steps))) + sizes


def _strides(strides: Shape, axes: Shape, steps: Shape) -> Shape:
    within = tuple(strides[axis] for axis in axes)
    return _replaced(strides, axes, (stride * step for stride, step in zip(within, steps))) + within


def _batch(op: Primitive, _: object, x: Tensor, *, axes: Shape, **params: Shape) -> Tensor:
    return op(x, axes=tuple(axis + 1 for axis in axes), **params)


windows.def_infer(lambda x, **params: x.with_shape(_windowed(x.shape, **params)))
windows.def_batch(functools.partial(_batch, windows))
overlap_add.def_infer(
    lambda x, *, axes, lengths, steps: x.with_shape(_replaced(x.shape[: -len(axes)], axes, lengths))
)
overlap_add.def_batch(functools.partial(_batch, overlap_add))


@windows.def_transpose(0)
def _windows_transpose(ct: Tensor, x: Spec, *, axes: Shape, sizes: Shape, steps: Shape) -> Tensor:
    return overlap_add(ct, axes=axes, lengths=tuple(x.shape[axis] for axis in axes), steps=steps)


@overlap_add.def_transpose(0)
def _overlap_transpose(ct: Tensor, parts: Spec, *, axes: Shape, lengths: Shape, steps: Shape) -> Tensor:
    return windows(ct, axes=axes, sizes=parts.shape[-len(axes) :], steps=steps)


@core.implement(windows, BackendKind.CPU)
def _windows_plan(x: Spec, *, axes: Shape, sizes: Shape, steps: Shape) -> Rule:
    shape, view = _windowed(x.shape, axes, sizes, steps), np.lib.stride_tricks.as_strided
    inner, front = range(x.ndim, len(shape)), range(len(axes))

    def run(a: dt.Array) -> dt.Array:
        slid = view(a, shape, _strides(a.strides, axes, steps), writeable=False)
        if math.prod(sizes) > 32:
            return slid
        # NumPy's loops follow memory, and are slow when the innermost one is short.
        return np.moveaxis(np.moveaxis(slid, inner, front).copy(), front, inner)

    return run


@core.decompose(windows, BackendKind.CUDA)
def _windows_fused(x: Tensor, *, axes: Shape, sizes: Shape, steps: Shape) -> Tensor:
    shape = _windowed(x.shape, axes, sizes, steps)
    position = flat_position(shape, _strides(dense_strides(x.shape), axes, steps))
    return views.lookup(x, views.broadcasted(position, shape))


def _depths(parts: Shape, axes: Shape, steps: Shape) -> Shape:
    """For each of `axes`, how many windows can cover one element."""
    return tuple(min(-(-n // k), parts[a]) for a, n, k in zip(axes, parts[-len(axes) :], steps))


@core.implement(overlap_add, BackendKind.CPU)
def _overlap_plan(parts: Spec, *, axes: Shape, lengths: Shape, steps: Shape) -> Rule:
    dtype = widened(parts.dtype) if math.prod(_depths(parts.shape, axes, steps)) > 32 else parts.dtype

    def run(a: dt.Array) -> dt.Array:
        for axis, length, step in reversed(list(zip(axes, lengths, steps))):
            count, size, out = (
                a.shape[axis],
                a.shape[-1],
                np.zeros(resized(a.shape[:-1], axis, length), dtype),
            )
            line, pieces = np.moveaxis(out, axis, -1), np.moveaxis(a, axis, -2)
            for i in range(min(count, size)):  # whichever loop is shorter
                if size <= count:
                    line[..., i : i + step * count : step] += pieces[..., i]
                else:
                    line[..., i * step : i * step + size] += pieces[..., i, :]
            a = out
        return a.astype(parts.dtype, copy=False)

    return run


@core.decompose(overlap_add, BackendKind.CUDA)
def _overlap_fused(parts: Tensor, *, axes: Shape, lengths: Shape, steps: Shape) -> Tensor:
    """Each element sums over the windows that may cover it, so no two threads write to one place."""
    rank, strides = parts.ndim - len(axes), dense_strides(parts.shape)
    shape = _replaced(parts.shape[:rank], axes, lengths) + _depths(parts.shape, axes, steps)
    position = flat_position(_replaced(shape[:rank], axes, [1] * len(axes)) + (1,) * len(axes), strides)
    covered = views.literal(True, dt.bool_)
    for inner, (axis, step) in enumerate(zip(axes, steps), rank):
        place, last = coordinate(shape, axis), views.literal(parts.shape[axis] - 1, dt.int64)
        window = scalar.minimum(place // step, last) - coordinate(shape, inner)
        within = place - window * step
        covered = covered & (window >= 0) & (within < parts.shape[inner])
        position = position + window * strides[axis] + within * strides[inner]
    terms = scalar.where(covered, views.lookup(parts, position), views.literal(0, parts.dtype))
    return reduce_sum(terms, axes=tuple(range(rank, parts.ndim)), keepdims=False)
