"""Native implementations of ops: routines, which add instructions to a compiled program."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback.compiler.storage import Overwrites
from pullback.core.dtypes import Array, int64
from pullback.core.failure import Failure
from pullback.cpu.fortran import thread_controls
from pullback.cpu.ir import Builder, Pointer, module
from pullback.cpu.machine import Library, Symbol
from pullback.cpu.runtime import MAX_ARGUMENTS, WATCH, Header, Opcode, library
from pullback.cpu.threads import Watch, pool_state, thread_count

ALIGNMENT = 64
ERROR, WARNING = 1, 2  # the bits of a status's first word
UNREPORTED = np.iinfo(int64).max  # a failure's record is [this, this], then [0, its least detail]
_TASK_CYCLES = 40_000  # less work than this is not worth another thread's attention
_MAX_TASKS = 256  # unless they would then be longer than this:
_LONG_TASK_CYCLES = 2e8  # signals are handled between tasks, so Ctrl-C waits for about this
_BLAS_POOL = 1 << 28  # once woken, its threads spin for tens of milliseconds, and slow ours


class Address(NamedTuple):
    """An address that is known when the program runs. Adding an int moves it by bytes."""

    slot: int
    offset: int = 0

    def __add__(self, nbytes: int) -> Address:  # type: ignore[override]
        return Address(self.slot, self.offset + nbytes)


Argument: TypeAlias = Address | Symbol | int


class Stepping(NamedTuple):
    """An argument of `call_each` that moves by bytes from one index to the next, or from thread to thread."""

    first: Argument
    per_index: int = 0
    per_thread: int = 0


class Routine(NamedTuple):
    """An op as native code. `emit(code, *operands, *results, scratch)` gets an `Assembler` and addresses.

    All data is dense, in C order. Results and the `scratch` bytes arrive uninitialised, and overlap
    nothing. Operands must not be written. The exception is operand number `overwrites`, if given, whose
    address the first result may get too.
    """

    label: str
    emit: Callable[..., None]
    scratch: int = 0
    overwrites: Overwrites = None


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def task_count(cycles: float) -> int:
    """Into how many tasks to cut work. The threads do not enter into it, so neither do they into results."""
    return max(1, min(int(cycles / _TASK_CYCLES), _MAX_TASKS), int(cycles / _LONG_TASK_CYCLES))


def blas_shares(size: int, work: int) -> list[int] | None:
    """Pieces of a side of a product, for one thread each. None if `work` multiply-adds need BLAS's pool."""
    if work > _BLAS_POOL or not thread_controls():  # a BLAS that cannot be limited uses its pool anyway
        return None
    count = max(1, min(thread_count(), task_count(work / 16), size // 12))
    share = -(-size // count // 8) * 8 if count > 1 else size
    return [min(share, size - start) for start in range(0, size, share)]


@functools.lru_cache(1024)
def _library(write: Callable[..., None], key: tuple[Hashable, ...]) -> Library:
    b = Builder("kernel", 3)
    write(b, b.parameters[0].pointer(int64), *b.parameters[1:], *key)
    return Library(module(b), ["kernel"])


@functools.lru_cache(8)
def _c_function(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0


def _write_python_call(b: Builder, given: Pointer, *_: object) -> None:
    watch = given[WATCH].pointer(int64)
    b.call("PyEval_RestoreThread", watch[Watch.THREAD])
    address = b.call("PyLong_FromVoidPtr", (given + 1).address)
    result = b.call("PyObject_CallOneArg", given[0], address)
    watch[Watch.RAISED] = (result == 0).astype(int64)
    b.call("Py_DecRef", result)
    b.call("Py_DecRef", address)
    b.call("PyEval_SaveThread")


class Assembler:
    """The instructions of one native program, with all that they refer to. Slot 1 is its status."""

    def __init__(self) -> None:
        self.failures: dict[Failure, int] = {}  # the word of the status at which each has its record
        self._words: list[int | Symbol] = []
        self._kept: list[object] = []
        self._constants: dict[bytes, int] = {}
        self._registers = self._operands = 0

    def _add(self, opcode: Opcode, *operands: Argument) -> int:
        """Add an instruction, and give the position of its first operand's offset."""
        start = len(self._words)
        self._words += opcode, len(operands)
        for operand in operands:
            self._words += operand if isinstance(operand, Address) else (0, operand)
        self._operands = max(self._operands, len(operands))
        return start + 3

    def code(self) -> Array:
        """The finished program. It is valid for as long as this assembler lives."""
        words = (w.library.addresses[w.name] if isinstance(w, Symbol) else w for w in self._words)
        return np.array([*Header(len(self._words), self._registers, self._operands), *words], int64)

    def constant(self, value: Any) -> Address:
        """Where a NumPy value is kept, dense and for reading only."""
        array = np.require(value, requirements=["C", "A"])
        key = array.tobytes() if array.nbytes <= 1024 else None
        if key is None or key not in self._constants:
            self._kept.append(array)
            if key is None:
                return Address(0, array.ctypes.data)
            self._constants[key] = array.ctypes.data
        return Address(0, self._constants[key])

    def failure(self, failure: Failure) -> Address:
        """Where a kernel records `failure`."""
        return Address(1, 8 * self.failures.setdefault(failure, 2 + 2 * len(self.failures)))

    def call(self, function: int, *arguments: Argument) -> None:
        """Call the C function at an address. Its arguments are all pointers or integers."""
        assert len(arguments) <= MAX_ARGUMENTS
        self._add(Opcode.CALL, function, *arguments)

    def call_python(self, function: Callable[..., object], *arguments: Argument) -> None:
        """Call a Python function of integers, for a library with no C interface. It may raise."""
        words = ctypes.c_int64 * len(arguments)
        self._kept.append(entry := lambda address: function(*words.from_address(address)))
        self.launch(_write_python_call, (), 1, id(entry), *arguments)

    def call_each(self, function: int, count: int, cycles: float, *arguments: Argument | Stepping) -> None:
        """Call a C function `count` times, on all threads if the `cycles` of all calls are enough."""
        steps = [x if isinstance(x, Stepping) else Stepping(x) for x in arguments]
        if count == 1:
            return self.call(function, *(step.first for step in steps))
        share = -(-count // task_count(cycles))
        flat = (part for step in steps for part in step)
        self.launch_at(
            Symbol(library(), "each"), -(-count // share), function, count, share, len(steps), *flat
        )

    def launch(
        self, write: Callable[..., None], key: tuple[Hashable, ...], tasks: int, *arguments: Argument
    ) -> None:
        """Run a generated kernel once for each task, on all threads.

        `write(builder, arguments, task, thread, *key)` writes it; it is compiled once for each key.
        """
        self.launch_at(self.kernel(write, key), tasks, *arguments)

    def kernel(self, write: Callable[..., None], key: tuple[Hashable, ...]) -> Symbol:
        """The address of such a kernel, which another may call with a pointer and any two integers."""
        return Symbol(_library(write, key), "kernel")

    def launch_at(self, kernel: Symbol | int, tasks: int, *arguments: Argument) -> None:
        """As `launch`, for the kernel at an address."""
        if not tasks:
            return
        pool = pool_state().ctypes.data if tasks > 1 and thread_count() > 1 else 0
        self._add(Opcode.LAUNCH, kernel, tasks, pool, *arguments)

    def side_by_side(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Each function adds the instructions of one task, and the tasks run on all threads, in any order."""
        with self.block() as skip:
            skip()
            bounds = [len(self._words)]
            for task in tasks:
                task()
                bounds.append(len(self._words))
        self.launch_at(Symbol(library(), "stretch"), len(tasks), self.constant(np.array(bounds, int64)))

    @contextmanager
    def serial_blas(self, really: bool = True) -> Iterator[None]:
        """Calls and launches in which BLAS keeps to the thread that calls it, and its own stay asleep."""
        controls = thread_controls() if really else None
        if controls:
            self._add(Opcode.LIMIT_BLAS, *controls)
        yield
        if controls:
            self._add(Opcode.RESTORE_BLAS)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        if nbytes and target != source:
            self.call(_c_function("memcpy"), target, source, nbytes)

    def zero(self, target: Address, nbytes: int) -> None:
        if nbytes:
            self.call(_c_function("memset"), target, 0, nbytes)

    def register(self, value: Argument) -> Address:
        """A new register, which stands for `value` until `assign` changes it."""
        self._registers += 1
        self.assign(register := Address(-self._registers), value)
        return register

    def assign(self, register: Address, value: Argument) -> None:
        self._add(Opcode.SET, register.slot, value)

    @contextmanager
    def block(self, repeats: bool = False) -> Iterator[Callable[..., None]]:
        """Instructions that run once, or again and again. It gives `leave`, which jumps past them.

        `leave(unless=address)` does so unless the bool there is true, and `leave(a, b)` if the two are equal.
        """
        start, exits = len(self._words), []

        def leave(a: Argument = 0, b: Argument = 0, *, unless: Address | None = None) -> None:
            if unless is None:
                exits.append(self._add(Opcode.JUMP_IF_EQUAL, 0, a, b))
            else:
                exits.append(self._add(Opcode.JUMP_UNLESS, 0, unless))

        yield leave
        if repeats:
            self._add(Opcode.JUMP_BACK, start)
        for position in exits:
            self._words[position] = len(self._words)
