"""Making tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback.arrays.promotion import ArrayLike, as_shape, convert, created, operand
from pullback.core import dtypes as dt
from pullback.core.devices import Device, resolve
from pullback.core.spec import Spec
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.ops.transfer import transfer

__all__ = ["asarray", "full", "ones", "zeros"]


def asarray(
    obj: ArrayLike,
    /,
    dtype: dt.DTypeLike = None,
    *,
    device: Device | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`obj` as a tensor. A writable NumPy array is copied, unless `copy=False`."""
    if isinstance(obj, Tensor):
        x = obj if dtype is None else convert(obj, dt.as_dtype(dtype))
    else:
        array = np.array(obj, dtype, copy=copy is not False, order="C" if copy is not False else "K")
        x = Tensor(array, Spec(array.shape, array.dtype), None)
    x = created(x) if device is None else transfer(x, engine=resolve(device))
    if requires_grad:
        from pullback.transforms.tape import requiring_grad

        return requiring_grad(x)
    return x


def full(
    shape: Any, fill_value: ArrayLike, dtype: dt.DTypeLike = None, *, device: Device | None = None
) -> Tensor:
    """A tensor of `shape` with `fill_value` everywhere."""
    value = operand(fill_value) if dtype is None else convert(operand(fill_value), dt.as_dtype(dtype))
    with setting("engine", resolve(device)):
        return created(views.broadcasted(value, as_shape("full", shape)))


def zeros(shape: Any, dtype: dt.DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Any, dtype: dt.DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1.0, dtype, device=device)
