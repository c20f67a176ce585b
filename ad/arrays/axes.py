"""Axes, shapes and sizes as users pass them, checked and made into Python ints."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from pullback.core.spec import Shape
from pullback.errors import AxisError, DTypeError, ShapeError, TracerError

Axes = int | Sequence[int] | None
ShapeLike = SupportsIndex | Iterable[SupportsIndex]
_SEQUENCES = (tuple, list, range)


def as_axis(name: str, axis: SupportsIndex, ndim: int) -> int:
    """`axis` counted from the front."""
    try:
        index = operator.index(axis)
    except TracerError:
        raise
    except TypeError:
        raise DTypeError(f"{name}: an axis must be an integer; got {axis!r}") from None
    if not -ndim <= index < ndim:
        raise AxisError(f"{name}: axis {index} is out of range for a tensor with {ndim} axes")
    return index % ndim


def as_axes(name: str, axis: Axes, ndim: int) -> Shape:
    """Distinct axes counted from the front, in the order given. None means all."""
    if axis is None:
        return tuple(range(ndim))
    if isinstance(axis, int) or not (isinstance(axis, _SEQUENCES) or np.iterable(axis)):
        return (as_axis(name, axis, ndim),)
    axes = tuple([as_axis(name, a, ndim) for a in axis])
    if len(set(axes)) != len(axes):
        raise AxisError(f"{name}: axes {axis} name one axis twice")
    return axes


def as_shape(name: str, shape: Any) -> Shape:
    """An int or a sequence of ints as a tuple of Python ints."""
    try:
        return (
            tuple(map(operator.index, shape))
            if type(shape) is tuple or np.iterable(shape)
            else (operator.index(shape),)
        )
    except TracerError:
        raise
    except TypeError:
        raise DTypeError(f"{name}: needs an integer or a sequence of integers; got {shape!r}") from None


def as_size(name: str, size: SupportsIndex) -> int:
    """A count as a Python int."""
    (count,) = as_shape(name, (size,))
    if count < 0:
        raise ShapeError(f"{name}: a size or a count cannot be negative; got {count}")
    return count
