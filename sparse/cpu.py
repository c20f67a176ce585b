"""Sparse products as native CPU code. The columns of the dense operand lie in the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

import pullback as pb
from pullback.extend import Spec, is_complex, native, real_of
from pullback.sparse.ops import Layout

Value = native.Value

_VECTORS = 4  # of a row of the result, that are summed at once
_CYCLES = 2  # for an entry and a vector


def _clamped(index: Value, last: Value) -> Value:
    """A negative index is a large one without its sign."""
    unsigned = pb.uint32 if index.dtype is pb.int32 else pb.uint64
    return index.astype(unsigned).astype(pb.int64).intrinsic("umin", last)


def _write(b: native.Builder, given: native.Pointer, task: Value, thread: Value, *key: Any) -> None:
    """A task has one matrix of the batch: for "csr" a share of its rows, and otherwise all of it."""
    layout, dtype, index, lanes, exact = key
    real, parts = real_of(dtype), 1 + is_complex(dtype)
    count, height, inner, share, shares = (given[i] for i in range(5, 10))
    width = lanes if exact == "single" else given[10]  # in real numbers
    member, first = task // shares, task % shares * share
    rows, columns = given[1].pointer(index), given[2].pointer(index)
    data = given[0].pointer(real) + member * count * parts
    x, y = given[3].pointer(real) + member * inner * width, given[4].pointer(real) + member * height * width

    def term(entry: Value, operand: Value, total: Value) -> Value:
        wide = operand.astype(total.dtype)
        total = wide.intrinsic("fmuladd", data[entry * parts].astype(total.dtype), total)
        if parts == 1:
            return total
        turned = wide.shuffle(lane ^ 1 for lane in range(lanes)) * b.vector(
            [-1, 1] * (lanes // 2), total.dtype
        )
        return turned.intrinsic("fmuladd", data[entry * parts + 1].astype(total.dtype), total)

    def tiles(body: Callable[[Value | int, Value | None], None]) -> None:
        if exact == "single":
            return body(0, None)
        with b.loop(0, width, lanes) as at:
            body(at, None if exact else (width - at).intrinsic("smin", lanes))

    @contextmanager
    def entries(starts: native.Pointer, line: Value) -> Iterator[Value]:
        begin, end = starts[line], _clamped(starts[line + 1], count)
        begin = _clamped(begin, count)
        with b.when(begin < end), b.loop(begin, end, once=True) as entry:
            yield entry

    def gather(row: Value, at: Value | int, used: Value | None) -> None:
        # A lone sum is kept in double precision, which costs it nothing.
        total = b.variable(b.value(0, pb.float64 if lanes <= 2 else real).spread(lanes))
        with entries(rows, row) as entry:
            operand = (x + _clamped(columns[entry], inner - 1) * width + at).load(lanes, used)
            total.value = term(entry, operand, total.value)
        (y + row * width + at).store(total.value.astype(real), used)

    def scatter(
        its_entries: AbstractContextManager[Value], column: Value, at: Value | int, used: Value | None
    ) -> None:
        operand = (x + column * width + at).load(lanes, used)
        with its_entries as entry:
            target = y + _clamped(rows[entry], height - 1) * width + at
            target.store(term(entry, operand, target.load(lanes, used)), used)

    if layout == "csr":
        with b.loop(first, (first + share).intrinsic("smin", height)) as row:
            tiles(lambda at, used: gather(row, at, used))
    elif layout == "csc":
        with b.loop(0, inner) as column:
            tiles(lambda at, used: scatter(entries(columns, column), column, at, used))
    else:
        with b.loop(0, count) as entry:
            tiles(lambda at, used: scatter(nullcontext(entry), _clamped(columns[entry], inner - 1), at, used))


def product_routine(
    data: Spec, rows: Spec, columns: Spec, x: Spec, *, layout: Layout, height: int
) -> native.Routine:
    batch, count, (inner, k) = math.prod(data.shape[:-1]), data.shape[-1], x.shape[-2:]
    width, vector = k * (1 + is_complex(x.dtype)), native.vector_lanes(real_of(x.dtype))
    lanes = min(1 << max(width - 1, 0).bit_length(), _VECTORS * vector)
    shares = native.task_count(_CYCLES * count * -(-width // vector)) if layout == "csr" else 1
    share = -(-height // shares)
    key = layout, x.dtype, rows.dtype, lanes, "single" if width == lanes else width % lanes == 0

    def emit(code: native.Assembler, *addresses: native.Address) -> None:
        if layout != "csr" or not x.size:
            code.zero(addresses[4], batch * height * k * x.dtype.itemsize)
        if x.size and height:
            code.launch(
                _write, key, batch * shares, *addresses[:5], count, height, inner, share, shares, width
            )

    return native.Routine(f"kernel {layout} product", emit)


def as_scipy(data: Any, rows: Any, columns: Any, layout: Layout, shape: tuple[int, int]) -> Any:
    """SciPy's array, which trusts its pattern, from one that is first made safe."""
    import scipy.sparse

    if layout == "csc":
        return as_scipy(data, columns, rows, "csr", shape[::-1]).T
    columns = np.clip(columns, 0, shape[1] - 1)
    if layout == "coo":
        return scipy.sparse.coo_array((data, (np.clip(rows, 0, shape[0] - 1), columns)), shape=shape)
    starts = np.maximum.accumulate(np.clip(rows, 0, len(data)))
    starts[0] = 0
    return scipy.sparse.csr_array((data.copy(), columns, starts), shape=shape)


def plan_product(data: Spec, rows: Spec, columns: Spec, x: Spec, *, layout: Layout, height: int) -> Any:
    result = x.with_shape((*x.shape[:-2], height, x.shape[-1]))
    routine = product_routine(data, rows, columns, x, layout=layout, height=height)
    if compiled := native.as_function(routine, 4, [result]):
        return lambda *arrays: compiled(*arrays)[0]

    def by_scipy(values: Any, i: Any, j: Any, dense: Any) -> Any:
        out = np.zeros(result.shape, result.dtype)
        for member in np.ndindex(data.shape[:-1] if x.size else 0):
            out[member] = as_scipy(values[member], i, j, layout, (height, x.shape[-2])) @ dense[member]
        return out

    return by_scipy
