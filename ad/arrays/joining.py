"""Joining tensors, and cutting them into parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from pullback.arrays.axes import as_axis, as_shape
from pullback.arrays.datatypes import astype
from pullback.arrays.fusing import fusing
from pullback.arrays.manipulation import atleast_1d, atleast_2d, ravel, shape, size, squeeze
from pullback.arrays.promotion import ArrayLike, beside, operand, promote
from pullback.core.dtypes import DTypeLike
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, ShapeError
from pullback.ops import assemble, views

__all__ = [
    "append",
    "array_split",
    "column_stack",
    "concat",
    "concatenate",
    "hstack",
    "split",
    "stack",
    "unstack",
    "vstack",
]


def _parts(name: str, arrays: Iterable[ArrayLike], dtype: DTypeLike = None) -> list[Tensor]:
    if not (parts := list(arrays)):
        raise ShapeError(f"{name}: needs at least one tensor")
    xs = promote(name, *parts) if dtype is None else [astype(x, dtype) for x in parts]
    placed = next((x for x in xs if x.engine), None)
    return [x if x.engine else beside(x, placed) for x in xs]


def concat(arrays: Iterable[ArrayLike], /, axis: int | None = 0, *, dtype: DTypeLike = None) -> Tensor:
    """Join tensors along an existing axis. With `axis=None` they are flattened first."""
    xs = _parts("concat", arrays, dtype)
    if axis is None:
        xs, axis = [ravel(x) for x in xs], 0
    if not xs[0].ndim:
        raise ShapeError("concat: 0-d tensors have no axis to join along; use stack")
    axis = as_axis("concat", axis, xs[0].ndim)
    return assemble.concatenate(*xs, axis=axis) if len(xs) > 1 else xs[0]


concatenate = concat


@fusing(on_cpu=False)
def stack(arrays: Iterable[ArrayLike], /, axis: int = 0, *, dtype: DTypeLike = None) -> Tensor:
    """Join tensors of one shape along a new axis."""
    xs = _parts("stack", arrays, dtype)
    if len(shapes := {x.shape for x in xs}) > 1:
        raise ShapeError(f"stack: shapes must be equal; got {sorted(shapes)}. Pad them, or use concat")
    axis = as_axis("stack", axis, xs[0].ndim + 1)
    grown = (*xs[0].shape[:axis], 1, *xs[0].shape[axis:])
    parts = [views.reshape(x, shape=grown) for x in xs]
    return assemble.concatenate(*parts, axis=axis) if len(parts) > 1 else parts[0]


def append(x: ArrayLike, values: ArrayLike, /, axis: int | None = None) -> Tensor:
    """`x` followed by `values`."""
    return concat([x, values], axis)


def vstack(arrays: Iterable[ArrayLike], /, *, dtype: DTypeLike = None) -> Tensor:
    """Join tensors along the first axis, with vectors as rows."""
    return concat([atleast_2d(x) for x in _parts("vstack", arrays, dtype)])


def hstack(arrays: Iterable[ArrayLike], /, *, dtype: DTypeLike = None) -> Tensor:
    """Join tensors along the second axis, or vectors end to end."""
    xs = [atleast_1d(x) for x in _parts("hstack", arrays, dtype)]
    return concat(xs, int(xs[0].ndim > 1))


def column_stack(arrays: Iterable[ArrayLike], /) -> Tensor:
    """Join tensors along the second axis, with vectors as columns."""
    return concat([x if x.ndim > 1 else atleast_2d(x).T for x in _parts("column_stack", arrays)], 1)


def array_split(x: ArrayLike, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut `x` before each of some indices, or into a number of parts whose sizes differ by at most 1."""
    x = operand(x)
    axis = as_axis("split", axis, x.ndim)
    cuts, n = list(as_shape("split", indices_or_sections)), x.shape[axis]
    if not np.iterable(indices_or_sections):
        if (count := cuts[0]) < 1:
            raise ArgumentError(f"split: the number of parts must be positive; got {count}")
        cuts = [i * (n // count) + min(i, n % count) for i in range(1, count)]
    return [views.sliced(x, {axis: range(n)[a:b]}) for a, b in itertools.pairwise([0, *cuts, n])]


def split(x: ArrayLike, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut `x` before each of some indices, or into a number of equal parts."""
    parts = array_split(x, indices_or_sections, axis)
    if not np.iterable(indices_or_sections) and size(x, axis) % len(parts):
        raise ShapeError(f"split: {len(parts)} does not divide axis {axis} of {shape(x)}; use array_split")
    return parts


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`: the inverse of `stack`."""
    x = operand(x)
    axis = as_axis("unstack", axis, x.ndim)
    return tuple(squeeze(views.sliced(x, {axis: range(i, i + 1)}), axis) for i in range(x.shape[axis]))
