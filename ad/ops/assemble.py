"""Ops that build a larger array from smaller ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.dtypes import DType, bool_, int64
from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive, Rule
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import core, scalar, views

unslice = core.add(Primitive("unslice"))  # (x, starts, steps, shape): zeros, with x where `slice_` reads
update_slice = core.add(Primitive("update_slice"))  # (x, part, starts, steps): x, with part in that slice
concatenate = core.add(Primitive("concatenate"))  # (*xs, axis)


def along_axis(name: str, dtypes: Sequence[DType]) -> Primitive:
    """A core op that works along its parameter `axis`, and maps over the other axes of its operands."""
    op = core.add(Primitive(name, dtypes=dtypes))
    op.def_batch(lambda batched, *xs, axis, **more: op(*views.batch_all(batched, xs), axis=axis + 1, **more))
    return op


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def coordinate(shape: Shape, axis: int) -> Tensor:
    """Each element's position along `axis`, in a form that broadcasts to `shape`."""
    return views.reshaped(views.iota(size=shape[axis]), resized((1,) * len(shape), axis, shape[axis]))


def flat_position(shape: Shape, strides: Shape) -> Tensor:
    """Each element's coordinates times `strides`, summed, in a form that broadcasts to `shape`."""
    terms = (coordinate(shape, axis) * strides[axis] for axis, size in enumerate(shape) if size != 1)
    return sum(terms, views.literal(0, int64))


def span(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    """The elements of `x` at `range(start, stop, step)` along `axis`."""
    return views.sliced(x, {axis: range(start, stop, step)})


unslice.def_infer(lambda x, *, starts, steps, shape: x.with_shape(shape))
unslice.def_transpose(0)(lambda ct, x, **params: views.slice_(ct, **params | {"shape": x.shape}))
views.slice_.def_transpose(0)(lambda ct, x, **params: unslice(ct, **params | {"shape": x.shape}))


@unslice.def_batch
def _unslice_batch(_: object, x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    return unslice(x, starts=(0, *starts), steps=(1, *steps), shape=(x.shape[0], *shape))


@core.implement(unslice, BackendKind.CPU)
def _unslice_plan(x: Spec, *, starts: Shape, steps: Shape, shape: Shape) -> Rule:
    index = views.as_slices(starts, steps, x.shape)

    def run(a: Any) -> Any:
        out = np.zeros(shape, x.dtype)
        if x.size:
            out[index] = a
        return out

    return run


def _placed(x: Tensor, background: Tensor, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    """`background` with `x` in a slice of it, as index arithmetic that fuses with what reads it."""
    if not x.size:
        return views.broadcasted(background, shape)
    index, inside = views.literal(0, int64), views.literal(True, bool_)
    for axis, (start, step, count, stride) in enumerate(zip(starts, steps, x.shape, dense_strides(x.shape))):
        i = coordinate(shape, axis)
        if (start, step, count) != (0, 1, shape[axis]):
            i = i - start if step > 0 else start - i
            if abs(step) > 1:
                inside, i = inside & (i % abs(step) == 0), i // abs(step)
            inside = inside & (i >= 0) & (i < count)
        index = index + i * stride
    return scalar.where(inside, views.lookup(x, index), background)


@core.decompose(unslice, BackendKind.CUDA)
def _unslice_fused(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    return _placed(x, views.literal(0, x.dtype), starts, steps, shape)


update_slice.def_infer(lambda x, part, *, starts, steps: x)


@update_slice.def_transpose()
def _update_transpose(ct: Tensor, x: Any, part: Any, **params: Shape) -> tuple[Tensor, Tensor]:
    taken = views.slice_(ct, shape=part.shape, **params)
    return update_slice(ct, views.zeros(taken.spec), **params), taken


@update_slice.def_batch
def _update_batch(batched: Sequence[bool], *operands: Tensor, starts: Shape, steps: Shape) -> Tensor:
    return update_slice(*views.batch_all(batched, operands), starts=(0, *starts), steps=(1, *steps))


@core.implement(update_slice, BackendKind.CPU)
def _update_plan(x: Spec, part: Spec, *, starts: Shape, steps: Shape) -> Rule:
    index = views.as_slices(starts, steps, part.shape)

    def run(a: Any, b: Any) -> Any:
        out = a.copy()
        if part.size:
            out[index] = b
        return out

    return run


core.decompose(
    update_slice, BackendKind.CUDA, lambda x, part, **params: _placed(part, x, shape=x.shape, **params)
)


@concatenate.def_infer
def _concatenate_infer(*xs: Spec, axis: int) -> Spec:
    rest = [(x.ndim, x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in xs]
    if len(set(rest)) != 1:
        raise ShapeError(
            f"concat: shapes must be equal apart from axis {axis}; got {', '.join(map(str, xs))}"
        )
    return xs[0].with_shape((*rest[0][1], sum(x.shape[axis] for x in xs), *rest[0][2]))


def _starts(xs: Sequence[Spec | Tensor], axis: int) -> list[Shape]:
    offsets = itertools.accumulate((x.shape[axis] for x in xs[:-1]), initial=0)
    return [tuple(offset if i == axis else 0 for i in range(xs[0].ndim)) for offset in offsets]


@concatenate.def_transpose()
def _concatenate_transpose(ct: Tensor, *xs: Spec | Tensor, axis: int) -> list[Tensor]:
    steps = (1,) * ct.ndim
    return [views.slice_(ct, starts=at, steps=steps, shape=x.shape) for x, at in zip(xs, _starts(xs, axis))]


concatenate.def_batch(lambda batched, *xs, axis: concatenate(*views.batch_all(batched, xs), axis=axis + 1))
core.implement(concatenate, BackendKind.CPU, lambda *xs, axis: lambda *arrays: np.concatenate(arrays, axis))

_FUSED_PARTS = 4  # each element of the result looks into every part


@core.decompose(concatenate, BackendKind.CUDA)
def _concatenate_fused(*xs: Tensor, axis: int) -> Any:
    if len(xs) > _FUSED_PARTS:
        return NotImplemented
    shape = _concatenate_infer(*(x.spec for x in xs), axis=axis).shape
    result = views.literal(0, xs[0].dtype)
    for x, starts in zip(xs, _starts(xs, axis)):
        result = _placed(x, result, starts, (1,) * x.ndim, shape)
    return result
