"""Vectors of real or complex elements as they lie in memory, where the parts of a complex one alternate."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.core.dtypes import float64
from pullback.cpu.ir import Builder, Pointer, Value


def exchanged(x: Value) -> Value:
    """With the two parts of each element in each other's place."""
    return x.shuffle(i ^ 1 for i in range(x.lanes))


def signed(x: Value, real: int, imaginary: int) -> Value:
    """With each part times its sign."""
    return x if real == imaginary == 1 else x * x.builder.vector([real, imaginary] * (x.lanes // 2), x.dtype)


def joined(parts: Sequence[Value]) -> Value:
    """Scalars or short vectors, a power of two of them, as one vector."""
    if parts[0].lanes == 1:
        parts = [a.spread(2).shuffle([0, 2], b.spread(2)) for a, b in zip(parts[::2], parts[1::2])]
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


class Dot:
    """A running sum of products, element by element. Complex parts meet only when it is read."""

    def __init__(self, b: Builder, zero: Value, is_complex: bool) -> None:
        self._sums = [b.variable(zero) for _ in range(1 + is_complex)]

    def add(self, x: Value, y: Value) -> None:
        for i, total in enumerate(self._sums):
            total.value = x.intrinsic("fmuladd", exchanged(y) if i else y, total.value)

    def value(self, sign_x: Value | int = 1, sign_y: Value | int = 1) -> Value:
        """The sums, as if the imaginary parts of the factors had been multiplied by these signs."""
        if len(self._sums) == 1:
            return self._sums[0].value
        straight, crossed = (total.value for total in self._sums)
        real = straight - exchanged(straight) * sign_x * sign_y
        imaginary = crossed * sign_y + exchanged(crossed) * sign_x
        return real.shuffle([i // 2 * 2 + i % 2 * real.lanes for i in range(real.lanes)], imaginary)


def add_slices(b: Builder, source: Pointer, count: Value, stride: Value) -> Value:
    """The sum of `count` vectors or numbers that lie `stride` apart, in double precision."""
    total = b.variable(source[0].astype(float64))
    with b.loop(1, count) as i:
        total.value += source[i * stride].astype(float64)
    return total.value.astype(source.dtype)
