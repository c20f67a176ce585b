"""The native loop that runs a program's instructions, and the Python function that enters it.

It is compiled once, so a program needs no code of its own besides its kernels. Instructions are int64
words: an opcode, a count of operands, and a (slot, offset) pair for each, which stands for the slot's
value plus the offset. Slot 0 is zero, positive slots hold the addresses of the call's arrays, and
negative ones are registers.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array, bool_, int32, int64, uint8
from pullback.cpu import threads
from pullback.cpu.interpreter import Step
from pullback.cpu.ir import Builder, Pointer, Value, module
from pullback.cpu.machine import Library
from pullback.cpu.threads import Watch

MAX_ARGUMENTS = 24  # of a C function; one that takes fewer ignores the rest
STACK_BYTES = 1 << 14  # of the arena that a call has on its stack


class Opcode(enum.IntEnum):
    """With their operands. A target counts words from the first instruction."""

    CALL = 0  # function, *arguments
    LAUNCH = 1  # kernel, tasks, pool or 0, *arguments: `kernel(arguments, task, thread)` for each task
    SET = 2  # register, value
    JUMP_UNLESS = 3  # target, address of a bool
    JUMP_IF_EQUAL = 4  # target, a, b
    JUMP_BACK = 5  # target
    LIMIT_BLAS = 6  # the functions that get and set BLAS's number of threads; it becomes 1
    RESTORE_BLAS = 7


class Header(NamedTuple):
    """The words before the first instruction."""

    words: int
    registers: int
    operands: int  # the most that an instruction has


# The first words of the status array. A run stops once the two have a bit in common.
REPORTED, FATAL = range(2)
WATCH = -1  # before its arguments, a kernel finds the address of the `Watch`
_HEADER, _SLOTS = len(Watch), len(Watch) + 1  # of the program that is running, after the `Watch`
# Where NumPy's array struct has its data and its flags, in words after the object's header.
_DATA, _FLAGS = 0, 6
_DENSE = 0x101  # C-contiguous and aligned


def _interpret() -> Builder:
    """`interpret(header, slots, thread, start, stop)` runs those words. `thread` is Python's state, or 0."""
    b = Builder("interpret", 5)
    header, slots, saved = b.parameters[0].pointer(int64), b.parameters[1].pointer(int64), b.parameters[2]
    start, stop, most = b.parameters[3], b.parameters[4], header[Header._fields.index("operands")]
    code, status = header + len(Header._fields), slots[1].pointer(int64)
    operands = b.array(int64, most + (MAX_ARGUMENTS + 1))
    position, blas_threads, set_blas_threads = b.variable(start), b.variable(1), b.variable(0)
    watch = b.array(int64, len(Watch) + 2)
    watch[_HEADER], watch[_SLOTS] = header.address, slots.address
    watch[Watch.SECOND], watch[Watch.THREAD], watch[Watch.RAISED] = b.call("time", 0), saved, 0

    def restore_blas() -> None:
        with b.when(blas_threads.value > 1):
            b.call(set_blas_threads.value, blas_threads.value)
            blas_threads.value = 1

    with b.repeat() as proceed:
        proceed((position.value < stop) & ((status[REPORTED] & status[FATAL] | watch[Watch.RAISED]) == 0))
        instruction = code + position.value
        opcode, count = instruction[0], instruction[1]
        with b.loop(0, count) as i:
            operands[i] = slots[instruction[2 * i + 2]] + instruction[2 * i + 3]
        position.value += 2 * count + 2
        first = operands[0]
        with b.when(opcode == Opcode.CALL):
            b.call(first, *(operands[i + 1] for i in range(MAX_ARGUMENTS)))
        with b.when(opcode == Opcode.LAUNCH):
            tasks, pool, arguments, shared = operands[1], operands[2], (operands + 3).address, b.variable(0)
            operands[3 + WATCH] = watch.address
            with b.when(pool != 0):
                shared.value = b.call("share", pool, first, arguments, tasks, watch.address)
            task = b.variable(0)
            with b.when(shared.value == 0), b.repeat() as goes_on:
                b.call(first, arguments, task.value, 0)
                task.value += 1
                goes_on(task.value < tasks)
                goes_on(b.call("interrupted", watch.address) == 0)
        with b.when(opcode == Opcode.SET):
            slots[first] = operands[1]
        with b.when(opcode == Opcode.JUMP_UNLESS):
            position.value = operands[1].pointer(bool_)[0].select(position.value, first)
        with b.when(opcode == Opcode.JUMP_IF_EQUAL):
            position.value = (operands[1] == operands[2]).select(first, position.value)
        # Only a call that found more than one thread restores them, so calls that overlap lose none.
        with b.when(opcode == Opcode.LIMIT_BLAS):
            blas_threads.value, set_blas_threads.value = (
                b.call(first, returns=int32).astype(int64),
                operands[1],
            )
            with b.when(blas_threads.value > 1):
                b.call(operands[1], 1)
        with b.when(opcode == Opcode.RESTORE_BLAS):
            restore_blas()
        with b.when(opcode == Opcode.JUMP_BACK):
            position.value = first
            b.call("interrupted", watch.address)
    restore_blas()
    b.finish(watch[Watch.RAISED])
    return b


def _fields(array: Value) -> Pointer:
    return (array + object.__basicsize__).pointer(int64)


def _enter() -> Builder:
    b = Builder("enter", 3)
    arrays, count = b.parameters[1].pointer(int64), b.parameters[2]
    code = _fields(arrays[0])[_DATA]
    registers = code.pointer(int64)[Header._fields.index("registers")]
    slots = b.array(int64, registers + count) + registers
    slots[0] = 0
    with b.loop(1, count) as i:
        slots[i] = _fields(arrays[i])[_DATA]
        with b.when(((_fields(arrays[i]) + _FLAGS).cast(int32)[0] & _DENSE) != _DENSE):
            b.finish(b.call("PyBool_FromLong", 0))
    own = (b.array(uint8, STACK_BYTES + 64).address + 63) & -64
    slots[2] = (arrays[2] == arrays[1]).select(own, slots[2])
    saved = b.call("PyEval_SaveThread")
    raised = b.call("interpret", code, slots.address, saved, 0, code.pointer(int64)[0])
    b.call("PyEval_RestoreThread", saved)
    with b.when(raised == 0):
        b.finish(b.call("PyBool_FromLong", 1))
    return b


def _call() -> Builder:
    """A small program as a function of its inputs. Its `self` is what `Runtime.function` takes."""
    b = Builder("call", 3)
    bound, inputs, count = b.parameters[0], b.parameters[1].pointer(int64), b.parameters[2]
    code, status, empty, results, general = (b.call("PyTuple_GetItem", bound, i) for i in range(5))
    size = b.call("PyTuple_Size", results)
    arrays = b.array(int64, count + size + 3)
    arrays[0], arrays[1], arrays[2] = code, status, status
    with b.loop(0, count) as i:
        arrays[i + 3] = inputs[i]
    with b.when((outputs := b.call("PyList_New", size)) == 0):
        b.finish(0)
    with b.loop(0, size) as i:
        arrays[count + i + 3] = made = b.call(
            "PyObject_CallObject", empty, b.call("PyTuple_GetItem", results, i)
        )
        with b.when(made == 0):
            b.call("Py_DecRef", outputs)
            b.finish(0)
        b.call("PyList_SetItem", outputs, i, made)
    done = b.call("enter", 0, arrays.address, count + size + 3)
    with b.when(done != 0):
        ran = b.call("PyObject_IsTrue", done, returns=int32) != 0
        b.call("Py_DecRef", done)
        with b.when(ran):
            b.finish(outputs)
    b.call("Py_DecRef", outputs)
    with b.when(done != 0):
        b.finish(b.call("PyObject_Vectorcall", general, inputs.address, count, 0))
    return b


def _each() -> Builder:
    """A kernel that calls a C function for each index of a batch.

    It takes the function, the batch's size, a task's share of it, the number of arguments, and for each
    of them its first value, its step from index to index, and its step from thread to thread.
    """
    b = Builder("each", 3)
    given, (task, thread) = b.parameters[0].pointer(int64), b.parameters[1:]
    arguments, start = b.array(int64, MAX_ARGUMENTS), task * given[2]
    with b.loop(start, given[1].intrinsic("smin", start + given[2])) as index:
        with b.loop(0, given[3]) as i:
            triple = given + (3 * i + 4)
            arguments[i] = triple[0] + index * triple[1] + thread * triple[2]
        b.call(given[0], *(arguments[i] for i in range(MAX_ARGUMENTS)))
    return b


def _stretch() -> Builder:
    """A kernel whose tasks are stretches of the program that launches it. It takes their bounds."""
    b = Builder("stretch", 3)
    given, task = b.parameters[0].pointer(int64), b.parameters[1]
    bounds, running = given[0].pointer(int64), given[WATCH].pointer(int64)
    b.call("interpret", running[_HEADER], running[_SLOTS], 0, bounds[task], bounds[task + 1])
    return b


def source() -> str:
    return module(*threads.functions(), _interpret(), _enter(), _call(), _each(), _stretch())


@functools.cache
def library() -> Library:
    return Library(source(), ("enter", "call", "each", "stretch"))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Runtime:
    """The loaded code.

    `enter(code, status, arena, *arrays)` runs a program without the GIL. It gives False, and does nothing,
    unless all arrays are dense. With `status` in place of `arena`, the arena is on the stack.
    """

    def __init__(self) -> None:
        library().pin()
        addresses = library().addresses
        self.each, self.stretch = addresses["each"], addresses["stretch"]
        # A built-in function (METH_FASTCALL) is called in a twentieth of the time that ctypes takes.
        self._methods = {
            name: _MethodDef(name.encode(), addresses[name], 0x80, None) for name in ("enter", "call")
        }
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._methods))  # functions read them as they are freed
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
        self.enter: Callable[..., bool] = self._new(ctypes.addressof(self._methods["enter"]), (), None)

    def function(self, code: Array, status: Array, results: Sequence[object], general: Step) -> Step:
        """From inputs to a list of outputs, for a program that cannot fail and whose arena fits the stack.

        `results` has each output's (shape, dtype). Inputs that are not dense are left to `general`.
        """
        bound = code, status, np.empty, tuple(results), general
        return self._new(ctypes.addressof(self._methods["call"]), bound, None)  # type: ignore[no-any-return]


@functools.cache
def runtime() -> Runtime:
    return Runtime()
