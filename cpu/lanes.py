"""Loads and stores of vectors whose lanes are not neighbours in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from pullback.core.dtypes import int64
from pullback.cpu.ir import Pointer, Value
from pullback.cpu.machine import processor

Spread: TypeAlias = Value | Sequence[int]  # the stride from lane to lane, or each lane's offset


def _offsets(spread: Spread, lanes: int, live: Value | None) -> Sequence[Value | int] | Value:
    """One by one where LLVM would split a gather anyway, and then take each address out of a vector."""
    if not isinstance(spread, Value):
        return spread
    if processor().masks:
        return spread.builder.vector(range(lanes), int64) * spread
    # Dead lanes repeat the last live one.
    return [spread * (lane if live is None else (live - 1).intrinsic("smin", lane)) for lane in range(lanes)]


def gather(first: Pointer, spread: Spread, lanes: int, live: Value | None) -> Value:
    if isinstance(offsets := _offsets(spread, lanes, live), Value):
        return first.load(lanes, live, offsets)
    return first.builder.joined([first[offset] for offset in offsets])


def scatter(first: Pointer, spread: Spread | None, x: Value, live: Value | None) -> None:
    """A scalar needs no `spread`."""
    offsets = [0] if spread is None else _offsets(spread, x.lanes, live)
    if isinstance(offsets, Value):
        return first.store(x, live, offsets)
    for lane, offset in reversed(list(enumerate(offsets))):  # so that a live lane is the last to write
        first[offset] = x.shuffle([lane])
