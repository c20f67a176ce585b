"""NumPy's code for the ops that only move or make up elements."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from pullback.core.dtypes import Array, int64
from pullback.core.primitive import Rule
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.cpu import strided
from pullback.ops.views import as_slices

_FILLED = 1024  # elements; for so few, filling an array takes a fifth of the time of making a view


def reshape(x: Spec, *, shape: Shape) -> Rule:
    return partial(strided.reshape, shape=shape) if x.size >= strided.MANY else lambda a: a.reshape(shape)


def transpose(x: Spec, *, axes: Shape) -> Rule:
    return lambda a: a.transpose(axes)


def broadcast(x: Spec, *, shape: Shape) -> Rule:
    steps = [step * x.dtype.itemsize * (size > 1) for size, step in zip(x.shape, dense_strides(x.shape))]
    strides = (0,) * (len(shape) - x.ndim) + tuple(steps)

    def view(a: Array) -> Array:  # `broadcast_to` takes five times as long
        if not (a.flags.c_contiguous and a.size):
            return np.broadcast_to(a, shape)
        out: Array = np.ndarray(shape, a.dtype, a, 0, strides)
        out.setflags(write=False)
        return out

    def fill(a: Array) -> Array:
        out = np.empty(shape, x.dtype)
        out[...] = a
        return out

    return view if x.ndim or math.prod(shape) > _FILLED else fill


def slice_(x: Spec, **params: Shape) -> Rule:
    index = as_slices(**params)
    return lambda a: a[index]


def iota(*, size: int) -> Rule:
    return lambda: np.arange(size, dtype=int64)


def lookup(x: Spec, index: Spec) -> Rule:
    return lambda a, i: np.take(a, i, mode="clip")
