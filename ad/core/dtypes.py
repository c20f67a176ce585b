"""The dtypes, the sets of them that ops are defined for, and conversions between them."""

from typing import Any, TypeAlias

import numpy as np

from pullback.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = Any
Array: TypeAlias = np.ndarray[Any, Any]


def _named(names: str) -> tuple[DType, ...]:
    return tuple(map(np.dtype, names.split()))


BOOL = (bool_,) = _named("bool")
SIGNED = int8, int16, int32, int64 = _named("int8 int16 int32 int64")
UNSIGNED = uint8, uint16, uint32, uint64 = _named("uint8 uint16 uint32 uint64")
FLOAT = float32, float64 = _named("float32 float64")
COMPLEX = complex64, complex128 = _named("complex64 complex128")
INTEGER = SIGNED + UNSIGNED
INEXACT = FLOAT + COMPLEX
REAL = INTEGER + FLOAT
NUMBER = INTEGER + INEXACT
ORDERED = BOOL + REAL
ALL = BOOL + NUMBER

OF_PYTHON: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}
_CANONICAL = {dtype: dtype for dtype in ALL}


def as_dtype(dtype: DTypeLike) -> DType:
    """The one instance of a supported dtype, so that dtypes compare with `is`."""
    try:
        return _CANONICAL[np.dtype(dtype)]
    except (KeyError, TypeError):
        names = ", ".join(map(str, ALL))
        raise DTypeError(f"dtype {dtype!r} is not supported; use one of {names}") from None


def real_of(dtype: DType) -> DType:
    """The dtype of the real part."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    """The complex dtype of the same precision."""
    return complex64 if inexact_of(dtype) in (float32, complex64) else complex128


def inexact_of(dtype: DType) -> DType:
    """The dtype in which `exp` and its like compute: NumPy's choice, with float32 for its float16."""
    return as_dtype(np.promote_types(dtype, float32))
