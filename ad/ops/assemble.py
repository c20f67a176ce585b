"""Ops that build a larger array from smaller ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive, Rule
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import core, scalar, views

unslice = core.add(Primitive("unslice"))  # (x, starts, steps, shape): zeros, with x where `slice_` reads
concatenate = core.add(Primitive("concatenate"))  # (*xs, axis)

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
    index, inside = views.literal(0, np.dtype("int64")), views.literal(True, np.dtype("bool"))
    for axis, (start, step, count, stride) in enumerate(zip(starts, steps, x.shape, dense_strides(x.shape))):
        i = views.reshaped(views.iota(size=shape[axis]), (shape[axis], *(1,) * (x.ndim - axis - 1)))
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
def _concatenate_fused(*xs: Tensor, axis: int) -> Tensor:
    if len(xs) > _FUSED_PARTS:
        size = -(-len(xs) // _FUSED_PARTS)
        xs = tuple(concatenate(*xs[i : i + size], axis=axis) for i in range(0, len(xs), size))
    shape = _concatenate_infer(*(x.spec for x in xs), axis=axis).shape
    result = views.literal(0, xs[0].dtype)
    for x, starts in zip(xs, _starts(xs, axis)):
        result = _placed(x, result, starts, (1,) * x.ndim, shape)
    return result
