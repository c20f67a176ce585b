"""Tensors from what users already have: lists, NumPy arrays and other libraries' arrays."""

from __future__ import annotations

from typing import Any

from pullback.arrays.foreign import adopted, on_cuda
from pullback.arrays.promotion import ArrayLike, convert, created, fitted, unplaced
from pullback.core import dtypes as dt
from pullback.core.devices import Device, resolve
from pullback.core.eager import is_eager
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError
from pullback.ops import scalar, views
from pullback.ops.transfer import transfer

__all__ = ["array", "asarray", "copy", "from_dlpack"]


def asarray(
    obj: ArrayLike,
    /,
    dtype: dt.DTypeLike = None,
    *,
    device: Device | None = None,
    copy: bool | None = None,
    order: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`obj` as a tensor: a number, nested lists of numbers or tensors, or any library's array.

    Tensors and CUDA arrays stay where they are unless `device` is given; the rest go to the default
    device. Memory that someone could write to is copied. `copy=False` shares it instead, or raises if
    it cannot: the caller then promises not to write to it while the tensor is in use. Tensors have no
    memory order, so `order` has no effect.
    """
    wanted = None if dtype is None else dt.as_dtype(dtype)
    if isinstance(obj, Tensor):
        x = fitted("asarray", obj, wanted) if obj.weak and wanted is not None else obj
        x = x.weakened(False)
        if copy and x.engine and is_eager([x]):  # it may share another library's memory
            x = scalar.where(views.literal(True, dt.bool_), x, x)
    elif not on_cuda(obj):
        x = unplaced(obj, wanted, copy)
    else:
        x = from_dlpack(obj, copy=copy)
    if copy is False:
        target = x.device if device is None else resolve(device)
        if target is not (x.engine or resolve("cpu")) or (wanted is not None and wanted is not x.dtype):
            raise ArgumentError("asarray: another dtype or device needs a copy; leave out copy=False")
    x = x if wanted is None else convert(x, wanted)
    x = created(x) if device is None else transfer(x, engine=resolve(device))
    return x._as_leaf() if requires_grad else x


asarray.__module__ = "pullback"  # pickles call it by this name, which outlives any layout of the files


def array(
    obj: ArrayLike,
    /,
    dtype: dt.DTypeLike = None,
    *,
    copy: bool | None = True,
    order: str | None = None,
    ndmin: int = 0,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`asarray` with NumPy's defaults for `array`, and at least `ndmin` axes."""
    x = asarray(obj, dtype, device=device, copy=copy)
    return asarray(views.reshaped(x, (1,) * (ndmin - x.ndim) + x.shape), requires_grad=requires_grad)


def copy(x: ArrayLike, /, order: str | None = None) -> Tensor:
    """The same values, in memory that no other library shares. Derivatives pass through."""
    return asarray(x, copy=True)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """Another library's array as a tensor on the same device: a snapshot, or with `copy=False` a view."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    return asarray(adopted(x, device, copy), device=device, copy=copy and None)
