"""Native code for a batch: a script for each matrix, or a method of `lanes.py` for several at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pullback.extend import DType, Spec, native, real_of
from pullback.linalg.cpu.numbers import Batch, Matrix
from pullback.linalg.cpu.script import (
    FIRST_ARRAY,
    SCRATCH,
    Block,
    Branch,
    Call,
    Help,
    Helper,
    Script,
    Step,
    Transpose,
    bytes_of,
)

Address = native.Address
Builder = native.Builder
Pointer = native.Pointer
Routine = native.Routine
Value = native.Value

_INT64 = np.dtype(np.int64)
_ALIGNMENT = 64
_MAX_ARGUMENTS = 24  # of a step. A C function that takes fewer ignores the rest
_NUMBER = -1  # the slot of an argument that is no address
_CALL, _BRANCH, _FIRST_HELPER = range(3)  # the kinds of instruction
_BLOCK_WORDS = 5  # a helper gets an address, a shape and steps for each block

_Word: TypeAlias = tuple[int, int]  # a slot, and an offset from its address


class _Use(NamedTuple):
    """A helper, with the dtypes of its blocks and the count of its numbers."""

    helper: Helper
    dtypes: tuple[DType, ...]
    numbers: int


def _place(x: Block) -> _Word:
    return x.slot, x.offset


def _numbers(*numbers: int) -> list[_Word]:
    return [(_NUMBER, number) for number in numbers]


def _encode(steps: Sequence[Step], uses: dict[_Use, int], keep: Callable[[bytes], int]) -> list[int]:
    """Instructions, each of a kind, a count of words, and those words.

    It adds to the helpers in `uses`, and has `keep` give each constant an address.
    """
    code: list[int] = []
    for step in steps:
        kind, inner = _CALL, []
        match step:
            case Call(routine, dtype, arguments):
                words = _numbers(routine.address(dtype))
                for x in arguments:
                    words.append(_place(x) if isinstance(x, Block) else (_NUMBER, keep(bytes_of(x, dtype))))
            case Transpose(target, source):
                words = [*_numbers(native.transposer(source.dtype.itemsize)), _place(source)]
                words += *_numbers(source.steps[0]), _place(target), *_numbers(target.steps[1], *source.shape)
            case Help(helper, blocks, numbers):
                use = _Use(helper, tuple(x.dtype for x in blocks), len(numbers))
                kind = uses.setdefault(use, _FIRST_HELPER + len(uses))
                words = [word for x in blocks for word in (_place(x), *_numbers(*x.shape, *x.steps))]
                words += _numbers(*numbers)
            case Branch(flag, nonzero, taken):
                kind, inner = _BRANCH, _encode(taken, uses, keep)
                words = [_place(flag), *_numbers(nonzero, len(inner))]
        code += [kind, len(words), *(part for word in words for part in word), *inner]
    return code


def _follow(b: Builder, code: Pointer, length: Value, bases: Pointer, uses: Sequence[_Use]) -> None:
    """Carry out instructions."""
    words, at = b.array(_INT64, 8 * _BLOCK_WORDS), b.variable(0)
    with b.repeat() as proceed:
        proceed(at.value < length)
        here = code + at.value
        kind, count = here[0], here[1]
        with b.loop(0, count, once=True) as i:
            words[i] = bases[here[2 + 2 * i]] + here[3 + 2 * i]
        at.value += 2 + 2 * count
        with b.when(kind == _CALL):
            b.call(words[0], *(words[1 + i] for i in range(_MAX_ARGUMENTS)))
        with b.when(kind == _BRANCH):
            flag = words[0].pointer(np.dtype(np.int32))[0]
            at.value += ((flag != 0) == (words[1] != 0)).select(0, words[2])
        for number, (helper, dtypes, numbers) in enumerate(uses, _FIRST_HELPER):
            with b.when(kind == number):
                blocks = []
                for k, dtype in enumerate(dtypes):
                    address, rows, columns, down, along = (words[_BLOCK_WORDS * k + j] for j in range(5))
                    blocks.append(Matrix(Batch(address, dtype), rows, columns, (down, along)))
                helper.write(b, *blocks, *(words[_BLOCK_WORDS * len(dtypes) + i] for i in range(numbers)))


def _write_script(b: Builder, given: Pointer, task: Value, thread: Value, arrays: int, *uses: _Use) -> None:
    """A task is one of a stage's, or if that has only one, a share of the batch."""
    code, tasks, batch, share, scratch, per_thread = (given[i] for i in range(6))
    table, own, first = code.pointer(_INT64), task % tasks, task // tasks * share
    bases = b.array(_INT64, 2 + arrays) + 1
    bases[_NUMBER], bases[SCRATCH] = 0, scratch + thread * per_thread
    with b.loop(first, (first + share).intrinsic("smin", batch)) as index:
        for i in range(arrays):
            bases[FIRST_ARRAY + i] = given[6 + 2 * i] + index * given[7 + 2 * i]
        _follow(b, table + table[own], table[own + 1] - table[own], bases, uses)


def scripted(
    label: str, script: Script, specs: Sequence[Spec], batch: int, tasks: int, serial: bool
) -> Routine:
    """A script for each matrix, in at most so many `tasks`. If `serial`, BLAS's own threads stay asleep."""
    share = -(-batch // tasks)
    shares = -(-batch // share)

    def emit(code: native.Assembler, *addresses: Address) -> None:
        @functools.cache
        def keep(data: bytes) -> int:
            return code.constant(np.frombuffer(data, np.float32).copy()).offset

        uses: dict[_Use, int] = {}
        stages = [[_encode(task, uses, keep) for task in stage] for stage in script.stages if any(stage)]
        arrays = [x for at, spec in zip(addresses, specs) for x in (at, spec.nbytes // batch)]
        memory = addresses[-1], script.scratch * (shares > 1), *arrays
        with code.serial_blas(serial):
            for stage in stages:
                starts = np.cumsum([len(stage) + 1, *map(len, stage)])
                table = code.constant(np.concatenate([starts, *stage]).astype(np.int64))
                given = table, len(stage), batch, share, *memory
                code.launch(_write_script, (len(specs), *uses), len(stage) * shares, *given)

    return Routine(label, emit, script.scratch * (native.thread_count() if shares > 1 else 1))


class Across(NamedTuple):
    """A method of `lanes.py`. `write` gets each array, scratch for `work` elements, `sizes` and `options`."""

    write: Callable[..., object]
    work: int
    sizes: tuple[int, ...]
    options: tuple[Hashable, ...] = ()


def _write_across(
    b: Builder, given: Pointer, task: Value, thread: Value, method: Across, operands: int, *dtypes: DType
) -> None:
    """The matrices are transposed into lanes, and the results back."""
    width = native.vector_lanes(real_of(dtypes[0]))
    batch, share, per_thread, scratch = (given[i] for i in range(4))
    buffers = [[given[4 + 3 * i + j] for j in range(3)] for i in range(len(dtypes))]
    sizes = [given[4 + 3 * len(dtypes) + i] for i in range(len(method.sizes))]
    with b.loop(task * share, (task * share + share).intrinsic("smin", batch), width) as start:
        # The last lanes go back over matrices that are done, so they need no mask.
        first, work = start.intrinsic("smin", batch - width), scratch + thread * per_thread
        arrays, writes = [], []
        for i, ((address, size, flip), dtype) in enumerate(zip(buffers, dtypes)):
            dense, array = Batch(address, dtype).after(first * size).address, Batch(work, dtype, width)
            work, reals = array.after(size).address, size * array.parts
            if i < operands:
                b.call(flip, dense, reals, array.address, width, width, reals)
            else:
                writes.append((flip, array.address, width, dense, reals, reals, width))
            arrays.append(array)
        spare = Batch((work + (_ALIGNMENT - 1)) & -_ALIGNMENT, dtypes[0], width)
        method.write(b, *arrays, spare, *sizes, *method.options)
        for call in writes:
            b.call(*call)


def across(
    label: str, method: Across, specs: Sequence[Spec], operands: int, batch: int, tasks: int
) -> Routine:
    """One matrix in each lane of the vectors, in at most so many `tasks`."""
    dtypes = [spec.dtype for spec in specs]
    width = native.vector_lanes(real_of(dtypes[0]))
    work = width * (method.work * dtypes[0].itemsize + sum(spec.nbytes for spec in specs) // batch)
    work, share = (work // _ALIGNMENT + 2) * _ALIGNMENT, -(-batch // tasks // width) * width
    any_size = method._replace(work=0, sizes=(0,) * len(method.sizes))  # so that all sizes share a kernel

    def emit(code: native.Assembler, *addresses: Address) -> None:
        flips = (native.transposer(real_of(dtype).itemsize) for dtype in dtypes)
        buffers = [
            x for at, spec, flip in zip(addresses, specs, flips) for x in (at, spec.size // batch, flip)
        ]
        given = batch, share, work, addresses[-1], *buffers, *method.sizes
        code.launch(_write_across, (any_size, operands, *dtypes), -(-batch // share), *given)

    return Routine(label, emit, work * (native.thread_count() if share < batch else 1))
