"""A contraction of dense tensors as loops over strided axes, and as a strided GEMM. For any backend."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from pullback.core.dtypes import Array, DType
from pullback.core.spec import Shape, Spec

Labels = tuple[Shape, Shape, Shape]  # of the two operands and the result
Conj = tuple[bool, bool]
Sizes = Mapping[int, int]

PLAIN, TRANSPOSED, ADJOINT = range(3)  # cuBLAS's codes, and SciPy's
_WIDE = 64  # rows or columns enough for a GEMM to run at speed, if the others are left to a loop
_FEW, _LONG = 4, 4096  # a GEMM pads so few rows and columns to a whole tile, and copies all those terms
_RESULT = 2
_ALIGNMENT = 256  # bytes, which every BLAS is content with


class _Address(Protocol):
    def __add__(self, nbytes: int, /) -> Self: ...


A = TypeVar("A", bound=_Address)


class Axis(NamedTuple):
    """One loop, with its stride in elements in each tensor. The stride is 0 in a tensor that lacks it."""

    size: int
    strides: Shape


def strided_axes(terms: Sequence[Shape], sizes: Sizes) -> list[Axis]:
    """The loops over dense tensors with these labels. Labels that are neighbours everywhere share one."""
    strides: dict[int, list[int]] = {}
    for tensor, term in enumerate(terms):
        stride = 1
        for label in reversed(term):
            if sizes[label] != 1:
                strides.setdefault(label, [0] * len(terms))[tensor] = stride
                stride *= sizes[label]
    axes: list[Axis] = []
    for label, steps in strides.items():
        if axes and steps == [axes[-1].size * step for step in axes[-1].strides]:
            axes[-1] = Axis(axes[-1].size * sizes[label], axes[-1].strides)
        else:
            axes.append(Axis(sizes[label], tuple(steps)))
    return axes


def extent(axes: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def offsets(axes: Iterable[Axis], tensor: int) -> Array:
    """Of every point of these axes, which are innermost first, in one tensor."""
    found = np.zeros(1, np.int64)
    for size, strides in axes:
        found = np.add.outer(np.arange(size) * strides[tensor], found).ravel()
    return found


def by_role(axes: Sequence[Axis]) -> tuple[list[Axis], list[Axis], list[Axis], list[Axis]]:
    """The batch axes, the rows (of the first operand), the columns (of the second) and the summed axes."""
    rows, columns, inner = ([axis for axis in axes if not axis.strides[lacking]] for lacking in (1, 0, 2))
    return [axis for axis in axes if all(axis.strides)], rows, columns, inner


class Gemm(NamedTuple):
    """A column-major BLAS call `c = op(x) @ op(y)`, repeated over `loops`.

    `x` and `y` are the operands, in reverse order if `swapped`. The loops' strides are for x, y and c.
    """

    swapped: bool
    ops: tuple[int, int]
    m: int
    n: int
    k: int
    leading: tuple[int, int, int]
    loops: tuple[Axis, ...]

    @property
    def fits_32_bits(self) -> bool:
        """Whether BLAS's integers hold its sizes."""
        return max(self.m, self.n, self.k, *self.leading, extent(self.loops)) < 1 << 31


def is_few_long_sums(m: int, n: int, k: int) -> bool:
    """Whether a CPU's BLAS does better column by column, if each sum runs along memory in both operands."""
    return max(m, n) <= _FEW and k >= _LONG


def as_gemm(labels: Labels, sizes: Sizes, conj: Conj = (False, False)) -> Gemm | None:
    """The largest GEMM that works on the tensors where they lie, if there is one. No size may be 0."""
    axes = strided_axes(labels, sizes)
    batch, rows, columns, inner = by_role(axes)
    if len(inner) > 1:
        return None
    unit = Axis(1, (0, 0, 0))
    k, found = inner[0] if inner else unit, []
    for row, column, swapped in itertools.product(rows or [unit], columns or [unit], (False, True)):
        x, y, m, n = (1, 0, column, row) if swapped else (0, 1, row, column)
        forms = _matrix(m, k, x, conj[x]), _matrix(k, n, y, conj[y]), _matrix(m, n, 2, False)
        if forms[0] and forms[1] and forms[2] and forms[2][0] == PLAIN:
            others = (axis for axis in (*batch, *rows, *columns) if axis not in (row, column))
            loops = tuple(Axis(size, (steps[x], steps[y], steps[2])) for size, steps in others)
            ops, leading = (forms[0][0], forms[1][0]), (forms[0][1], forms[1][1], forms[2][1])
            found.append(Gemm(swapped, ops, m.size, n.size, k.size, leading, loops))
    return max(found, key=lambda gemm: gemm.m * gemm.n, default=None)


def _matrix(rows: Axis, columns: Axis, tensor: int, conj: bool) -> tuple[int, int] | None:
    """The op and the leading dimension by which BLAS sees this matrix. It conjugates only a transpose."""
    if rows.strides[tensor] <= 1 and not conj:
        return PLAIN, columns.strides[tensor] or rows.size
    if columns.strides[tensor] <= 1:
        return ADJOINT if conj else TRANSPOSED, rows.strides[tensor] or columns.size
    return None


def _is_fast(gemm: Gemm | None) -> bool:
    """Whether it is one strided batch, with no narrow matrices that a copy would have made wide."""
    if gemm is None or len(gemm.loops) != 1:
        return gemm is not None and not gemm.loops
    x, y, _ = gemm.loops[0].strides
    return bool((y or gemm.m >= _WIDE) and (x or gemm.n >= _WIDE))


def gemm_labels(labels: Labels, sizes: Sizes, conj: Conj = (False, False)) -> Labels:
    """Orders of the labels in which the contraction is one batch of GEMMs, with the least to permute."""
    weights = [math.prod([sizes[label] for label in term]) for term in labels]
    members = [frozenset(term) for term in labels]
    everywhere = members[0] & members[1] & members[2]
    subsets = sorted(_SUBSETS, key=lambda moved: sum([weights[i] for i in moved]))
    for moved in subsets:
        # Each group of labels takes its order from a tensor that stays, if it is in one.
        leaders = sorted(range(3), key=moved.__contains__)
        batch = tuple([label for label in labels[leaders[0]] if label in everywhere])
        options: list[list[Shape]] = [[term] for term in labels]
        for i in moved:
            first, second = (
                tuple([k for k in labels[min(i, j, key=leaders.index)] if k not in members[3 - i - j]])
                for j in range(3)
                if j != i
            )
            options[i] = [batch + first + second, batch + second + first][: 1 + any(conj)]
        for a, b, c in itertools.product(*options):
            if _is_fast(as_gemm((a, b, c), sizes, conj)):
                return a, b, c
    raise AssertionError("with every tensor permuted, any contraction is a GEMM")


_SUBSETS = [subset for count in range(4) for subset in itertools.combinations(range(3), count)]


class Permutation(NamedTuple):
    """A copy of one tensor of a contraction, into the order that GEMM needs or, for the result, out of it."""

    tensor: int  # 0 and 1 are the operands, and 2 is the result
    source: Spec
    axes: Shape
    offset: int  # of the tensor in GEMM's order, in scratch memory


class Arrangement(NamedTuple):
    """A contraction as one batch of GEMMs, between the permutations that it needs."""

    gemm: Gemm
    permutations: list[Permutation]
    scratch: int

    def run(
        self,
        multiply: Callable[[A, A, A], object],
        copies: Sequence[Callable[[A, A], object]],
        places: Sequence[A],
        scratch: A,
    ) -> None:
        """Call `multiply` on the two operands and the result, and each of `copies` before or after it."""
        arranged = list(places)
        for (tensor, _, _, offset), copy in zip(self.permutations, copies):
            arranged[tensor] = scratch + offset
            if tensor != _RESULT:
                copy(places[tensor], arranged[tensor])
        multiply(*arranged)
        if self.permutations and self.permutations[-1].tensor == _RESULT:
            copies[-1](arranged[_RESULT], places[_RESULT])


def arrange(labels: Labels, sizes: Sizes, conj: Conj, dtype: DType) -> Arrangement:
    """How BLAS computes any contraction. No size may be 0."""
    orders = gemm_labels(labels, sizes, conj)
    gemm = as_gemm(orders, sizes, conj)
    assert gemm is not None
    permutations, scratch = [], 0
    for tensor, (given, wanted) in enumerate(zip(labels, orders)):
        if given != wanted:
            old, new = (wanted, given) if tensor == _RESULT else (given, wanted)
            source = Spec([sizes[label] for label in old], dtype)
            permutations.append(Permutation(tensor, source, tuple(map(old.index, new)), scratch))
            scratch += -(-source.nbytes // _ALIGNMENT) * _ALIGNMENT
    return Arrangement(gemm, permutations, scratch)
