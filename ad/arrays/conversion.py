"""Tensors from what users already have: lists, NumPy arrays and other libraries' arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from pullback.arrays.joining import stack
from pullback.arrays.promotion import ArrayLike, convert, created
from pullback.core import dtypes as dt
from pullback.core.devices import Device, following, resolve
from pullback.core.eager import is_eager
from pullback.core.engine import BackendKind
from pullback.core.spec import MAX_RANK, Spec
from pullback.core.tensor import DLPACK_DEVICES, Tensor
from pullback.errors import ArgumentError, DeviceError, DTypeError, OutOfRangeError, ShapeError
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
    requires_grad: bool = False,
) -> Tensor:
    """`obj` as a tensor: a number, nested lists of numbers or tensors, or any library's array.

    Tensors and CUDA arrays stay where they are unless `device` is given; the rest go to the default
    device. Memory that someone could write to is copied. `copy=False` shares it instead, or raises if
    it cannot: the caller then promises not to write to it while the tensor is in use.
    """
    wanted = None if dtype is None else dt.as_dtype(dtype)
    if isinstance(obj, Tensor):
        x = obj.weakened(False)
        if copy and x.engine and is_eager([x]):  # it may share another library's memory
            x = scalar.where(views.literal(True, dt.bool_), x, x)
    elif isinstance(obj, np.ndarray | list | tuple) or not _on_cuda(obj):
        x = unplaced(obj, wanted, copy)
    else:
        x = from_dlpack(obj, copy=copy)
    if copy is False:
        target = x.device if device is None else resolve(device)
        if target is not (x.engine or resolve("cpu")) or (wanted is not None and wanted is not x.dtype):
            raise ArgumentError("asarray: another dtype or device needs a copy; leave out copy=False")
    x = x if wanted is None else convert(x, wanted)
    x = created(x) if device is None else transfer(x, engine=resolve(device))
    if requires_grad:
        from pullback.transforms.tape import requiring_grad

        return requiring_grad(x)
    return x


asarray.__module__ = "pullback"  # pickles call it by this name, which outlives any layout of the files


def array(
    obj: ArrayLike,
    /,
    dtype: dt.DTypeLike = None,
    *,
    copy: bool | None = True,
    ndmin: int = 0,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`asarray` with NumPy's defaults for `array`, and at least `ndmin` axes."""
    x = asarray(obj, dtype, device=device, copy=copy)
    return asarray(views.reshaped(x, (1,) * (ndmin - x.ndim) + x.shape), requires_grad=requires_grad)


def copy(x: ArrayLike, /) -> Tensor:
    """The same values, in memory that no other library shares. Derivatives pass through."""
    return asarray(x, copy=True)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """Another library's array as a tensor on the same device: a snapshot, or with `copy=False` a view."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not (hasattr(x, "__dlpack__") or _on_cuda(x)):
        raise DTypeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__ method; use asarray")
    target = resolve(device)
    if not hasattr(x, "__dlpack__"):  # the CUDA array interface names no device
        home = target.name if target.kind is BackendKind.CUDA else "cuda"
    elif _on_cuda(x):
        home = f"cuda:{x.__dlpack_device__()[1]}"
    elif (code := x.__dlpack_device__()[0]) in _HOST_MEMORY:
        home = "cpu"
    else:
        raise DeviceError(f"from_dlpack: DLPack device type {int(code)} is not CPU or CUDA; move the array")
    engine = target if target.name == home else resolve(home)
    return asarray(Tensor(*engine.from_dlpack(x, copy), engine), device=device, copy=copy and None)


_HOST_MEMORY = (DLPACK_DEVICES[BackendKind.CPU], 3)  # 3 is page-locked


def _on_cuda(obj: Any) -> bool:
    if hasattr(obj, "__dlpack_device__"):
        return bool(obj.__dlpack_device__()[0] == DLPACK_DEVICES[BackendKind.CUDA])
    return hasattr(obj, "__cuda_array_interface__")


def unplaced(obj: ArrayLike, dtype: dt.DType | None = None, copy: bool | None = None) -> Tensor:
    """Host data as a tensor that has no device yet. A list of tensors is stacked where they are."""
    kinds = _leaf_types([obj])
    if any(hasattr(kind, "filled") and hasattr(kind, "mask") for kind in kinds):
        raise DTypeError(
            "asarray: a masked array would lose its mask; pass x.filled(value), or use x.mask in pb.where"
        )
    if isinstance(obj, list | tuple):
        if copy is False:
            raise ArgumentError(f"asarray: a {type(obj).__name__} must be copied; leave out copy=False")
        if any(issubclass(kind, Tensor) for kind in kinds):
            parts = [_part(x, dtype) for x in obj]
            if len({x.shape for x in parts}) > 1:
                raise ShapeError(_RAGGED)
            with following(parts):
                return stack(parts)
    data = _host_array(obj, dtype)
    target = data.dtype.newbyteorder("=") if dtype is None else dtype
    shareable = data.dtype == target and data.flags.aligned
    if copy is False and (not shareable or isinstance(obj, int | float | complex | np.generic)):
        raise ArgumentError(
            "asarray: only an aligned array of the same dtype and native byte order can be shared; "
            "leave out copy=False"
        )
    fresh = isinstance(obj, list | tuple | range)
    if not (shareable and (fresh or copy is False or (not copy and _is_frozen(data)))):
        data = np.array(
            data.real if data.dtype.kind == "c" and target.kind in "fiu" else data, target, order="C"
        )
    spec = Spec(data.shape, data.dtype)
    return Tensor(data.view(spec.dtype), spec, None)  # a view, so that reshaping the source leaves it alone


_RAGGED = "asarray: the nested lists are ragged; pad them to one length, or keep a list of tensors"


def _part(obj: Any, dtype: dt.DType | None) -> Tensor:
    """An entry of a list that holds tensors. Python numbers give way to the dtype of those."""
    if isinstance(obj, Tensor):
        return obj if dtype is None else convert(obj, dtype)
    return unplaced(obj, dtype).weakened(dtype is None and _leaf_types([obj]) <= dt.OF_PYTHON.keys())


def _leaf_types(level: Any) -> set[type]:
    """The types of what nested lists hold."""
    found: set[type] = set()
    for _ in range(MAX_RANK + 1):
        kinds = set(map(type, level))
        nested = tuple(kind for kind in kinds if issubclass(kind, list | tuple))
        found |= kinds.difference(nested)
        if not nested:
            break
        level = list(itertools.chain.from_iterable(x for x in level if isinstance(x, nested)))
    return found


def _is_frozen(data: Any) -> bool:
    """Whether the memory under an array is read-only, as that of `bytes` or a read-only file map is."""
    while isinstance(data, np.ndarray):
        data = data.base
    return isinstance(data, bytes) or (type(data).__name__ == "mmap" and memoryview(data).readonly)


def _host_array(obj: Any, dtype: dt.DType | None) -> dt.Array:
    """`obj` as a NumPy array whose dtype is supported or, if `dtype` is given, converts to it."""
    if hasattr(obj, "toarray"):
        raise DTypeError("asarray: tensors are dense; convert the sparse matrix with x.toarray()")
    try:
        data = np.asarray(obj)
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise ShapeError(_RAGGED) from None
        raise
    kind = data.dtype.kind
    if kind in "SUT":
        raise DTypeError(
            "asarray: tensors hold numbers, not strings; parse them first, as with x.astype(float)"
        )
    if kind == "O":
        if strange := {type(x).__name__ for x in data.flat if not hasattr(x, "__float__")} - {"complex"}:
            raise DTypeError(
                f"asarray: tensors hold numbers, not objects such as {min(strange)}; pass a number, "
                "an array or nested lists of them"
            )
        if dtype is None:
            raise DTypeError(
                "asarray: object arrays and integers beyond 64 bits have no dtype; pass dtype=pb.float64"
            )
    elif kind not in "biufc":
        raise DTypeError(f"asarray: dtype {data.dtype} is not numeric; convert it, or pick a field, in NumPy")
    elif dtype is None and data.dtype.newbyteorder("=") not in dt.ALL:
        nearest = "complex128" if kind == "c" else "float32" if data.itemsize < 4 else "float64"
        raise DTypeError(f"asarray: {data.dtype} is not supported; pass dtype=pb.{nearest} to convert it")
    if (
        dtype is None
        or data.dtype == dtype
        or (kind != "O" and not isinstance(obj, list | tuple | int | float))
    ):
        return data
    try:  # from the Python numbers themselves, which may not have survived the dtype that NumPy chose
        return np.asarray(obj, dtype)
    except (OverflowError, ValueError) as error:
        raise OutOfRangeError(f"asarray: {error}; pass a wider dtype") from None
    except TypeError:
        raise DTypeError(f"asarray: these values do not convert to {dtype}; pass a complex dtype") from None
