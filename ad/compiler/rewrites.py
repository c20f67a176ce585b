"""The core ops' rewrites. Each keeps NaN, infinities and signed zeros, and may return None to pass."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pullback.compiler.simplify import constant, source
from pullback.core.dtypes import is_complex, is_float, is_inexact
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape
from pullback.core.tensor import Tensor
from pullback.ops import assemble, reduce, scalar, views
from pullback.ops.views import broadcasted, literal, reshaped

_RECENT_TERMS = 32  # of a sum, which is as far as a wide stencil reaches


def _uniform(x: Tensor) -> Tensor | None:
    """The 0-d tensor that `x` repeats."""
    made = source(x, views.broadcast)
    x = made[0][0] if made else x
    return None if x.ndim else x


def _moved_uniform(op: Primitive, x: Tensor, **params: Any) -> Tensor | None:
    value = _uniform(x)
    return None if value is None else broadcasted(value, op.infer([x.spec], params)[0].shape)


for _view in (views.reshape, views.transpose, views.slice_):
    _view.def_rewrite(functools.partial(_moved_uniform, _view))


@views.reshape.def_rewrite
def _reshape(x: Tensor, *, shape: Shape) -> Tensor | None:
    made = source(x, views.reshape)
    return reshaped(made[0][0], shape) if made else x if x.shape == shape else None


@views.broadcast.def_rewrite
def _broadcast(x: Tensor, *, shape: Shape) -> Tensor | None:
    if made := source(x, views.broadcast):
        return broadcasted(made[0][0], shape)
    return reshaped(x, shape) if x.shape == shape or (x.ndim and x.size == math.prod(shape)) else None


@views.transpose.def_rewrite
def _transpose(x: Tensor, *, axes: Shape) -> Tensor | None:
    if made := source(x, views.transpose):
        return views.transposed(made[0][0], [made[1]["axes"][axis] for axis in axes])
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return reshaped(x, [x.shape[axis] for axis in axes]) if moved == sorted(moved) else None


@views.slice_.def_rewrite
def _slice_of_one_part(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor | None:
    if not (made := source(x, assemble.concatenate)):
        return None
    parts, axis = made[0], made[1]["axis"]
    first, last = starts[axis], starts[axis] + steps[axis] * (shape[axis] - 1)
    for part, at in zip(parts, assemble.part_starts(parts, axis)):
        if at[axis] <= min(first, last) and max(first, last) < at[axis] + part.shape[axis]:
            within = tuple(start - offset for start, offset in zip(starts, at))
            whole = shape == part.shape and steps == (1,) * x.ndim
            return part if whole else views.slice_(part, starts=within, steps=steps, shape=shape)
    return None


@assemble.unslice.def_rewrite
def _whole_unslice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor | None:
    """A slice that fills the result can only flip axes, and so is its own inverse."""
    return views.slice_(x, starts=starts, steps=steps, shape=shape) if x.shape == shape else None


@views.lookup.def_rewrite
def _lookup(x: Tensor, index: Tensor) -> Tensor | None:
    value = literal(0, x.dtype) if not x.size else reshaped(x, ()) if x.size == 1 else _uniform(x)
    return None if value is None else broadcasted(value, index.shape)


def _trivial_reduction(op: reduce.Reduction, x: Tensor, **params: Any) -> Tensor | None:
    shape = op.infer([x.spec], params)[0].shape
    if not x.size:
        return broadcasted(literal(op.ufunc.identity, x.dtype), shape)
    return reshaped(x, shape) if x.size == math.prod(shape) else None


for _reduction in (reduce.reduce_sum, reduce.reduce_prod, reduce.reduce_max, reduce.reduce_min):
    _reduction.def_rewrite(functools.partial(_trivial_reduction, _reduction))


def _undone(inner: Primitive, position: int, x: Tensor) -> Tensor | None:
    made = source(x, inner)
    return broadcasted(made[0][position], x.shape) if made else None


scalar.negative.def_rewrite(functools.partial(_undone, scalar.negative, 0))
scalar.conj.def_rewrite(functools.partial(_undone, scalar.conj, 0))
scalar.real.def_rewrite(functools.partial(_undone, scalar.complex, 0))
scalar.imag.def_rewrite(functools.partial(_undone, scalar.complex, 1))
scalar.cast.def_rewrite(lambda x, *, dtype: x if x.dtype is dtype else None)
scalar.stop_gradient.def_rewrite(lambda x: x)


def _is_regular(x: Tensor) -> bool:
    """Whether `x` is a known number that is neither zero nor infinite nor NaN."""
    value = constant(x)
    return value is not None and bool(value != 0 and np.isfinite(value))


@scalar.multiply.def_rewrite
def _times_one(a: Tensor, b: Tensor) -> Tensor | None:
    if is_complex(a.dtype):  # (inf + 0j) * (1 + 0j) has a NaN part
        return None
    return a if constant(b) == 1 else b if constant(a) == 1 else None


def _is_negative_zero(x: Tensor) -> bool:
    value = constant(x)
    parts = () if value is None else (value.real, value.imag) if is_complex(x.dtype) else (value,)
    return bool(parts) and all(part == 0 and np.signbit(part) for part in parts)


scalar.add.def_rewrite(lambda a, b: a if _is_negative_zero(b) else b if _is_negative_zero(a) else None)


def _joined(a: Tensor, b: Tensor) -> Tensor | None:
    """The sum of two written slices that share out an axis between them, as a concatenation."""
    made = [found for x in (a, b) if (found := source(x, assemble.unslice))]
    if len(made) < 2 or a.shape != b.shape or any(set(params["steps"]) != {1} for _, params in made):
        return None
    ((first,), at_first), ((second,), at_second) = sorted(made, key=lambda found: found[1]["starts"])
    for axis, cut in enumerate(first.shape):
        shapes = [assemble.resized(a.shape, axis, size) for size in (cut, a.shape[axis] - cut)]
        fits = [first.shape, second.shape] == shapes and at_second["starts"][axis] == cut
        if fits and not at_first["starts"][axis]:
            return assemble.concatenate(first, second, axis=axis) + literal(0, a.dtype)  # as -0.0 + 0.0 was
    return None


@scalar.add.def_rewrite
def _transposed_roll(a: Tensor, b: Tensor) -> Tensor | None:
    """Cotangents arrive one by one, so the other of the two slices may be any recent term of the sum `a`."""
    if not (is_inexact(b.dtype) and source(b, assemble.unslice)):
        return None
    later: list[Tensor] = []
    while len(later) < _RECENT_TERMS and (made := source(a, scalar.add)):
        a, term = made[0]
        if (joined := _joined(term, b)) is not None:
            return functools.reduce(scalar.add, later[::-1], a + joined)
        later.append(term)
    joined = _joined(a, b)
    return None if joined is None else functools.reduce(scalar.add, later[::-1], joined)


@scalar.zmul.def_rewrite
def _zmul(a: Tensor, b: Tensor) -> Tensor | None:
    return scalar.multiply(a, b) if _is_regular(a) or _is_regular(b) else None


scalar.zdiv.def_rewrite(lambda a, b: scalar.divide(a, b) if _is_regular(b) else None)


@scalar.divide.def_rewrite
def _over_power_of_two(a: Tensor, b: Tensor) -> Tensor | None:
    if not is_float(a.dtype) or not _is_regular(b):
        return None
    mantissa, exponent = math.frexp(constant(b))
    return a * (1 / constant(b)) if abs(mantissa) == 0.5 and abs(exponent) < 100 else None


@scalar.pow.def_rewrite
def _small_power(a: Tensor, b: Tensor) -> Tensor | None:
    exponent = constant(b)
    if exponent not in (1, 2, 3, 4):
        return None
    return a if exponent == 1 else a * a if exponent == 2 else a * a * (a if exponent == 3 else a * a)
