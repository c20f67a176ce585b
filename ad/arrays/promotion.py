"""From what users pass to the canonical operands of a primitive: NumPy 2's promotion."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback.arrays as xp
from pullback.core import dtypes as dt
from pullback.core.devices import resolve
from pullback.core.staging import is_staging
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, OutOfRangeError
from pullback.ops import scalar
from pullback.ops.elementwise import Elementwise
from pullback.ops.transfer import place
from pullback.ops.views import literal

ArrayLike = Any


def operand(x: ArrayLike) -> Tensor:
    """`x` as a tensor. Scalars and lists go with any device, and a NumPy array counts as being on the CPU."""
    if isinstance(x, Tensor):
        return x
    if type(x) in dt.OF_PYTHON and not (type(x) is int and x.bit_length() > 63):
        return literal(x, dt.OF_PYTHON[type(x)])
    if isinstance(x, np.number | np.bool_) and x.dtype in dt.ALL:
        return literal(x, dt.as_dtype(x.dtype))
    if isinstance(x, list | tuple | range | np.generic | int | float | complex):
        return xp.conversion.unplaced(x)
    return xp.asarray(x, device="cpu" if isinstance(x, np.ndarray) else None)


def beside(x: ArrayLike, *others: object) -> Tensor:
    """`operand(x)`, on the device of `others` if it has none. An op on it alone would use the default."""
    y = operand(x)
    engine = next((other.engine for other in others if isinstance(other, Tensor) and other.engine), None)
    return place(y, engine) if engine else y


def inexact(x: ArrayLike, dtype: dt.DTypeLike = None) -> Tensor:
    """`x` as a floating or complex tensor, of the precision of `dtype`. Integers give float64."""
    x = operand(x)
    if dtype is not None:
        return convert(x, (dt.complex_of if x.dtype.kind == "c" else dt.inexact_of)(dt.as_dtype(dtype)))
    return x if x.spec.dtype.kind in "fc" else convert(x, dt.float64)


def real_float(name: str, x: ArrayLike) -> Tensor:
    """`x` as a real floating tensor. Integers give float64."""
    y = inexact(x)
    if y.dtype.kind == "c":
        raise DTypeError(f"{name} is defined for real numbers; got {y.dtype}. Pass x.real or abs(x)")
    return y


_WIDENED = {"b": dt.int64, "i": dt.int64, "u": dt.uint64}


def accumulating(x: ArrayLike, dtype: dt.DTypeLike) -> Tensor:
    """`x` in the dtype of its sums and products: `dtype`, or by default its own, with integers in 64 bits."""
    x = operand(x)
    return convert(x, _WIDENED.get(x.spec.dtype.kind, x.spec.dtype) if dtype is None else dt.as_dtype(dtype))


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


def _array(x: ArrayLike, others: Sequence[ArrayLike]) -> Tensor:
    return beside(x, *others) if isinstance(x, list | tuple | range) else operand(x)


def promote(name: str, *values: ArrayLike, dtypes: Sequence[dt.DType] = dt.ALL) -> list[Tensor]:
    """`values` as tensors of one dtype: their common one, or the first of `dtypes` that holds it."""
    if len(values) == 2:  # the common call needs no work
        a, b = values
        same = isinstance(a, Tensor) and isinstance(b, Tensor) and a.spec.dtype is b.spec.dtype
        if same and dtypes is dt.ALL and not (a.weak or b.weak):
            return [a, b]
    parts = [x if isinstance(x, Tensor) or type(x) in dt.OF_PYTHON else _array(x, values) for x in values]
    common = common_dtype(parts)
    dtype = common if common in dtypes else next((d for d in dtypes if np.can_cast(common, d)), None)
    if dtype is None:
        raise DTypeError(f"{name} is defined for {', '.join(map(str, dtypes))}; got {common}")
    try:
        return [convert(x, dtype) if isinstance(x, Tensor) else literal(x, dtype) for x in parts]
    except OverflowError as error:
        raise OutOfRangeError(f"{name}: {error}; convert the tensor to a wider dtype with astype") from None


@functools.lru_cache(4096, typed=True)
def _keeps(op: Elementwise, dtype: dt.DType, other: dt.DType | type) -> bool:
    """Whether `op` takes a tensor of `dtype` as it is, beside another dtype or a type of Python number."""
    beside = other is dtype or (dtype.kind in "fc" and (other is float or other is bool))
    return beside and dtype in op.dtypes


def apply(op: Elementwise, *values: ArrayLike) -> Tensor:
    """Call an elementwise op on promoted `values`."""
    if len(values) < 3:  # the common calls skip promotion
        a, b = values[0], values[-1]
        if isinstance(a, Tensor):
            dtype = a.spec.dtype
            if isinstance(b, Tensor):
                if _keeps(op, dtype, b.spec.dtype):
                    return op(*values)
            elif _keeps(op, dtype, _number_kind(b)):
                return op(a, literal(b, dtype))
        elif isinstance(b, Tensor) and _keeps(op, b.spec.dtype, _number_kind(a)):
            return op(literal(a, b.spec.dtype), b)
    result = op(*promote(op.name, *values, dtypes=op.dtypes))
    return result if result.engine or any(isinstance(x, Tensor) for x in values) else created(result)


def _number_kind(x: object) -> type:
    return float if type(x) is int and x.bit_length() < 64 else type(x)


def created(x: Tensor, device: Any = None) -> Tensor:
    """A new tensor that may have no device yet, on `device` or the default one."""
    return x if is_staging() else place(x, resolve(device))
