"""Native code for sorting and searching, in the order that puts NaN last."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import DType, bool_, int32, int64, is_float, is_unsigned, uint8, uint64
from pullback.core.failure import Failure
from pullback.core.spec import Spec
from pullback.cpu.assembler import ERROR, Address, Assembler, Routine, aligned, task_count
from pullback.cpu.ir import Builder, Pointer, Value, Variable
from pullback.cpu.threads import thread_count
from pullback.cpu.walks import share
from pullback.errors import OutOfMemoryError

_COMPARISON = 8  # cycles, since each waits for the one before
_SEARCHES = 8  # at a time
_FEW = 16  # elements, whose ranks are counted faster than NumPy is called
# NumPy's C interface: where its table has `_PyDataType_GetArrFuncs`, and where `PyArray_ArrFuncs` then has
# the vectorised sort and the stable argsort.
_GET_FUNCTIONS, _QUICKSORT, _STABLE_ARGSORT = 365, 33, 38
_NO_MEMORY = Failure(OutOfMemoryError, "sort: no memory is left for merging; sort less at a time")


@functools.lru_cache(32)
def _numpy_function(dtype: DType, slot: int) -> int:
    """The address of a function that NumPy has for a dtype, or 0. These need no GIL."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    functions = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object)(table[_GET_FUNCTIONS])
    return int(functions(dtype)[slot])


def _precedes(a: Value, b: Value) -> Value:
    return (a < b) | ((b != b) & (a == a))


def _passes(entry: Value, value: Value, right: bool) -> Value:
    return ~_precedes(value, entry) if right else _precedes(entry, value)


def _bisected(b: Builder, row: Pointer, size: Value, value: Value) -> Variable:
    """How many of a sorted row come before `value`."""
    low, high = b.variable(0), b.variable(size)
    with b.repeat() as proceed:
        proceed(low.value < high.value)
        middle = (low.value + high.value) >> 1
        passed = _precedes(row[middle], value)
        low.value, high.value = passed.select(middle + 1, low.value), passed.select(high.value, middle)
    return low


def _write_ranks(b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, positions: bool) -> None:
    """Short lines: each element goes after as many as come before it. No branch depends on a value."""
    x, out = given[0].pointer(dtype), given[1].pointer(int64 if positions else dtype)
    lines, per_task, size, after = (given[i] for i in range(2, 6))
    with b.loop(*share(task, per_task, lines), once=True) as line:
        first = line // after * size * after + line % after
        with b.loop(0, size, once=True) as i:
            own, rank = x[first + i * after], b.variable(0)
            with b.loop(0, i) as j:
                rank.value += (~_precedes(own, x[first + j * after])).astype(int64)
            with b.loop(i + 1, size) as j:
                rank.value += _precedes(x[first + j * after], own).astype(int64)
            out[first + rank.value * after] = i if positions else own


class _Line(NamedTuple):
    """One that NumPy's functions can take, since its elements are neighbours."""

    keys: Pointer
    size: Value
    given: Pointer  # those two functions, the status, and the record of a failure

    def call(self, which: int, *addresses: Value, count: Value) -> None:
        """The quicksort (0) or the stable argsort (1)."""
        b = count.builder
        with b.when(b.call(self.given[which], *addresses, count, 0, returns=int32) != 0, rare=True):
            status, record = self.given[2].pointer(int64), self.given[3].pointer(int64)
            record.atomic("min", 0)
            (record + 1).atomic("min", 0)
            status.atomic("or", ERROR)


def _sort(b: Builder, line: _Line, source: Pointer, step: Value) -> None:
    keys, size, _ = line
    line.call(0, keys.address, count=size)
    if is_float(keys.dtype):  # that sort is not stable, which only the two zeros can tell
        place = _bisected(b, keys, size, b.value(0, keys.dtype))
        has_zeros = keys[place.value.intrinsic("smin", size - 1)] == 0
        with b.when(has_zeros), b.loop(0, size) as i, b.when(source[i * step] == 0):
            keys[place.value] = source[i * step]
            place.value += 1


def _code(key: Value) -> Value:
    """An unsigned integer in the order of the keys."""
    if is_float(key.dtype):
        bits = abs(key).view(int32 if key.dtype.itemsize == 4 else int64)
        key = (key != key).select(np.iinfo(bits.dtype).max, (key < 0).select(-bits, bits))
    return key.astype(uint64) if is_unsigned(key.dtype) else (key.astype(int64) ^ -(1 << 63)).view(uint64)


def _argsort(b: Builder, line: _Line, positions: Pointer) -> None:
    """Each position goes below the leading bits of its key, for NumPy's vectorised sort of such words."""
    keys, size, _ = line
    if keys.dtype.itemsize <= 2:  # NumPy sorts these by their digits
        with b.loop(0, size) as i:
            positions[i] = i
        return line.call(1, keys.address, positions.address, count=size)
    words, width, dropped = positions.cast(uint64), *(b.variable(b.value(0, uint64)) for _ in range(2))
    low, high = b.variable(_code(keys[0])), b.variable(_code(keys[0]))
    with b.loop(0, size) as i:
        words[i] = code = _code(keys[i])
        low.value, high.value = low.value.intrinsic("umin", code), high.value.intrinsic("umax", code)
    with b.repeat() as proceed:
        proceed(size.view(uint64) >> width.value != 0)
        width.value += 1
    with b.repeat() as proceed:
        proceed((high.value - low.value) >> dropped.value >> (64 - width.value) != 0)
        dropped.value += 1
    with b.loop(0, size) as i:
        words[i] = (words[i] - low.value) >> dropped.value << width.value | i.view(uint64)
    line.call(0, words.address, count=size)
    start, mask = b.variable(0), (b.value(1, uint64) << width.value) - 1
    with b.loop(1, size + 1) as i:
        tied = (i < size) & ((words[i - 1] ^ words[i.intrinsic("smin", size - 1)]) <= mask)
        words[i - 1] = words[i - 1] & mask
        with b.when(~tied & (i - start.value > 1) & (dropped.value > 0)):  # the dropped bits order these
            line.call(1, keys.address, (positions + start.value).address, count=i - start.value)
        start.value = tied.select(start.value, i)


def _write_sort(
    b: Builder, given: Pointer, task: Value, thread: Value, dtype: DType, positions: bool
) -> None:
    """Long lines, by NumPy. One that is not contiguous is sorted in scratch memory."""
    x, out = given[0].pointer(dtype), given[1].pointer(int64 if positions else dtype)
    lines, per_task, size, after, scratch, line_bytes = (given[i] for i in range(2, 8))
    spare = scratch + 2 * thread * line_bytes
    with b.loop(*share(task, per_task, lines), once=True) as number:
        first = number // after * size * after + number % after
        source, target = x + first, out + first
        ordered = (after == 1).select(target.address, spare).pointer(out.dtype)
        keys = (
            (after == 1).select(source.address, spare + line_bytes).pointer(dtype) if positions else ordered
        )
        with b.when((after > 1) | (not positions)), b.loop(0, size) as i:
            keys[i] = source[i * after]
        if positions:
            _argsort(b, _Line(keys, size, given + 8), ordered)
        else:
            _sort(b, _Line(keys, size, given + 8), source, after)
        with b.when(after > 1), b.loop(0, size) as i:
            target[i * after] = ordered[i]


def _sorting(positions: bool, x: Spec, *, axis: int) -> Routine | None:
    size, after = x.shape[axis], math.prod(x.shape[axis + 1 :])
    lines, dtype = x.size // size, uint8 if x.dtype == bool_ else x.dtype
    per_task = -(-lines // task_count(_COMPARISON * x.size * size.bit_length()))
    tasks, line_bytes = -(-lines // per_task), aligned(size * int64.itemsize) * (after > 1)
    functions = (
        _numpy_function(uint64 if positions else dtype, _QUICKSORT),
        _numpy_function(dtype, _STABLE_ARGSORT),
    )

    def emit(code: Assembler, source: Address, out: Address, scratch: Address) -> None:
        given = source, out, lines, per_task, size, after
        if size <= _FEW:
            return code.launch(_write_ranks, (dtype, positions), tasks, *given)
        calling = *functions, Address(1), code.failure(_NO_MEMORY)
        code.launch(_write_sort, (dtype, positions), tasks, *given, scratch, line_bytes, *calling)

    scratch = 2 * line_bytes * (thread_count() if tasks > 1 else 1)
    return Routine(f"kernel {'arg' * positions}sort", emit, scratch) if all(functions) else None


sort, argsort = functools.partial(_sorting, False), functools.partial(_sorting, True)


def _write_search(b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, right: bool) -> None:
    """Several bisections go in step, so that their loads overlap."""
    table, values, out = given[0].pointer(dtype), given[1].pointer(dtype), given[2].pointer(int64)
    total, per_task, size, per_row = (given[i] for i in range(3, 7))
    start, stop = share(task, per_task, total)
    with b.loop(start, stop, _SEARCHES) as first:
        places = [(first + k).intrinsic("smin", stop - 1) for k in range(_SEARCHES)]
        rows, wanted = [table + i // per_row * size for i in places], [values[i] for i in places]
        lows, length = [b.variable(0) for _ in places], b.variable(size + 1)  # of the answers that remain
        with b.repeat() as proceed:
            proceed(length.value > 1)
            half = length.value >> 1
            for row, value, low in zip(rows, wanted, lows):
                low.value += _passes(row[low.value + half - 1], value, right).astype(int64) * half
            length.value -= half
        for i, low in zip(places, lows):
            out[i] = low.value


def searchsorted(table: Spec, values: Spec, *, right: bool) -> Routine:
    size, per_row = table.shape[-1], values.size // math.prod(table.shape[:-1])
    per_task = -(-values.size // task_count(_COMPARISON * values.size * size.bit_length()))

    def emit(code: Assembler, rows: Address, wanted: Address, out: Address, _: Address) -> None:
        tasks, sizes = -(-values.size // per_task), (values.size, per_task, size, per_row)
        code.launch(_write_search, (table.dtype, right), tasks, rows, wanted, out, *sizes)

    return Routine("kernel searchsorted", emit)
