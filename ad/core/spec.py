"""The static type of a tensor: its shape and dtype."""

from __future__ import annotations

import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from pullback.core.dtypes import DType, DTypeLike, as_dtype
from pullback.core.locks import ForkSafeLock
from pullback.errors import OutOfMemoryError, ShapeError

Shape: TypeAlias = tuple[int, ...]
MAX_RANK = 64
MAX_SIZE = 1 << 59  # no machine holds as many elements, and fewer have a size in bytes that fits int64

_interned: dict[tuple[Shape, DType], weakref.ref[Spec]] = {}
_recent: deque[Spec] = deque(maxlen=4096)  # so that the spec of a short-lived result is not made again
_sweep_at = 2 * 4096
_lock = ForkSafeLock()


class Spec:
    """A shape and a dtype. Equal specs are one object, so they hash and compare by identity."""

    __slots__ = ("__weakref__", "dtype", "nbytes", "ndim", "shape", "size")
    shape: Shape
    dtype: DType
    ndim: int
    size: int
    nbytes: int

    def __new__(cls, shape: Iterable[int], dtype: DTypeLike) -> Spec:
        return spec_of(tuple(shape), as_dtype(dtype))

    def with_shape(self, shape: Iterable[int]) -> Spec:
        return spec_of(tuple(shape), self.dtype)

    def with_dtype(self, dtype: DTypeLike) -> Spec:
        return spec_of(self.shape, as_dtype(dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.dtype.name)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def spec_of(shape: Shape, dtype: DType) -> Spec:
    """`Spec(shape, dtype)` for a tuple and a canonical dtype, in a third of the time."""
    reference = _interned.get((shape, dtype))
    return (reference and reference()) or _new_spec(tuple(map(operator.index, shape)), dtype)


def _new_spec(shape: Shape, dtype: DType) -> Spec:
    if len(shape) > MAX_RANK or (shape and min(shape) < 0):
        raise ShapeError(f"a shape needs at most {MAX_RANK} sizes, none negative; got {shape}")
    spec = object.__new__(Spec)
    spec.shape, spec.dtype, spec.ndim, spec.size = shape, dtype, len(shape), math.prod(shape)
    spec.nbytes = spec.size * dtype.itemsize
    if (spec.size or math.prod(filter(None, shape))) >= MAX_SIZE:
        raise OutOfMemoryError(f"a tensor of {spec} is too large for any device; check its shape")
    found = _interned.setdefault((shape, dtype), weakref.ref(spec))()
    if found is None or len(_interned) > _sweep_at:
        found = _replace_dead(spec)
    _recent.append(found)
    return found


def _replace_dead(spec: Spec) -> Spec:
    """The live spec that equals this one. Entries are added without the lock, and never changed without."""
    global _sweep_at
    key = spec.shape, spec.dtype
    with _lock:
        if len(_interned) > _sweep_at:
            for dead in [other for other, reference in _interned.copy().items() if reference() is None]:
                del _interned[dead]
            _sweep_at = 2 * len(_interned)
        found = _interned.setdefault(key, weakref.ref(spec))()
        if found is None:
            found, _interned[key] = spec, weakref.ref(spec)
    return found


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    """NumPy's broadcasting, at any rank, with an error that names the op."""
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(
                    f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast; "
                    "counted from the last axis, sizes must be equal or 1"
                )
    return tuple(result)


def shared_shape(specs: Iterable[Spec]) -> Shape | None:
    """The one shape of those that are not 0-d, or None if they have several."""
    shape: Shape = ()
    for spec in specs:
        if shape and spec.shape and spec.shape != shape:
            return None
        shape = shape or spec.shape
    return shape


def dense_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a C-ordered array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """What selects those items of a tuple, as a tuple even if there is one or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1)) if positions else lambda _: ()
