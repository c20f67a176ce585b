"""Native code for sorting and searching, in the order that puts NaN last."""

from __future__ import annotations

import ctypes
import functools
import math

import numpy as np

from pullback.core.dtypes import DType, bool_, int32, int64, is_float, uint8
from pullback.core.failure import Failure
from pullback.core.spec import Spec
from pullback.cpu.assembler import ERROR, Address, Assembler, Routine, aligned, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.threads import thread_count
from pullback.cpu.walks import share
from pullback.errors import OutOfMemoryError

_COMPARISON = 8  # cycles, since each waits for the one before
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


def _write_sort(
    b: Builder, given: Pointer, task: Value, thread: Value, dtype: DType, positions: bool
) -> None:
    """Long lines, by NumPy. One that is not contiguous is sorted in scratch memory."""
    x, out = given[0].pointer(dtype), given[1].pointer(int64 if positions else dtype)
    lines, per_task, size, after, function, scratch, line_bytes, status, record = (
        given[i] for i in range(2, 11)
    )
    spare = scratch + 2 * thread * line_bytes
    with b.loop(*share(task, per_task, lines), once=True) as line:
        first = line // after * size * after + line % after
        source, target = x + first, out + first
        ordered = (after == 1).select(target.address, spare).pointer(out.dtype)
        keys = (
            (after == 1).select(source.address, spare + line_bytes).pointer(dtype) if positions else ordered
        )
        zeros = b.variable(b.value(False, bool_))
        with b.when((after > 1) | (not positions)), b.loop(0, size) as i:
            keys[i] = key = source[i * after]
            zeros.value |= key == 0
        if positions:
            with b.loop(0, size) as i:
                ordered[i] = i
        operands = (keys.address, ordered.address) if positions else (keys.address,)
        with b.when(b.call(function, *operands, size, 0, returns=int32) != 0):
            for word in range(2):
                (record.pointer(int64) + word).atomic("min", 0)
            status.pointer(int64).atomic("or", ERROR)
        if is_float(dtype) and not positions:  # that sort is not stable, which only the two zeros can tell
            with b.when(zeros.value):
                place = b.variable(0)
                with b.loop(0, size) as i:
                    place.value += (ordered[i] < 0).astype(int64)
                with b.loop(0, size) as i, b.when(source[i * after] == 0):
                    ordered[place.value] = source[i * after]
                    place.value += 1
        with b.when(after > 1), b.loop(0, size) as i:
            target[i * after] = ordered[i]


def _sorting(positions: bool, x: Spec, *, axis: int) -> Routine | None:
    size, after = x.shape[axis], math.prod(x.shape[axis + 1 :])
    lines, key = x.size // size, (uint8 if x.dtype == bool_ else x.dtype, positions)
    per_task = -(-lines // task_count(_COMPARISON * x.size * size.bit_length()))
    tasks, line_bytes = -(-lines // per_task), aligned(size * int64.itemsize) * (after > 1)
    function = _numpy_function(key[0], _STABLE_ARGSORT if positions else _QUICKSORT)

    def emit(code: Assembler, source: Address, out: Address, scratch: Address) -> None:
        given = source, out, lines, per_task, size, after
        if size <= _FEW:
            return code.launch(_write_ranks, key, tasks, *given)
        failure = Address(1), code.failure(_NO_MEMORY)
        code.launch(_write_sort, key, tasks, *given, function, scratch, line_bytes, *failure)

    scratch = 2 * line_bytes * (thread_count() if tasks > 1 else 1)
    return Routine(f"kernel {'arg' * positions}sort", emit, scratch) if function else None


sort, argsort = functools.partial(_sorting, False), functools.partial(_sorting, True)


def _write_search(b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, right: bool) -> None:
    table, values, out = given[0].pointer(dtype), given[1].pointer(dtype), given[2].pointer(int64)
    total, per_task, size, per_row = (given[i] for i in range(3, 7))
    with b.loop(*share(task, per_task, total)) as i:
        row, value, low, high = table + i // per_row * size, values[i], b.variable(0), b.variable(size)
        with b.repeat() as proceed:
            proceed(low.value < high.value)
            middle = (low.value + high.value) >> 1
            passed = ~_precedes(value, row[middle]) if right else _precedes(row[middle], value)
            low.value, high.value = passed.select(middle + 1, low.value), passed.select(high.value, middle)
        out[i] = low.value


def searchsorted(table: Spec, values: Spec, *, right: bool) -> Routine:
    size, per_row = table.shape[-1], values.size // math.prod(table.shape[:-1])
    per_task = -(-values.size // task_count(_COMPARISON * values.size * size.bit_length()))

    def emit(code: Assembler, rows: Address, wanted: Address, out: Address, _: Address) -> None:
        tasks, sizes = -(-values.size // per_task), (values.size, per_task, size, per_row)
        code.launch(_write_search, (table.dtype, right), tasks, rows, wanted, out, *sizes)

    return Routine("kernel searchsorted", emit)
