"""Ops that only move or make up elements. Fused kernels fold them into their indexing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback.core.dtypes import ALL, DType, int64
from pullback.core.eager import EAGER
from pullback.core.engine import BackendKind
from pullback.core.primitive import Cell, Primitive
from pullback.core.spec import Shape, Spec, broadcast_shapes, spec_of
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import core


class Generated(Primitive):
    """An op that the compiler knows, and that every backend's emitter writes code for."""

    takes_any_size = True

    def builtin_cell(self, backend: BackendKind) -> Cell:
        return Cell(generated=True)


reshape = core.add(Generated("reshape"))  # (x, shape)
transpose = core.add(Generated("transpose"))  # (x, axes)
broadcast = core.add(Generated("broadcast"))  # (x, shape)
slice_ = core.add(Generated("slice"))  # (x, starts, steps, shape): result[i] = x[starts + steps * i]
iota = core.add(Generated("iota", dtypes=[int64]))  # (size): 0, 1, 2, ...
lookup = core.add(Generated("lookup"))  # (x, index): x.flat[index], clamped. For lowering; not differentiable

reshape.takes_any_size = broadcast.takes_any_size = slice_.takes_any_size = False

_SCALARS = {dtype: Spec((), dtype) for dtype in ALL}


def literal(value: Any, dtype: DType) -> Tensor:
    """A scalar that goes with tensors of any device."""
    return Tensor(np.array(value, dtype), _SCALARS[dtype], None)


def zeros(spec: Spec) -> Tensor:
    return broadcast(literal(0, spec.dtype), shape=spec.shape)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if shape == x.spec.shape:
        return x
    if x._trace is state.trace is EAGER and x.engine and math.prod(shape) == x.spec.size:
        y: Tensor | None = x.engine.reshape(x, spec_of(shape, x.spec.dtype))  # type: ignore[attr-defined]
        if y is not None:
            return y
    return reshape(x, shape=shape)


def transposed(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == sorted(axes) else transpose(x, axes=tuple(axes))


def broadcasted(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else broadcast(x, shape=tuple(shape))


def sliced(x: Tensor, picks: Mapping[int, range]) -> Tensor:
    """The elements of `x` in a range of each of some axes."""
    whole = [range(n) for n in x.shape]
    ranges = [picks.get(axis, full) or range(0) for axis, full in enumerate(whole)]
    if ranges == whole:
        return x
    starts, steps = tuple(r.start for r in ranges), tuple(r.step for r in ranges)
    return slice_(x, starts=starts, steps=steps, shape=tuple(map(len, ranges)))


def pad_rank(x: Tensor, rank: int) -> Tensor:
    """A batched tensor with 1s after its batch axis, so that its examples have `rank` axes."""
    return reshaped(x, (x.shape[0], *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


def batch_all(batched: Sequence[bool], operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands of a batching rule, with a batch axis given to those that lack it."""
    size = next(x.shape[0] for x, b in zip(operands, batched) if b)
    return [x if b else broadcast(x, shape=(size, *x.shape)) for x, b in zip(operands, batched)]


def as_slices(starts: Shape, steps: Shape, shape: Shape) -> tuple[slice, ...]:
    """The NumPy index that the parameters of `slice_` describe."""
    stops = (start + step * size for start, step, size in zip(starts, steps, shape))
    return tuple(slice(a, b if b >= 0 else None, step) for a, b, step in zip(starts, stops, steps))


@reshape.def_infer
def _reshape_infer(x: Spec, *, shape: Shape) -> Spec:
    if math.prod(shape) != x.size:
        raise ShapeError(f"reshape: {x} has {x.size} elements, which shape {shape} does not hold")
    return x.with_shape(shape)


reshape.def_transpose(0)(lambda ct, x, *, shape: reshaped(ct, x.shape))
reshape.def_batch(lambda _, x, *, shape: reshaped(x, (x.shape[0], *shape)))


@transpose.def_infer
def _transpose_infer(x: Spec, *, axes: Shape) -> Spec:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"transpose: axes must list each axis of {x} once; got {axes}")
    return x.with_shape([x.shape[axis] for axis in axes])


transpose.def_transpose(0)(lambda ct, x, *, axes: transposed(ct, [axes.index(i) for i in range(x.ndim)]))
transpose.def_batch(lambda _, x, *, axes: transposed(x, (0, *(axis + 1 for axis in axes))))


@broadcast.def_infer
def _broadcast_infer(x: Spec, *, shape: Shape) -> Spec:
    if broadcast_shapes("broadcast_to", x.shape, shape) != shape:
        raise ShapeError(f"broadcast_to: {x} does not broadcast to {shape}; only sizes of 1 can grow")
    return x.with_shape(shape)


broadcast.def_transpose(0)(lambda ct, x, *, shape: ct)  # summed back like any other cotangent
broadcast.def_batch(lambda _, x, *, shape: broadcasted(pad_rank(x, len(shape)), (x.shape[0], *shape)))


@slice_.def_infer
def _slice_infer(x: Spec, *, starts: Shape, steps: Shape, shape: Shape) -> Spec:
    for size, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        if count and not (0 <= start < size and 0 <= start + step * (count - 1) < size):
            raise ShapeError(f"slice: {shape} elements from {starts} in steps of {steps} leave {x}")
    return x.with_shape(shape)


@slice_.def_batch
def _slice_batch(_: object, x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    return slice_(x, starts=(0, *starts), steps=(1, *steps), shape=(x.shape[0], *shape))


iota.def_infer(lambda *, size: Spec((size,), int64))

lookup.def_infer(lambda x, index: x.with_shape(index.shape))
