"""Windows that slide along some axes, and the sum that puts them back."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from pullback.core import dtypes as dt
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.assemble import coordinate, flat_position
from pullback.ops.reduce import reduce_sum

# (x, axes, sizes, steps): each of `axes` counts windows, and a new last axis for each runs through them.
windows = core.add(Primitive("windows"))
# (parts, axes, lengths, steps): the adjoint, with `lengths` elements along `axes`.
overlap_add = core.add(Primitive("overlap_add", dtypes=dt.INEXACT))


def _replaced(shape: Shape, axes: Shape, sizes: Iterable[int]) -> Shape:
    given = dict(zip(axes, sizes))
    return tuple(given.get(axis, size) for axis, size in enumerate(shape))


def windowed(shape: Shape, axes: Shape, sizes: Shape, steps: Shape) -> Shape:
    return _replaced(shape, axes, ((shape[a] - n) // k + 1 for a, n, k in zip(axes, sizes, steps))) + sizes


def window_strides(strides: Shape, axes: Shape, steps: Shape) -> Shape:
    within = tuple(strides[axis] for axis in axes)
    return _replaced(strides, axes, (stride * step for stride, step in zip(within, steps))) + within


def _batch(op: Primitive, _: object, x: Tensor, *, axes: Shape, **params: Shape) -> Tensor:
    return op(x, axes=tuple(axis + 1 for axis in axes), **params)


windows.def_infer(lambda x, **params: x.with_shape(windowed(x.shape, **params)))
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


def windows_by_lookup(x: Tensor, *, axes: Shape, sizes: Shape, steps: Shape) -> Tensor:
    shape = windowed(x.shape, axes, sizes, steps)
    position = flat_position(shape, window_strides(dense_strides(x.shape), axes, steps))
    return views.lookup(x, views.broadcasted(position, shape))


def depths(parts: Shape, axes: Shape, steps: Shape) -> Shape:
    """For each of `axes`, how many windows can cover one element."""
    return tuple(min(-(-n // k), parts[a]) for a, n, k in zip(axes, parts[-len(axes) :], steps))


def overlap_by_lookup(parts: Tensor, *, axes: Shape, lengths: Shape, steps: Shape) -> Tensor:
    """Each element sums over the windows that may cover it, so no two threads write to one place."""
    rank, strides = parts.ndim - len(axes), dense_strides(parts.shape)
    shape = _replaced(parts.shape[:rank], axes, lengths) + depths(parts.shape, axes, steps)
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
