"""`slide` and `overlap` outside compiled programs: NumPy for what is small, or where nothing compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback.extend import DType, Spec, is_float, native
from pullback.nn.correlation import Axes, Geometry, overlap_op, slide_op
from pullback.nn.correlation_cpu import overlap_routine, slide_routine

Array = NDArray[Any]

_SMALL_WORK = 1 << 15  # multiply-adds that NumPy does in less time than it takes to make the tables
_FEW_CHANNELS = 4  # inputs times outputs, up to which a matrix product is no help


def _windows(x: Array, axes: Axes) -> Array:
    """A view, with the axes (b, g, c, *positions, *taps)."""
    margins = [(max(axis.low, 0), max(axis.high, 0)) for axis in axes]
    whole = (slice(None),) * 3
    if any(map(any, margins)):
        padded = np.zeros((*x.shape[:3], *(a.size + sum(m) for a, m in zip(axes, margins))), x.dtype)
        padded[whole + tuple(slice(m[0], m[0] + a.size) for a, m in zip(axes, margins))] = x
        x = padded
    x = x[whole + tuple(slice(max(-axis.low, 0), None) for axis in axes)]
    steps = list(zip(x.strides[3:], axes))
    return np.lib.stride_tricks.as_strided(
        x,
        (*x.shape[:3], *(axis.positions for axis in axes), *(axis.taps for axis in axes)),
        (*x.strides[:3], *(s * a.stride for s, a in steps), *(s * a.dilation for s, a in steps)),
        writeable=False,
    )


def _by_numpy(x: Array, other: Array, *, axes: Axes, sliding: bool, by_taps: bool) -> Array:
    """One sum over a view of the windows; or `by_taps`, a matrix product for each tap."""
    b, g, c, o, *rest = range(4 + 2 * len(axes))
    p, k = rest[: len(axes)], rest[len(axes) :]
    given, wanted = ([g, o, c, *k], [b, g, o, *p])[:: 1 if sliding else -1]
    windows, taps = _windows(x, axes), tuple(axis.taps for axis in axes)
    if not by_taps:
        total: Array = np.einsum(windows, [b, g, c, *p, *k], other, given, wanted, dtype=_wide(x.dtype))
        return total.astype(x.dtype, copy=False)
    parts = ((tap, windows[(..., *tap)].reshape(*x.shape[:3], -1)) for tap in np.ndindex(taps))
    if sliding:
        total = functools.reduce(np.add, (other[(..., *tap)] @ part for tap, part in parts))
        return total.reshape(*total.shape[:3], *(axis.positions for axis in axes))
    rows = other.reshape(*other.shape[:3], -1)
    total = np.stack([(rows @ part.swapaxes(2, 3)).sum(0) for _, part in parts], -1)
    return total.reshape(*total.shape[:3], *taps)


def _without_overhangs(x: Array, other: Array, axes: Axes, sliding: bool) -> Array:
    """A product for each tap, over just the positions at which it lies inside `x`."""
    taps, positions = tuple(axis.taps for axis in axes), tuple(axis.positions for axis in axes)
    front = (*x.shape[:2], other.shape[1]) if sliding else (*other.shape[1:3], x.shape[2])
    total = np.zeros(front + (positions if sliding else taps), _wide(x.dtype))
    for tap in np.ndindex(taps):
        places = [np.arange(a.positions) * a.stride + k * a.dilation - a.low for a, k in zip(axes, tap)]
        inside = [np.flatnonzero((at >= 0) & (at < a.size)) for a, at in zip(axes, places)]
        elements: Any = (..., *np.ix_(*(at[kept] for at, kept in zip(places, inside))))
        box: Any = (..., *np.ix_(*inside))
        under = x[elements]
        if sliding:
            total[box] += np.einsum("bgc...,goc->bgo...", under, other[(..., *tap)])
        else:
            terms = (part.reshape(*part.shape[:3], -1 if part.size else 0) for part in (under, other[box]))
            total[(..., *tap)] = np.einsum("bgcp,bgop->goc", *terms)
    return total.astype(x.dtype)


def _wide(dtype: DType) -> DType:
    return pb.float64 if is_float(dtype) else dtype


def _plan(x: Spec, other: Spec, axes: Axes, sliding: bool) -> Callable[[Array, Array], Array]:
    shape = Geometry.of(x, other.shape[1 if sliding else 2], axes)
    if shape.work > _SMALL_WORK:
        op, routine = (slide_op, slide_routine) if sliding else (overlap_op, overlap_routine)
        if run := native.as_function(routine(x, other, axes=axes), 2, op.infer((x, other), {"axes": axes})):
            return lambda *arrays: run(*arrays)[0]
    by_taps = shape.work > _SMALL_WORK and shape.inputs * shape.outputs > _FEW_CHANNELS
    padded = functools.partial(_by_numpy, axes=axes, sliding=sliding, by_taps=by_taps)
    if not shape.mending(sliding):
        return padded
    return lambda x, other: (
        padded(x, other) if np.isfinite(other).all() else _without_overhangs(x, other, axes, sliding)
    )


def plan_slide(x: Spec, w: Spec, *, axes: Axes) -> Callable[[Array, Array], Array]:
    return _plan(x, w, axes, True)


def plan_overlap(x: Spec, y: Spec, *, axes: Axes) -> Callable[[Array, Array], Array]:
    return _plan(x, y, axes, False)
