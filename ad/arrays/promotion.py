"""From what users pass to the canonical operands of a primitive: NumPy 2's promotion, and axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback.arrays as xp
from pullback.core import dtypes as dt
from pullback.core.devices import resolve
from pullback.core.spec import Shape
from pullback.core.staging import is_staging
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, AxisError, DTypeError
from pullback.ops import scalar
from pullback.ops.elementwise import Elementwise
from pullback.ops.transfer import place
from pullback.ops.views import literal

ArrayLike = Any
Axes = int | Sequence[int] | None


def operand(x: ArrayLike) -> Tensor:
    """`x` as a tensor. Scalars go with any device, and a NumPy array counts as being on the CPU."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, np.generic):
        return literal(x, dt.as_dtype(x.dtype))
    if isinstance(x, int | float | complex):
        return literal(x, dt.as_dtype(np.result_type(x)))
    return xp.asarray(x, device="cpu" if isinstance(x, np.ndarray) else None)


def convert(x: Tensor, dtype: dt.DType) -> Tensor:
    """`x` in `dtype`. A real dtype takes the real part."""
    if x.spec.dtype is dtype:
        return x
    if x.dtype.kind == "c" and dtype.kind != "c":
        return x != 0 if dtype is dt.bool_ else convert(scalar.real(x), dtype)
    if x.dtype.kind != "c" and dtype.kind == "c":
        return scalar.complex(convert(x, dt.real_of(dtype)), literal(0, dt.real_of(dtype)))
    return scalar.cast(x, dtype=dtype)


@functools.lru_cache(1024)
def _common(*kinds: Any) -> dt.DType:
    return dt.as_dtype(
        np.result_type(*(kind() if isinstance(kind, type) else np.dtype(kind) for kind in kinds))
    )


_PYTHON_OF = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def common_dtype(values: Sequence[Tensor | complex]) -> dt.DType:
    """The dtype that tensors and Python numbers promote to."""
    return _common(
        *[
            type(x)
            if not isinstance(x, Tensor)
            else _PYTHON_OF[x.dtype.kind]
            if x.weak
            else x.spec.dtype.char
            for x in values
        ]
    )


def promote(name: str, *values: ArrayLike, dtypes: Sequence[dt.DType] = dt.ALL) -> list[Tensor]:
    """`values` as tensors of one dtype: their common one, or the first of `dtypes` that holds it."""
    parts = [x if isinstance(x, Tensor) or type(x) in dt.OF_PYTHON else operand(x) for x in values]
    common = common_dtype(parts)
    dtype = common if common in dtypes else next((d for d in dtypes if np.can_cast(common, d)), None)
    if dtype is None:
        raise DTypeError(f"{name} is defined for {', '.join(map(str, dtypes))}; got {common}")
    try:
        return [convert(x, dtype) if isinstance(x, Tensor) else literal(x, dtype) for x in parts]
    except OverflowError as error:
        raise _OutOfRangeError(f"{name}: {error}; convert the tensor to a wider dtype with astype") from None


class _OutOfRangeError(ArgumentError, OverflowError):
    """A Python integer does not fit the dtype that it is used with."""


def apply(op: Elementwise, *values: ArrayLike) -> Tensor:
    """Call an elementwise op on promoted `values`."""
    try:
        dtype = values[0].spec.dtype
        canonical = values[-1].spec.dtype is dtype and len(values) < 3 and dtype in op.dtypes
    except AttributeError:
        canonical = False
    if canonical:
        return op(*values)
    result = op(*promote(op.name, *values, dtypes=op.dtypes))
    return result if result.engine or any(isinstance(x, Tensor) for x in values) else created(result)


def created(x: Tensor, device: Any = None) -> Tensor:
    """A new tensor that may have no device yet, on `device` or the default one."""
    return x if is_staging() else place(x, resolve(device))


def as_axis(name: str, axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    try:
        index = operator.index(axis)
    except TypeError:
        raise DTypeError(f"{name}: an axis must be an integer; got {axis!r}") from None
    if not -ndim <= index < ndim:
        raise AxisError(f"{name}: axis {index} is out of range for a tensor with {ndim} axes")
    return index % ndim


def as_axes(name: str, axis: Axes, ndim: int) -> Shape:
    """Distinct axes counted from the front, in the order given. None means all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(
        [as_axis(name, a, ndim) for a in (axis if isinstance(axis, tuple | list | range) else (axis,))]
    )  # type: ignore[arg-type]
    if len(set(axes)) != len(axes):
        raise AxisError(f"{name}: axes {axis} name one axis twice")
    return axes


def as_shape(name: str, shape: Any) -> Shape:
    """An int or a sequence of ints as a tuple of Python ints."""
    try:
        return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    except TypeError:
        raise DTypeError(
            f"{name}: a shape must be an integer or a sequence of integers; got {shape!r}"
        ) from None
