"""The public transforms. They pad, crop and scale around the unscaled primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import pullback as pb
from pullback.extend import COMPLEX, FLOAT, INEXACT, as_axes, as_shape, complex_of, operand
from pullback.fft.ops import Axes, c2c, c2r, family, r2c

Norm = Literal["backward", "ortho", "forward"] | None
Sizes = Sequence[int] | None


def _prepared(
    name: str, x: Any, s: Any, axes: Any, kind: Literal["complex", "real", "half"]
) -> tuple[pb.Tensor, Axes, Axes]:
    """`x` padded or cropped, its axes, and the signal's sizes. `kind` says what `x` is to hold."""
    x = operand(x)
    x = x if x.dtype in INEXACT else x.astype(pb.float64)
    given = None if s is None else as_shape(name, s)
    axes = as_axes(name, range(-len(given), 0) if axes is None and given is not None else axes, x.ndim)
    if not axes and kind != "complex":
        raise pb.ShapeError(f"{name}: a real transform needs at least one axis; got none of {x.spec}")
    sizes = [x.shape[axis] for axis in axes]
    if given is None:
        sizes[-1:] = [2 * (sizes[-1] - 1)] if kind == "half" else sizes[-1:]
    elif len(given) != len(axes):
        raise pb.ShapeError(f"{name}: s and axes must have one length; got {given} and {axes}")
    else:
        # Only `s`, and not `n`, reads -1 as the whole axis.
        sizes = [size if n == -1 and isinstance(s, Sequence) else n for size, n in zip(sizes, given)]
    if min(sizes, default=1) < 1:
        raise pb.ShapeError(f"{name}: each length must be at least 1; got {tuple(sizes)} for {x.spec}")
    wanted = dict(zip(axes, [*sizes[:-1], sizes[-1] // 2 + 1] if kind == "half" else sizes))
    shape = tuple(wanted.get(axis, size) for axis, size in enumerate(x.shape))
    if shape != x.shape:
        x = x[tuple(map(slice, shape))]
        x = pb.pad(x, [(0, new - old) for new, old in zip(shape, x.shape)])
    return x, axes, tuple(sizes)


def _scaled(name: str, y: pb.Tensor, sizes: Axes, norm: Norm, inverse: bool) -> pb.Tensor:
    if norm not in (None, "backward", "ortho", "forward"):
        raise pb.ArgumentError(f"{name}: norm must be 'backward', 'ortho' or 'forward'; got {norm!r}")
    power = 0.5 if norm == "ortho" else float(inverse != (norm == "forward"))
    scale = math.prod(sizes) ** -power
    return y if scale == 1 else y * scale


def _complex(name: str, x: Any, s: Any, axes: Any, norm: Norm, inverse: bool) -> pb.Tensor:
    x, axes, sizes = _prepared(name, x, s, axes, "complex")
    z = x.astype(complex_of(x.dtype))
    return _scaled(name, c2c(z, axes=axes, inverse=inverse) if axes else z, sizes, norm, inverse)


def _from_real(name: str, x: Any, s: Any, axes: Any, norm: Norm, inverse: bool = False) -> pb.Tensor:
    x, axes, sizes = _prepared(name, x, s, axes, "real")
    if x.dtype in COMPLEX:
        raise pb.DTypeError(f"{name} takes real input; got {x.dtype}. Use fft or fftn, or pass x.real")
    y = r2c(x, axes=axes)
    return _scaled(name, y.conj() if inverse else y, sizes, norm, inverse)


def _to_real(name: str, x: Any, s: Any, axes: Any, norm: Norm, inverse: bool = True) -> pb.Tensor:
    x, axes, sizes = _prepared(name, x, s, axes, "half")
    z = x.astype(complex_of(x.dtype))
    return _scaled(name, c2r(z if inverse else z.conj(), axes=axes, size=sizes[-1]), sizes, norm, inverse)


@family.composite(INEXACT)
def fft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> pb.Tensor:
    """The discrete Fourier transform along `axis`, which is first padded or cropped to `n`."""
    return _complex("fft", x, n, axis, norm, inverse=False)


@family.composite(INEXACT)
def ifft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> pb.Tensor:
    """The inverse of `fft`."""
    return _complex("ifft", x, n, axis, norm, inverse=True)


@family.composite(INEXACT)
def fft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> pb.Tensor:
    """`fftn` over the last two axes."""
    return _complex("fft2", x, s, axes, norm, inverse=False)


@family.composite(INEXACT)
def ifft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> pb.Tensor:
    """The inverse of `fft2`."""
    return _complex("ifft2", x, s, axes, norm, inverse=True)


@family.composite(INEXACT)
def fftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> pb.Tensor:
    """`fft` over `axes`: by default the last `len(s)`, or all."""
    return _complex("fftn", x, s, axes, norm, inverse=False)


@family.composite(INEXACT)
def ifftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> pb.Tensor:
    """The inverse of `fftn`."""
    return _complex("ifftn", x, s, axes, norm, inverse=True)


@family.composite(FLOAT)
def rfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> pb.Tensor:
    """The first `n // 2 + 1` terms of the `fft` of a real signal."""
    return _from_real("rfft", x, n, axis, norm)


@family.composite(INEXACT)
def irfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> pb.Tensor:
    """The inverse of `rfft`: a real signal of length `n`, which is even unless given."""
    return _to_real("irfft", x, n, axis, norm)


@family.composite(FLOAT)
def rfft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> pb.Tensor:
    """`rfftn` over the last two axes."""
    return _from_real("rfft2", x, s, axes, norm)


@family.composite(INEXACT)
def irfft2(x: Any, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None) -> pb.Tensor:
    """The inverse of `rfft2`."""
    return _to_real("irfft2", x, s, axes, norm)


@family.composite(FLOAT)
def rfftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> pb.Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _from_real("rfftn", x, s, axes, norm)


@family.composite(INEXACT)
def irfftn(x: Any, /, s: Sizes = None, axes: Sizes = None, norm: Norm = None) -> pb.Tensor:
    """The inverse of `rfftn`."""
    return _to_real("irfftn", x, s, axes, norm)


@family.composite(INEXACT)
def hfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> pb.Tensor:
    """The real spectrum, of length `n`, of a Hermitian signal whose first half is `x`."""
    return _to_real("hfft", x, n, axis, norm, inverse=False)


@family.composite(FLOAT)
def ihfft(x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = None) -> pb.Tensor:
    """The inverse of `hfft`."""
    return _from_real("ihfft", x, n, axis, norm, inverse=True)
