"""The frequency of each term of a transform, and the order of the terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback.extend import ALL, FLOAT, as_axes, as_shape, operand
from pullback.fft.ops import family


def _cycles(name: str, n: int, d: Any, dtype: Any, device: Any, signed: bool) -> pb.Tensor:
    (n,) = as_shape(name, n)
    if n < 1:
        raise pb.ShapeError(f"{name}: n must be at least 1; got {n}")
    if dtype is not None and dtype not in FLOAT:
        raise pb.DTypeError(f"{name}: dtype must be float32 or float64; got {dtype}")
    k = pb.arange(n if signed else n // 2 + 1, device=device)
    k = pb.where(2 * k < n, k, k - n) if signed else k
    return pb.astype(pb.divide(k, n * d), pb.float64 if dtype is None else dtype)


@family.composite(FLOAT)
def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> pb.Tensor:
    """The frequencies of the `fft` of `n` samples that are `d` apart."""
    return _cycles("fftfreq", n, d, dtype, device, signed=True)


@family.composite(FLOAT)
def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> pb.Tensor:
    """The frequencies of the `rfft` of `n` samples that are `d` apart."""
    return _cycles("rfftfreq", n, d, dtype, device, signed=False)


def _shifted(name: str, x: Any, axes: int | Sequence[int] | None, sign: int) -> pb.Tensor:
    tensor = operand(x)
    axes = as_axes(name, axes, tensor.ndim)
    return (
        pb.roll(tensor, tuple(sign * (tensor.shape[axis] // 2) for axis in axes), axis=axes)
        if axes
        else tensor
    )


@family.composite(ALL)
def fftshift(x: Any, /, axes: int | Sequence[int] | None = None) -> pb.Tensor:
    """A spectrum with its zero frequency moved to the middle of `axes`; by default, of all."""
    return _shifted("fftshift", x, axes, 1)


@family.composite(ALL)
def ifftshift(x: Any, /, axes: int | Sequence[int] | None = None) -> pb.Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
