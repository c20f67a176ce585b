"""One pass over an array in native CPU code: transforms along an axis, short enough to stay in the cache."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pullback.extend import DType, Spec, complex_of, is_complex, native, real_of
from pullback.fft import steps

_CYCLES = 4  # for each element of a pass
# These tables are as large as their signal, so the programs that hold one share it.
_twists = weakref.WeakValueDictionary[Hashable, np.ndarray]()


class _Step(NamedTuple):
    write: Callable[..., None]
    key: tuple[Hashable, ...]  # after the dtype
    words: tuple[Any, ...]  # an array stands for its address


class Lines(NamedTuple):
    """An array as signals of `length` elements, each `after` apart."""

    length: int
    after: int
    dtype: DType

    @classmethod
    def of(cls, x: Spec, axis: int) -> Lines:
        return cls(x.shape[axis], math.prod(x.shape[axis + 1 :]), x.dtype)

    @property
    def points(self) -> int:
        """The complex numbers in a signal. Real samples go in pairs."""
        return self.length if is_complex(self.dtype) else self.length // 2

    @property
    def signals(self) -> steps.Signals:
        parts, part = (2, 1) if is_complex(self.dtype) else (1, self.after)
        return steps.Signals(self.after, parts * self.length * self.after, parts, 2 * self.after, part)


def prime_factors(size: int) -> list[int]:
    """In ascending order."""
    found = []
    for prime in range(2, math.isqrt(size) + 1):
        while size % prime == 0:
            found.append(prime)
            size //= prime
    return found + [size] * (size > 1)


def roots(size: int, powers: np.ndarray, dtype: DType) -> np.ndarray:
    """`exp(-2j * pi * powers / size)`. Only an eighth of a turn is computed, so quarters are exact."""
    quarters = (8 * (powers := powers % size) + size) // (2 * size)
    angles = (quarters * size - 4 * powers) * (np.pi / 2) / size
    turns = np.array([1, -1j, -1, 1j, 1])[quarters]
    return np.asarray((np.cos(angles) + 1j * np.sin(angles)) * turns, complex_of(dtype))


class _Stages(NamedTuple):
    steps: list[_Step]
    order: np.ndarray  # where they leave each term. The one more of a real transform comes last


@functools.lru_cache(64)  # of at most some tens of kilobytes each
def _stages(size: int, real: DType) -> _Stages:
    primes = prime_factors(size)
    eights, twos = divmod(primes.count(2), 3)
    evens = [8] * (eights - 1) + [4, 4] if eights and twos == 1 else [8] * eights + [1 << twos] * bool(twos)
    found, blocks, order = [], 1, np.zeros(1, np.int64)
    for radix in [prime for prime in reversed(primes) if prime > 2] + evens:
        rest = size // (blocks * radix)
        words = blocks, rest, roots(rest * radix, np.outer(np.arange(rest), np.arange(radix)), real)
        if radix in steps.WRITTEN_OUT:
            found.append(_Step(steps.write_stage, (radix, rest == 1), words))
        else:
            found.append(
                _Step(steps.write_odd_stage, (), (*words, radix, roots(radix, np.arange(radix), real)))
            )
        blocks, order = blocks * radix, np.add.outer(rest * np.arange(radix), order).ravel()
    return _Stages(found, np.append(order, size))


def one_pass(signals: int, source: Lines, target: Lines, inverse: bool, twists: int = 1) -> native.Routine:
    """The transforms of `signals` lines, which are counted in C order on each side.

    With `twists`, term `k` of signal `i` is then turned by `k * (i // target.after % twists)` steps of the
    longer transform that has that many times the points.
    """
    real, size = real_of(source.dtype), min(source.points, target.points)
    lanes = native.vector_lanes(real)
    per_thread = 2 * (size + 1) * lanes * real.itemsize
    share = -(-signals // lanes // native.task_count(_CYCLES * signals * size)) * lanes
    tasks = -(-signals // share)

    def taken(x: native.Address, y: native.Address) -> Iterator[_Step]:
        stages, order = _stages(size, real)
        places = order[-np.arange(size) % size] if inverse else order  # the inverse has the terms backwards
        halves = size, roots(2 * size, np.arange(size // 2 + 1), real)
        moves = [(side.points, at, signals - 1, *side.signals) for side, at in ((source, x), (target, y))]
        yield _Step(steps.write_gather, (source.signals.part == 1,), moves[0])
        if not is_complex(target.dtype):
            yield _Step(steps.write_fold, (), halves)
        yield from stages
        if not is_complex(source.dtype):
            yield _Step(steps.write_unfold, (), (*halves, order))
        if twists > 1:
            if (table := _twists.get(key := (size, twists, inverse, real))) is None:
                powers = np.outer(np.arange(twists), np.argsort(places[:size]))
                table = _twists[key] = roots(size * twists, -powers if inverse else powers, real)
            yield _Step(steps.write_twist, (), (table, size, target.after, twists))
        yield _Step(steps.write_scatter, (target.signals.part == 1,), (places, *moves[1]))

    def emit(code: native.Assembler, x: native.Address, y: native.Address, scratch: native.Address) -> None:
        todo, words = list(taken(x, y)), list[Any]()
        for write, key, own in todo:
            words += code.kernel(write, (real, *key)), len(own)
            words += [code.constant(word) if isinstance(word, np.ndarray) else word for word in own]
        code.launch(
            steps.write_steps, (lanes,), tasks, scratch, per_thread, signals, share, len(todo), *words
        )

    scratch = per_thread * (native.thread_count() if tasks > 1 else 1)
    return native.Routine("kernel fft", emit, scratch, overwrites=0 if source == target else None)
