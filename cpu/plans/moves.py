"""Ops that move elements: written slices, concatenations, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.dtypes import Array
from pullback.core.primitive import Rule
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.cpu import strided
from pullback.ops import assemble, views
from pullback.ops.cumulative import widened
from pullback.ops.gather import SHORT_SUM, Scatter, may_drift, selected


def unslice(x: Spec, *, starts: Shape, steps: Shape, shape: Shape) -> Rule:
    index = views.as_slices(starts, steps, x.shape)

    def run(a: Array) -> Array:
        out = np.zeros(shape, x.dtype)
        if x.size >= strided.MANY:
            strided.assign(out[index], a)
        elif x.size:
            out[index] = a
        return out

    return run


def update_slice(x: Spec, part: Spec, *, starts: Shape, steps: Shape) -> Rule:
    index = views.as_slices(starts, steps, part.shape)

    def run(a: Array, b: Array) -> Array:
        out = a.copy()
        if part.size >= strided.MANY:
            strided.assign(out[index], b)
        elif part.size:
            out[index] = b
        return out

    return run


def concatenate(*xs: Spec, axis: int) -> Rule:
    if max(x.size for x in xs) < strided.MANY:
        return lambda *arrays: np.concatenate(arrays, axis)
    (whole,), steps = assemble.concatenate.infer(xs, {"axis": axis}), (1,) * xs[0].ndim
    places = [views.as_slices(start, steps, x.shape) for x, start in zip(xs, assemble.part_starts(xs, axis))]

    def run(*arrays: Array) -> Array:
        out = np.empty(whole.shape, whole.dtype)
        for place, a in zip(places, arrays):
            strided.assign(out[place], a)
        return out

    return run


def _rows(x: Shape, index: Shape, axis: int) -> tuple[Callable[[dt.Array], dt.Array], int]:
    """With `x` as a matrix whose rows move whole: a function from `index` to row numbers, and their width."""
    rank = 1 + max(a for a, size in enumerate(index) if size != 1 or a == axis)
    strides = dense_strides(x[:rank])
    others = [a for a in range(rank) if a != axis and x[a] > 1]

    def rows(i: dt.Array) -> dt.Array:
        i = np.minimum(np.maximum(i.reshape(index[:rank]), 0), x[axis] - 1) * strides[axis]
        for a in others:
            i = i + np.arange(0, x[a] * strides[a], strides[a]).reshape(-1, *(1,) * (rank - a - 1))
        return i.ravel()

    return rows, math.prod(x[rank:])


def gather(x: Spec, index: Spec, *, axis: int, unique: bool) -> Rule:
    if index.size == index.shape[axis]:
        return lambda a, i: a.take(i.reshape(-1), axis, None, "clip")
    (rows, width), shape = _rows(x.shape, index.shape, axis), selected("gather", x.shape, index.shape, axis)
    return lambda a, i: a.reshape(-1, width).take(rows(i), 0).reshape(shape)


def scatter(op: Scatter, index: Spec, x: Spec, updates: Spec, *, axis: int, unique: bool) -> Rule:
    if not updates.size:
        return lambda i, a, u: a
    (rows, width), ufunc = _rows(x.shape, index.shape, axis), op.ufunc
    drifts = may_drift(op, x, updates, axis, unique)

    def run(i: dt.Array, a: dt.Array, u: dt.Array) -> dt.Array:
        at = rows(i)
        dtype = widened(x.dtype) if drifts and np.bincount(at).max() > SHORT_SUM else x.dtype
        out = a.astype(dtype, order="C")
        table, u = out.reshape(-1, width), np.ascontiguousarray(u, dtype).reshape(-1, width)
        if ufunc is None:
            table[at] = u
        elif width >= 256:
            for row, update in zip(map(table.__getitem__, at.tolist()), u):
                ufunc(row, update, out=row)
        else:  # `at` is ten times faster on flat arrays
            flat = at if width == 1 else (at[:, None] * width + np.arange(width)).ravel()
            ufunc.at(out.reshape(-1), flat, u.reshape(-1))
        return out.astype(x.dtype, copy=False)

    return run
