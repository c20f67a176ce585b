"""Ops that build a larger array from smaller ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pullback.core.dtypes import DType, int64
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape, Spec
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import core, views

unslice = core.add(views.Generated("unslice"))  # (x, starts, steps, shape): zeros, with x in that slice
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


update_slice.def_infer(lambda x, part, *, starts, steps: x)


@update_slice.def_transpose()
def _update_transpose(
    ct: Tensor, x: Spec | Tensor, part: Spec | Tensor, **params: Shape
) -> tuple[Tensor, Tensor]:
    taken = views.slice_(ct, shape=part.shape, **params)
    return update_slice(ct, views.zeros(taken.spec), **params), taken


@update_slice.def_batch
def _update_batch(batched: Sequence[bool], *operands: Tensor, starts: Shape, steps: Shape) -> Tensor:
    return update_slice(*views.batch_all(batched, operands), starts=(0, *starts), steps=(1, *steps))


@concatenate.def_infer
def _concatenate_infer(*xs: Spec, axis: int) -> Spec:
    rest = [(x.ndim, x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in xs]
    if len(set(rest)) != 1:
        raise ShapeError(
            f"concat: shapes must be equal apart from axis {axis}; got {', '.join(map(str, xs))}"
        )
    return xs[0].with_shape((*rest[0][1], sum(x.shape[axis] for x in xs), *rest[0][2]))


def part_starts(xs: Sequence[Spec | Tensor], axis: int) -> list[Shape]:
    """Where each part of a concatenation begins."""
    offsets = itertools.accumulate((x.shape[axis] for x in xs[:-1]), initial=0)
    return [tuple(offset if i == axis else 0 for i in range(xs[0].ndim)) for offset in offsets]


@concatenate.def_transpose()
def _concatenate_transpose(ct: Tensor, *xs: Spec | Tensor, axis: int) -> list[Tensor]:
    steps = (1,) * ct.ndim
    return [
        views.slice_(ct, starts=at, steps=steps, shape=x.shape) for x, at in zip(xs, part_starts(xs, axis))
    ]


concatenate.def_batch(lambda batched, *xs, axis: concatenate(*views.batch_all(batched, xs), axis=axis + 1))
