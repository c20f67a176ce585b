"""From what users pass to the canonical operands of a primitive: NumPy 2's promotion."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.arrays.foreign import RAGGED, adopted, from_host, leaf_types, on_cuda
from pullback.core import dtypes as dt
from pullback.core.devices import Device, following, resolve
from pullback.core.failure import Failure
from pullback.core.staging import is_staging
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from pullback.ops import scalar
from pullback.ops.assemble import concatenate
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard
from pullback.ops.transfer import place, transfer
from pullback.ops.views import literal, reshaped

ArrayLike = Any

_WIDEN = "convert the tensor to a wider dtype with astype"


class Whole(NamedTuple):
    """The form of a weak int that arithmetic made: see `numbers.py`."""

    as_float: Tensor | None  # right even where the int is out of range, or is a fraction
    negated: bool


def is_number(x: object) -> bool:
    """Whether `x` is a Python number, or a weak tensor that stands for one."""
    return type(x) in dt.OF_PYTHON or (isinstance(x, Tensor) and x.weak)


def operand(x: ArrayLike) -> Tensor:
    """`x` as a tensor. Scalars and lists go with any device, and a NumPy array counts as being on the CPU."""
    if isinstance(x, Tensor):
        return x.weakened(False) if x.weak else x
    if type(x) in dt.OF_PYTHON and not (type(x) is int and x.bit_length() > 63):
        return literal(x, dt.OF_PYTHON[type(x)])
    if isinstance(x, np.number | np.bool_) and x.dtype in dt.ALL:
        return literal(x, dt.as_dtype(x.dtype))
    if isinstance(x, list | tuple | range | np.generic | int | float | complex):
        return unplaced(x)
    if isinstance(x, np.ndarray):
        return transfer(unplaced(x), engine=resolve("cpu"))
    return adopted(x, None, None) if on_cuda(x) else created(unplaced(x))


def unplaced(obj: ArrayLike, dtype: dt.DType | None = None, copy: bool | None = None) -> Tensor:
    """Host data as a tensor that has no device yet. A list of tensors is stacked where they are."""
    kinds = leaf_types([obj])
    if any(hasattr(kind, "filled") and hasattr(kind, "mask") for kind in kinds):
        raise DTypeError(
            "asarray: a masked array would lose its mask; pass x.filled(value), or use x.mask in pb.where"
        )
    if isinstance(obj, list | tuple) and copy is False:
        raise ArgumentError(f"asarray: a {type(obj).__name__} must be copied; leave out copy=False")
    if not any(issubclass(kind, Tensor) for kind in kinds):
        return from_host(obj, dtype, copy)
    parts = [_entry(x, dtype) for x in obj]
    if len({x.shape for x in parts}) > 1:
        raise ShapeError(RAGGED)
    with following(parts):
        return concatenate(*(reshaped(x, (1, *x.shape)) for x in promote("asarray", *parts)), axis=0)


def _entry(obj: Any, dtype: dt.DType | None) -> Tensor:
    """An entry of a list that holds tensors. Python numbers give way to the dtype of those."""
    if isinstance(obj, Tensor):
        return obj if dtype is None else fitted("asarray", obj, dtype)
    return unplaced(obj, dtype).weakened(dtype is None and leaf_types([obj]) <= dt.OF_PYTHON.keys())


def beside(x: ArrayLike, *others: object) -> Tensor:
    """`operand(x)`, on the device of `others` if it has none. An op on it alone would use the default."""
    y = operand(x)
    engine = next((other.engine for other in others if isinstance(other, Tensor) and other.engine), None)
    return place(y, engine) if engine else y


def inexact(x: ArrayLike, dtype: dt.DTypeLike = None) -> Tensor:
    """`x` as a floating or complex tensor, of the precision of `dtype`. Integers give float64."""
    x = operand(x)
    if dtype is not None:
        return convert(x, (dt.complex_of if dt.is_complex(x.dtype) else dt.inexact_of)(dt.as_dtype(dtype)))
    return x if dt.is_inexact(x.spec.dtype) else convert(x, dt.float64)


def real_float(name: str, x: ArrayLike) -> Tensor:
    """`x` as a real floating tensor. Integers give float64."""
    y = inexact(x)
    if dt.is_complex(y.dtype):
        raise DTypeError(f"{name} is defined for real numbers; got {y.dtype}. Pass x.real or abs(x)")
    return y


def accumulating(x: ArrayLike, dtype: dt.DTypeLike) -> Tensor:
    """`x` in the dtype of its sums and products: `dtype`, or by default its own, with integers in 64 bits."""
    x = operand(x)
    if dtype is not None:
        return convert(x, dt.as_dtype(dtype))
    return x if dt.is_inexact(x.spec.dtype) else convert(x, dt.traits(x.spec.dtype).accumulates_in)


def convert(x: Tensor, dtype: dt.DType) -> Tensor:
    """`x` in `dtype`. A real dtype takes the real part."""
    if x.spec.dtype is dtype:
        return x
    if isinstance(x.form, Whole) and x.form.as_float is not None and dt.is_inexact(dtype):
        return convert(x.form.as_float, dtype)
    if dt.is_complex(x.dtype) and not dt.is_complex(dtype):
        return x != 0 if dtype is dt.bool_ else convert(scalar.real(x), dtype)
    if not dt.is_complex(x.dtype) and dt.is_complex(dtype):
        return scalar.complex(convert(x, dt.real_of(dtype)), literal(0, dt.real_of(dtype)))
    return scalar.cast(x, dtype=dtype)


def fitted(name: str, x: Tensor, dtype: dt.DType) -> Tensor:
    """`convert`, where a weak int that `dtype` cannot hold raises, as the Python int would."""
    if x.weak and x.dtype is not dtype and dt.is_integer(x.dtype) and dt.is_integer(dtype):
        limits, given = np.iinfo(dtype), operand(x)
        message = f"{name}: Python integer {{detail}} out of bounds for {dtype}; {_WIDEN}"
        x = guard(
            given, (given < limits.min) | (given > limits.max), Failure(OutOfRangeError, message), given
        )
    return convert(x, dtype)


@functools.lru_cache(1024)
def _common(*kinds: Any) -> dt.DType:
    return dt.as_dtype(
        np.result_type(*(kind() if isinstance(kind, type) else np.dtype(kind) for kind in kinds))
    )


def _promotes_as(x: Tensor | complex) -> type | str:
    if not isinstance(x, Tensor):
        return type(x)
    return type(x.dtype.type().item()) if x.weak else x.spec.dtype.char


def common_dtype(values: Sequence[Tensor | complex]) -> dt.DType:
    """The dtype that tensors and Python numbers promote to."""
    return _common(*map(_promotes_as, values))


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
        return [fitted(name, x, dtype) if isinstance(x, Tensor) else literal(x, dtype) for x in parts]
    except OverflowError as error:
        raise OutOfRangeError(f"{name}: {error}; {_WIDEN}") from None


def apply(op: Elementwise, *values: ArrayLike) -> Tensor:
    """Call an elementwise op on promoted `values`."""
    result = op(*promote(op.name, *values, dtypes=op.dtypes))
    return result if result.engine or any(isinstance(x, Tensor) for x in values) else created(result)


def created(x: Tensor, device: Device | None = None) -> Tensor:
    """A new tensor that may have no device yet, on `device` or the default one."""
    return x if is_staging() else place(x, resolve(device))
