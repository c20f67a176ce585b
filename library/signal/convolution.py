"""Each result is a box cut from the full convolution, which is computed directly or by Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import pullback as pb
from pullback import Tensor
from pullback.extend import ArrayLike, Axes, as_axes, following, inexact, is_complex, is_inexact, operand

Mode = Literal["full", "same", "valid"]
Method = Literal["auto", "direct", "fft"]
Boundary = Literal["fill", "wrap", "symm"]
Box = Sequence[range]

_FFT_COST = 30  # three transforms of n points take as long as this many times n log2(n) multiply-adds
_LEAST_FFT_WORK = 1 << 20  # multiply-adds; below this either way is quick, and the direct one is exact
_PAD_MODES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _operands(name: str, in1: ArrayLike, in2: ArrayLike) -> tuple[Tensor, Tensor]:
    first, second = operand(in1), operand(in2)
    with following([first, second]):
        dtype = pb.result_type(first, second)
        a, b = pb.asarray(first, dtype), pb.asarray(second, dtype)
    if a.ndim != b.ndim:
        raise pb.ShapeError(f"{name}: the operands need equally many axes; got {a.spec} and {b.spec}")
    return a, b


def _box(name: str, mode: Mode, shape: Sequence[int], other: Sequence[int]) -> Box:
    sizes = list(zip(shape, other))
    if mode == "full":
        return [range(n + k - 1) for n, k in sizes]
    if mode == "same":
        return [range((k - 1) // 2, (k - 1) // 2 + n) for n, k in sizes]
    if mode != "valid":
        raise pb.ArgumentError(f"{name}: mode must be 'full', 'same' or 'valid'; got {mode!r}")
    if any(n < k for n, k in sizes) and any(n > k for n, k in sizes):
        raise pb.ShapeError(f"{name}: for 'valid', one of {shape} and {other} must fit inside the other")
    return [range(min(n, k) - 1, max(n, k)) for n, k in sizes]


def _direct(a: Tensor, b: Tensor, box: Box) -> Tensor:
    if not a.ndim:
        return a * b
    a, b = (a, b) if a.size >= b.size else (b, a)
    margins = [(k - 1 - part.start, part.stop - n) for n, k, part in zip(a.shape, b.shape, box)]
    return pb.nn.conv(a[None], pb.flip(b)[None, None], padding=margins)[0]


def _fast_length(size: int) -> int:
    """The least product of twos, threes and fives that is at least `size`."""
    bits = size.bit_length()
    odd: list[int] = [3**i * 5**j for i in range(bits) for j in range(bits - i)]
    return min(factor << (-(-size // factor) - 1).bit_length() for factor in odd)


def _by_fft(a: Tensor, b: Tensor, axes: Sequence[int], box: Box) -> Tensor:
    a, b = inexact(a), inexact(b)
    if not axes:
        return a * b
    # What wraps around may land anywhere before the box.
    needed = [
        max(a.shape[i] + b.shape[i] - 1 - part.start, part.stop, a.shape[i], b.shape[i])
        for i, part in zip(axes, box)
    ]
    lengths = [_fast_length(n) for n in needed]
    there, back = (pb.fft.fftn, pb.fft.ifftn) if is_complex(a.dtype) else (pb.fft.rfftn, pb.fft.irfftn)
    full = back(there(a, lengths, axes) * there(b, lengths, axes), lengths, axes)
    cuts = {i: slice(part.start, part.stop) for i, part in zip(axes, box)}
    return full[tuple(cuts.get(i, slice(None)) for i in range(a.ndim))]


def _convolved(name: str, a: Tensor, b: Tensor, mode: Mode, method: Method) -> Tensor:
    box = _box(name, mode, a.shape, b.shape)
    if method not in ("auto", "direct", "fft"):
        raise pb.ArgumentError(f"{name}: method must be 'auto', 'direct' or 'fft'; got {method!r}")
    if not (a.size and b.size):
        raise pb.ShapeError(f"{name}: neither operand may be empty; got {a.spec} and {b.spec}")
    if method == "auto":
        work, points = math.prod(map(len, box)) * min(a.size, b.size), math.prod(part.stop for part in box)
        method = "fft" if work > max(_FFT_COST * points * math.log2(points), _LEAST_FFT_WORK) else "direct"
    with following([a]):
        if method == "fft" and is_inexact(a.dtype):
            return _by_fft(a, b, range(a.ndim), box)
        return _direct(a, b, box)


def convolve(in1: ArrayLike, in2: ArrayLike, mode: Mode = "full", method: Method = "auto") -> Tensor:
    """The convolution: all of it, the middle in the shape of `in1` ("same"), or where no padding enters.

    "auto" takes Fourier transforms where they are faster. Integers are always summed directly, and exactly.
    """
    return _convolved("convolve", *_operands("convolve", in1, in2), mode, method)


def correlate(in1: ArrayLike, in2: ArrayLike, mode: Mode = "full", method: Method = "auto") -> Tensor:
    """`convolve`, with `in2` reversed and conjugated."""
    a, b = _operands("correlate", in1, in2)
    return _convolved("correlate", a, pb.flip(b).conj(), mode, method)


def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: Mode = "full", axes: Axes = None) -> Tensor:
    """`convolve` by Fourier transforms, along `axes`. The other axes broadcast."""
    a, b = _operands("fftconvolve", in1, in2)
    chosen = as_axes("fftconvolve", axes, a.ndim)
    if any(m != n and 1 not in (m, n) and i not in chosen for i, (m, n) in enumerate(zip(a.shape, b.shape))):
        raise pb.ShapeError(f"fftconvolve: {a.spec} and {b.spec} must broadcast off the axes {chosen}")
    along = sorted(i for i in chosen if 1 not in (a.shape[i], b.shape[i]))  # elsewhere it is a product
    box = _box("fftconvolve", mode, [a.shape[i] for i in along], [b.shape[i] for i in along])
    if not (a.size and b.size):
        return inexact(pb.zeros_like(a, shape=0))
    y = _by_fft(a, b, along, box)
    middle = (slice((m - n) // 2, (m - n) // 2 + n) for m, n in zip(y.shape, a.shape))
    return y[tuple(middle)] if mode == "same" else y


def _planar(
    name: str, a: Tensor, b: Tensor, mode: Mode, boundary: Boundary, fillvalue: ArrayLike, late: bool
) -> Tensor:
    """With `late`, "same" rounds the middle of an even `b` up."""
    if a.ndim != 2 or not (a.size and b.size):
        raise pb.ShapeError(f"{name}: needs two matrices that are not empty; got {a.spec} and {b.spec}")
    if boundary not in _PAD_MODES:
        raise pb.ArgumentError(f"{name}: boundary must be 'fill', 'wrap' or 'symm'; got {boundary!r}")
    box = _box(name, mode, a.shape, b.shape)
    if mode == "same" and late:
        box = [range(k // 2, k // 2 + n) for n, k in zip(a.shape, b.shape)]
    if mode == "valid" or (boundary == "fill" and isinstance(fillvalue, int | float) and fillvalue == 0):
        return _direct(a, b, box)
    margins = [(k - 1 - part.start, part.stop - n) for n, k, part in zip(a.shape, b.shape, box)]
    options = {"constant_values": fillvalue} if boundary == "fill" else {}
    padded = pb.pad(a, margins, _PAD_MODES[boundary], **options)  # type: ignore[arg-type]
    return _direct(padded, b, _box(name, "valid", padded.shape, b.shape))


def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: Mode = "full", boundary: Boundary = "fill", fillvalue: ArrayLike = 0
) -> Tensor:
    """`convolve` of matrices. Beyond its edges, `in1` is `fillvalue`, periodic ("wrap") or mirrored."""
    return _planar("convolve2d", *_operands("convolve2d", in1, in2), mode, boundary, fillvalue, False)


def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: Mode = "full", boundary: Boundary = "fill", fillvalue: ArrayLike = 0
) -> Tensor:
    """`convolve2d`, with `in2` reversed and conjugated."""
    a, b = _operands("correlate2d", in1, in2)
    return _planar("correlate2d", a, pb.flip(b).conj(), mode, boundary, fillvalue, True)
