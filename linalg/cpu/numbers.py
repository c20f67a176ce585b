"""Real or complex numbers in generated code, and the arrays that hold them."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from pullback.extend import DType, is_complex, native, real_of

Value = native.Value
Index: TypeAlias = "native.Value | int"


class Number:
    """Its real part and, if it is complex, its imaginary part. A plain value or a float is real."""

    def __init__(self, *parts: native.Value) -> None:
        self.parts, self.real = parts, parts[0]

    def __add__(self, other: Number) -> Number:
        return Number(*(a + b for a, b in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: Number) -> Number:
        return Number(*(a - b for a, b in zip(self.parts, other.parts, strict=True)))

    def __neg__(self) -> Number:
        return Number(*(-part for part in self.parts))

    def __mul__(self, other: Number | native.Value | float) -> Number:
        if not isinstance(other, Number):
            return Number(*(part * other for part in self.parts))
        if len(self.parts) == 1:
            return other * self.real
        (a, b), (c, d) = self.parts, other.parts
        return Number(a.intrinsic("fmuladd", c, -(b * d)), a.intrinsic("fmuladd", d, b * c))

    def __truediv__(self, other: Number | native.Value | float) -> Number:
        if not isinstance(other, Number):
            return Number(*(part / other for part in self.parts))
        if len(other.parts) == 1:
            return self / other.real
        unit = other / other.peak()  # so that the divisor is never squared
        return self * (unit.conj() / unit.square()) / other.peak()

    def plus(self, a: Number, b: Number) -> Number:
        """`self + a * b`, with fused roundings."""
        if len(self.parts) == 1:
            return Number(a.real.intrinsic("fmuladd", b.real, self.real))
        (p, q), (r, s), (x, y) = a.parts, b.parts, self.parts
        return Number(
            p.intrinsic("fmuladd", r, q.intrinsic("fmuladd", -s, x)),
            p.intrinsic("fmuladd", s, q.intrinsic("fmuladd", r, y)),
        )

    def conj(self, really: bool = True) -> Number:
        return Number(self.real, *(-part for part in self.parts[1:])) if really else self

    def size(self) -> native.Value:
        """|re| + |im|, by which LAPACK chooses pivots."""
        return sum(map(abs, self.parts[1:]), abs(self.real))

    def peak(self) -> native.Value:
        """The larger of |re| and |im|, or NaN."""
        first, last = abs(self.real), abs(self.parts[-1])
        return ((first > last) | (first != first)).select(first, last)

    def square(self) -> native.Value:
        """The square of the magnitude."""
        return sum((part * part for part in self.parts[1:]), self.real * self.real)

    def like(self, real: native.Value | float) -> Number:
        """A real number, with as many parts as this one."""
        b, dtype = self.real.builder, self.real.dtype
        return Number(
            *(b.value(part, dtype).spread(self.real.lanes) for part in (real, 0)[: len(self.parts)])
        )

    def where(self, condition: native.Value, other: Number | float) -> Number:
        """This number where `condition` holds, else `other`."""
        other = other if isinstance(other, Number) else self.like(other)
        return Number(*map(condition.select, self.parts, other.parts))


class Batch(NamedTuple):
    """An operand, a result or scratch memory, whose every part of an element has a lane for each matrix."""

    address: native.Value
    dtype: DType
    lanes: int = 1

    @property
    def parts(self) -> int:
        return 1 + is_complex(self.dtype)

    def after(self, count: Index) -> Batch:
        """What lies past that many elements."""
        return self._replace(address=self.address + count * (self.dtype.itemsize * self.lanes))

    def _places(self, index: Index) -> list[tuple[native.Pointer, native.Value | None]]:
        pointer, offsets = self.address.pointer(real_of(self.dtype)), None
        if isinstance(index, Value) and index.lanes > 1:
            own = index.builder.vector(range(self.lanes), index.dtype)
            index, offsets = 0, index * (self.parts * self.lanes) + own
        return [
            (pointer + index * (self.parts * self.lanes) + i * self.lanes, offsets) for i in range(self.parts)
        ]

    def at(self, index: Index) -> Number:
        """An element, by its place in C order. Each lane may have its own."""
        return Number(*(pointer.load(self.lanes, None, offsets) for pointer, offsets in self._places(index)))

    def put(self, index: Index, x: Number | native.Value) -> None:
        parts = x.parts if isinstance(x, Number) else (x, x.builder.value(0))
        for (pointer, offsets), part in zip(self._places(index), parts):
            pointer.store(part.astype(pointer.dtype).spread(self.lanes), None, offsets)


class Matrix:
    """Memory as rows and columns, which are `steps` elements apart. By default it is dense, in C order."""

    def __init__(
        self, cells: Batch, rows: Index, columns: Index, steps: tuple[Index, Index] | None = None
    ) -> None:
        self.cells, self.rows, self.columns, self.steps = cells, rows, columns, steps or (columns, 1)

    @property
    def T(self) -> Matrix:
        return Matrix(self.cells, self.columns, self.rows, self.steps[::-1])

    @property
    def rest(self) -> Batch:
        """What lies after it, if it is dense."""
        return self.cells.after(self.rows * self.columns)

    def _place(self, at: tuple[Index, Index]) -> Index:
        return at[0] * self.steps[0] + at[1] * self.steps[1]

    def __getitem__(self, at: tuple[Index, Index]) -> Number:
        return self.cells.at(self._place(at))

    def __setitem__(self, at: tuple[Index, Index], x: Number | native.Value) -> None:
        self.cells.put(self._place(at), x)


class Sum:
    """A running total."""

    def __init__(self, like: Number) -> None:
        self._parts = [like.real.builder.variable(part) for part in like.like(0).parts]

    def add(self, a: Number, b: Number) -> None:
        """Add `a * b`."""
        for variable, part in zip(self._parts, self.value.plus(a, b).parts):
            variable.value = part

    @property
    def value(self) -> Number:
        return Number(*(variable.value for variable in self._parts))
