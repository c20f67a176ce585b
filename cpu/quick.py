"""The quick form of a pass over a row: one test for NaN, in place of one at each product that absorbs it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from pullback.compiler.loops.quick import PLAIN, telling
from pullback.compiler.passes import Pass
from pullback.compiler.region import Node
from pullback.cpu.ir import Value
from pullback.cpu.nest import is_series
from pullback.ops import scalar

_OPERATORS = {scalar.multiply: operator.mul, scalar.divide: operator.truediv}
_LEAST = 3  # such products, from which one test costs less than theirs


class Quick(NamedTuple):
    plain: dict[int, Callable[[Value, Value], Value]]  # the products, without their tests
    telling: list[int]  # one of these is NaN if a product is
    again: list[int]  # what is then computed with care. It starts from memory, so little waits in registers
    results: list[int]  # those of them that are read after the pass


def quick_form(nodes: Sequence[Node], current: Pass, kept: Collection[int]) -> Quick | None:
    maps = [number for number in current.computed if nodes[number].kind == "map"]
    plain = {n: _OPERATORS[PLAIN[nodes[n].detail[0]]] for n in maps if nodes[n].detail[0] in PLAIN}
    doubtful = set(plain)
    for number in current.computed:
        if not doubtful.isdisjoint(nodes[number].args):
            doubtful.add(number)
    # A guard must not see a false NaN, and a series takes too long to compile twice.
    if len(plain) < _LEAST or any(nodes[n].kind == "guard" or is_series(nodes[n]) for n in doubtful):
        return None
    results = sorted(doubtful.intersection([*current.roots, *kept]))
    needed, again = set(results), []
    for number in reversed(current.computed):
        if number in needed and nodes[number].kind != "guard" and not is_series(nodes[number]):
            again.append(number)
            needed.update(nodes[number].args)
    return Quick(plain, telling(nodes, maps), again[::-1], results)
