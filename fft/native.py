"""Transforms of any size as native CPU code, reduced to short passes and elementwise kernels."""

from __future__ import annotations

import math

import numpy as np

import pullback as pb
from pullback.extend import Spec, complex_of, native, real_of
from pullback.fft import ops
from pullback.fft.ops import Axes
from pullback.fft.passes import Lines, one_pass, prime_factors, roots
from pullback.fft.steps import MAX_RADIX

_BUFFER_BYTES = 1 << 18  # a vector of signals then stays in the second-level cache
_MAX_ROWS = 1024  # of a signal that is cut; so many fit that buffer in any vector
_SPLIT = 128  # points from which a lone signal gains by being cut into many, to fill the vectors


def _fits_a_pass(x: Spec, axis: int, points: int) -> bool:
    real = real_of(x.dtype)
    lanes = native.vector_lanes(real)
    if points >= _SPLIT and 2 * x.size <= lanes * x.shape[axis]:
        return False
    return (
        2 * points * lanes * real.itemsize <= _BUFFER_BYTES
        and max(prime_factors(points), default=1) <= MAX_RADIX
    )


def _span(x: pb.Tensor, axis: int, *bounds: int | None) -> pb.Tensor:
    return x[(slice(None),) * axis + (slice(*bounds),)]


def _padded(x: pb.Tensor, axis: int, count: int) -> pb.Tensor:
    return pb.pad(x, [(0, count * (i == axis)) for i in range(x.ndim)])


def _along(table: np.ndarray, x: pb.Tensor, axis: int) -> pb.Tensor:
    return pb.asarray(table.reshape(-1, *(1,) * (x.ndim - axis - 1)).astype(complex_of(x.dtype)))


def _in_two(x: Spec, axis: int, inverse: bool) -> native.Routine:
    """Bailey's four steps: the signal, as a matrix, is transformed by columns, twisted, and then by rows."""
    size, after, dtype = Lines.of(x, axis)
    divisors = (d for d in range(min(math.isqrt(size), _MAX_ROWS), 1, -1) if size % d == 0)
    rows, columns = (first := next(divisors)), size // first
    source, target = Lines(rows, columns * after, dtype), Lines(rows, after, dtype)
    down = one_pass(x.size // rows, source, target, inverse, twists=columns)
    across = c2c(x.with_shape((x.size // (size * after), columns, rows * after)), axes=(1,), inverse=inverse)
    assert across is not None
    held = 0 if across.overwrites == 0 else -(-x.nbytes // 64) * 64

    def emit(code: native.Assembler, z: native.Address, out: native.Address, scratch: native.Address) -> None:
        down.emit(code, z, scratch if held else out, scratch + held)
        across.emit(code, scratch if held else out, out, scratch + held)

    return native.Routine("kernel fft", emit, held + max(down.scratch, across.scratch))


def _smooth(least: int) -> int:
    """A size of at least `least` with small factors."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15))


def _by_convolution(z: pb.Tensor, axis: int, inverse: bool) -> pb.Tensor:
    """Bluestein's method: `2 j k = j**2 + k**2 - (k - j)**2` makes any transform a convolution."""
    size, wide = z.shape[axis], _smooth(2 * z.shape[axis] - 1)
    chirp = roots(2 * size, (-1 if inverse else 1) * np.arange(size) ** 2, pb.complex128)
    response = np.concatenate([chirp, np.zeros(wide - 2 * size + 1), chirp[:0:-1]]).conj()
    factor, spectrum = _along(chirp, z, axis), _along(np.fft.fft(response, norm="forward"), z, axis)
    z = ops.c2c(_padded(z * factor, axis, wide - size), axes=(axis,), inverse=False)
    return _span(ops.c2c(z * spectrum, axes=(axis,), inverse=True), axis, size) * factor


def c2c(x: Spec, *, axes: Axes, inverse: bool) -> native.Routine | None:
    *others, axis = axes
    size = x.shape[axis]
    if others:
        return native.traced(
            lambda z: [
                ops.c2c(ops.c2c(z, axes=(axis,), inverse=inverse), axes=tuple(others), inverse=inverse)
            ],
            x,
        )
    if _fits_a_pass(x, axis, size):
        return one_pass(x.size // size, Lines.of(x, axis), Lines.of(x, axis), inverse)
    if max(prime_factors(size)) <= MAX_RADIX:
        return _in_two(x, axis, inverse)
    return native.traced(lambda z: [_by_convolution(z, axis, inverse)], x)


def _untangled(z: pb.Tensor, axis: int, inverse: bool) -> pb.Tensor:
    """What `steps.write_unfold` does, or `write_fold`, to all terms from the first to the middle one."""
    half, mirror = z.shape[axis] - 1, pb.flip(z, axis).conj()
    turns = -1j * roots(2 * half, np.arange(half + 1), pb.complex128)
    return z + mirror + (z - mirror) * _along(turns.conj() if inverse else turns, z, axis)


def r2c(x: Spec, *, axes: Axes) -> native.Routine | None:
    *others, axis = axes
    size = x.shape[axis]
    if not others and size % 2 == 0 and _fits_a_pass(x, axis, size // 2):
        source = Lines.of(x, axis)
        return one_pass(
            x.size // size, source, Lines(size // 2 + 1, source.after, complex_of(x.dtype)), False
        )

    def composed(signal: pb.Tensor) -> pb.Tensor:
        if others:
            return ops.c2c(ops.r2c(signal, axes=(axis,)), axes=tuple(others), inverse=False)
        if size % 2:
            whole = ops.c2c(signal.astype(complex_of(x.dtype)), axes=axes, inverse=False)
            return _span(whole, axis, size // 2 + 1)
        pairs = _span(signal, axis, 0, None, 2) * 0.5 + _span(signal, axis, 1, None, 2) * 0.5j
        z = ops.c2c(pairs, axes=axes, inverse=False)
        return _untangled(pb.concat([z, _span(z, axis, 1)], axis=axis), axis, inverse=False)

    return native.traced(lambda signal: [composed(signal)], x)


def c2r(x: Spec, *, axes: Axes, size: int) -> native.Routine | None:
    *others, axis = axes
    if not others and size % 2 == 0 and _fits_a_pass(x, axis, size // 2):
        source = Lines.of(x, axis)
        return one_pass(x.size // source.length, source, Lines(size, source.after, real_of(x.dtype)), True)

    def composed(half: pb.Tensor) -> pb.Tensor:
        if others:
            return ops.c2r(ops.c2c(half, axes=tuple(others), inverse=True), axes=(axis,), size=size)
        k = pb.reshape(pb.arange(size // 2 + 1), (-1, *(1,) * (x.ndim - axis - 1)))
        half = pb.where((k == 0) | (2 * k == size), half.real, half)
        if size % 2:
            whole = _padded(ops.weighted(half, axis, size, 2.0), axis, size // 2)
            return ops.c2c(whole, axes=axes, inverse=True).real
        z = ops.c2c(_span(_untangled(half, axis, inverse=True), axis, size // 2), axes=axes, inverse=True)
        return pb.reshape(pb.stack([z.real, z.imag], axis=axis + 1), ops.resized(x.shape, axis, size))

    return native.traced(lambda half: [composed(half)], x)
