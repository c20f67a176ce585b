"""Making tensors. Each is a few primitives, so a program computes it where it is used and stores nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np

from pullback.arrays.axes import ShapeLike, as_shape, as_size
from pullback.arrays.conversion import asarray
from pullback.arrays.manipulation import moveaxis
from pullback.arrays.promotion import ArrayLike, beside, convert, created, fitted, operand, promote
from pullback.core import dtypes as dt
from pullback.core.devices import Device, following, resolve
from pullback.core.staging import is_staging
from pullback.core.state import setting
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from pullback.ops import scalar, views
from pullback.ops.transfer import transfer

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "identity",
    "linspace",
    "logspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tri",
    "zeros",
    "zeros_like",
]


def made_on(device: Device | None, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, whose ops have no placed operand, computed on `device`."""
    if device is None:
        return created(make())
    engine = resolve(device)
    if not is_staging():
        with setting("engine", engine):
            return created(make())
    x = make()
    if engine is resolve():
        return x
    # A program runs where its tensors are, so one tensor on that device ties it there.
    return scalar.where(transfer(views.literal(True, dt.bool_), engine=engine), x, x)


def _moved(x: ArrayLike, device: Device | None) -> ArrayLike:
    """A value to make a tensor from, taken to `device` if it is on another."""
    if isinstance(x, np.ndarray):
        return asarray(x, device=device)
    return transfer(x, engine=resolve(device)) if device and isinstance(x, Tensor) and x.engine else x


def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: dt.DTypeLike = None, *, device: Device | None = None
) -> Tensor:
    """A tensor of `shape` with `fill_value` everywhere. Derivatives flow to a tensor's value."""
    sizes = as_shape("full", shape)
    if dtype is not None and type(fill_value) in (bool, int, float):
        try:
            value = views.literal(fill_value, dt.as_dtype(dtype))
        except (OverflowError, ValueError):
            raise OutOfRangeError(f"full: {fill_value} does not fit {np.dtype(dtype)}; widen dtype") from None
    elif dtype is not None and isinstance(fill_value, Tensor):
        value = operand(fitted("full", _moved(fill_value, device), dt.as_dtype(dtype)))
    else:
        value = operand(_moved(fill_value, device))
    result = value.dtype if dtype is None else dt.as_dtype(dtype)
    return made_on(device, lambda: views.broadcasted(convert(value, result), sizes))


def zeros(shape: ShapeLike, dtype: dt.DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(as_shape("zeros", shape), 0.0, dtype, device=device)


def ones(shape: ShapeLike, dtype: dt.DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """A tensor of ones."""
    return full(as_shape("ones", shape), 1.0, dtype, device=device)


def full_like(
    x: ArrayLike,
    /,
    fill_value: ArrayLike,
    dtype: dt.DTypeLike = None,
    *,
    shape: ShapeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """`full`, with the shape, dtype and device of `x` as defaults."""
    if not isinstance(x, np.ndarray):
        x = operand(x)
        device = device or x.engine
    dtype = x.dtype if dtype is None else dtype
    return full(x.shape if shape is None else shape, fill_value, dtype, device=device)


def zeros_like(
    x: ArrayLike,
    /,
    dtype: dt.DTypeLike = None,
    *,
    shape: ShapeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """Zeros, with the shape, dtype and device of `x` as defaults."""
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(
    x: ArrayLike,
    /,
    dtype: dt.DTypeLike = None,
    *,
    shape: ShapeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """Ones, with the shape, dtype and device of `x` as defaults."""
    return full_like(x, 1, dtype, shape=shape, device=device)


# Nothing can fill a tensor in later, so there is no use for uninitialised memory.
empty, empty_like = zeros, zeros_like


def _known(value: Any) -> Any:
    """A bound of `arange` as a Python number. NumPy's conversion refuses to drop a derivative."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = (np.asarray(value) if isinstance(value, Tracer) else value).item()
    if not isinstance(value, int | float):
        raise DTypeError(f"arange: start, stop and step must be real numbers; got {value!r}")
    return value


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: dt.DTypeLike = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """`start`, `start + step`, ... up to but without `stop`. With one bound, it is `stop`."""
    start, stop, step = map(_known, (0, start, step) if stop is None else (start, stop, step))
    whole = all(isinstance(value, int) for value in (start, stop, step))
    if not step or not (whole or math.isfinite((stop - start) / step)):
        raise ArgumentError(f"arange: needs finite bounds and a step that is not 0; got {start, stop, step}")
    size = max(0, -((start - stop) // step) if whole else math.ceil((stop - start) / step))
    size = size or int(start < stop if step > 0 else start > stop)  # the quotient may underflow
    result = dt.as_dtype((int if whole else float) if dtype is None else dtype)
    working = dt.int64 if whole and not dt.is_inexact(result) else dt.float64
    if working is dt.int64 and size and not dt.is_bool(result):
        limits = np.iinfo(result)
        if not all(limits.min <= end <= limits.max for end in (start, start + step * (size - 1))):
            raise OutOfRangeError(f"arange: {start} to {stop} does not fit {result}; widen dtype")
        start, step = ((value + 2**63) % 2**64 - 2**63 for value in (start, step))  # uint64 wraps back

    def make() -> Tensor:
        x = convert(views.iota(size=size), working)
        x = x if step == 1 else x * step
        return convert(x + start if start else x, result)

    return made_on(device, make)


@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = ...,
    endpoint: bool = ...,
    *,
    retstep: Literal[True],
    **more: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def linspace(
    start: ArrayLike, stop: ArrayLike, num: int = ..., endpoint: bool = ..., **more: Any
) -> Tensor: ...
def linspace(  # type: ignore[misc]
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: dt.DTypeLike = None,
    axis: int = 0,
    *,
    device: Device | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`num` evenly spaced values along a new `axis`; with `retstep`, their spacing too.

    Derivatives flow to `start` and `stop`.
    """
    count = as_size("linspace", num)
    ends = promote("linspace", _moved(start, device), _moved(stop, device))
    natural = ends[0].dtype if dt.is_inexact(ends[0].dtype) else dt.float64
    result = natural if dtype is None else dt.as_dtype(dtype)
    low, high = (convert(x, dt.as_dtype(np.promote_types(natural, dt.float64))) for x in ends)
    steps = max(1, count - bool(endpoint))

    def make() -> Tensor:
        i = views.reshaped(views.iota(size=count), (count, *(1,) * max(low.ndim, high.ndim)))
        step = (high - low) / steps
        wide = scalar.isinf(step)  # then the ends have opposite signs, and their weighted sum fits
        x = scalar.where(wide, low * (1 - i / steps) + high * (i / steps), low + i * step)
        x = scalar.where(i == 0, low, scalar.where(i == steps, high, x))
        return convert(scalar.floor(x.real) if dt.is_integer(result) else x, result)

    with following([low, high]):
        x = moveaxis(made_on(device, make), 0, axis)
    if not retstep:
        return x
    spacing = (high - low) / (count - bool(endpoint) if count > bool(endpoint) else math.nan)
    return x, beside(convert(spacing, natural), x)


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: dt.DTypeLike = None,
    axis: int = 0,
    *,
    device: Device | None = None,
) -> Tensor:
    """`base ** linspace(start, stop, num)`."""
    x = base ** linspace(start, stop, num, endpoint, axis=axis, device=device)
    return x if dtype is None else convert(x, dt.as_dtype(dtype))


def _band(name: str, n_rows: int, n_cols: int | None, k: int) -> tuple[Tensor, Tensor]:
    """Each element's column, and the column at which diagonal `k` crosses its row."""
    rows, columns = as_size(name, n_rows), as_size(name, n_rows if n_cols is None else n_cols)
    offset = max(-rows, min(columns, as_shape(name, k)[0]))
    row = views.reshape(views.iota(size=rows), shape=(rows, 1))
    return views.iota(size=columns), row + offset if offset else row


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: dt.DTypeLike = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Ones on diagonal `k`, and zeros elsewhere. Positive `k` is above the main diagonal."""
    return made_on(
        device, lambda: convert(scalar.equal(*_band("eye", n_rows, n_cols, k)), dt.as_dtype(dtype))
    )


def identity(n: int, dtype: dt.DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype, device=device)


def tri(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: dt.DTypeLike = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Ones on and below diagonal `k`, and zeros above it."""
    return made_on(
        device, lambda: convert(scalar.less_equal(*_band("tri", n_rows, n_cols, k)), dt.as_dtype(dtype))
    )


def meshgrid(
    *arrays: ArrayLike, indexing: str = "xy", sparse: bool = False, copy: bool = True
) -> list[Tensor]:
    """Coordinate tensors from coordinate vectors. `"xy"` swaps the first two axes of `"ij"`."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing must be 'xy' or 'ij'; got {indexing!r}")
    xs, axes = [beside(x, *arrays) for x in arrays], list(range(len(arrays)))
    if any(x.ndim > 1 for x in xs):
        raise ShapeError(f"meshgrid: takes vectors; got {', '.join(str(x.spec) for x in xs)}. Use ravel")
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [xs[i].size for i in axes]
    lines = [views.reshaped(x, [x.size if i == j else 1 for j in axes]) for i, x in enumerate(xs)]
    return lines if sparse else [views.broadcasted(x, shape) for x in lines]
