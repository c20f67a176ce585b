"""Two searches for cheap contraction trees. The same arguments always give the same tree."""

from __future__ import annotations

import functools
import heapq
import math
import operator
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pullback.einsum.notation import Network

# Operands are 0 to n - 1, and the result of step i is n + i.
Pairs = tuple[tuple[int, int], ...]

_HOT, _COLD = 0.4, 0.05  # a rotation that makes its two steps e^t times as costly is taken 1 time in e
_NOISE = 2.0  # so a label may go ahead of one whose product is e^2 times smaller


class _Sizes(dict[int, int]):
    """The number of elements for each set of labels, given as bits."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._labels = defaultdict[int, int](int)  # of each size
        for label, size in enumerate(sizes):
            self._labels[max(size, 1)] |= 1 << label

    def __missing__(self, labels: int) -> int:
        self[labels] = size = math.prod(
            [n ** (labels & of_n).bit_count() for n, of_n in self._labels.items()]
        )
        return size


def _bits(labels: int) -> Iterator[int]:
    while labels:
        yield (label := labels.bit_length() - 1)
        labels ^= 1 << label


def annealed(
    network: Network, pairs: Pairs, terms: Sequence[Sequence[int]], sweeps: int, write: int
) -> Pairs:
    """The cheapest tree met by simulated annealing, in `sweeps` that try to rotate the tree at each step.

    `terms` has the labels of each operand and of each step's result. A step costs its multiplications, and
    `write` for each element of its result.
    """
    count, size, draw = len(network.terms), _Sizes(network.sizes), random.Random(0).random
    labels = [sum(1 << label for label in term) for term in terms]
    children = [(0, 0)] * count + list(pairs)
    total = sum(
        size[labels[i] | labels[j]] + write * size[labels[k]] for k, (i, j) in enumerate(pairs, count)
    )
    least, best = total, children.copy()
    for sweep in range(sweeps):
        temperature = _HOT * (_COLD / _HOT) ** (sweep / sweeps)
        for top in range(count, len(children)):
            # ((a, b), c) may become ((a, c), b).
            choice = int(4 * draw())
            inner, c = children[top] if choice & 1 else children[top][::-1]
            if inner < count:
                inner, c = c, inner
                if inner < count:
                    continue
            a, b = children[inner] if choice & 2 else children[inner][::-1]
            of_a, of_b, of_c, old = labels[a], labels[b], labels[c], labels[inner]
            new = (of_a | of_c) & (of_b | labels[top])
            before = size[of_a | of_b] + write * size[old] + size[old | of_c]
            after = size[of_a | of_c] + write * size[new] + size[new | of_b]
            if after <= before or draw() < (before / after) ** (1 / temperature):
                children[top], children[inner], labels[inner] = (inner, b), (a, c), new
                total += after - before
        if total < least:
            least, best = total, children.copy()
    return _in_order(best, count)


def _in_order(children: Sequence[tuple[int, int]], count: int) -> Pairs:
    """The steps of a tree, each after those that it needs. The last node is the root."""
    nodes, stack = [], [len(children) - 1]
    while stack:
        if (node := stack.pop()) >= count:
            nodes.append(node)
            stack += children[node]
    numbers = {node: number for number, node in enumerate(reversed(nodes), count)}
    return tuple(
        (numbers.get(i, i), numbers.get(j, j)) for i, j in map(children.__getitem__, reversed(nodes))
    )


def by_elimination(network: Network, terms: Sequence[Sequence[int]], seed: int) -> Pairs:
    """A tree that sums one label at a time, which suits labels that many tensors share.

    The next label is the one whose tensors give the smallest product, but for some noise from `seed`.
    """
    size, draw, count = _Sizes(network.sizes), random.Random(seed).random, len(network.terms)
    labels, pairs = [sum(1 << label for label in term) for term in terms], list[tuple[int, int]]()
    holders = defaultdict[int, set[int]](set)
    for tensor, term in enumerate(terms):
        for label in set(term).difference(network.output):
            holders[label].add(tensor)
    live, noise = set(range(count)), {label: _NOISE * draw() for label in holders}

    def union(tensors: Iterable[int]) -> int:
        return functools.reduce(operator.or_, [labels[i] for i in tensors], 0)

    def join(tensors: Iterable[int]) -> None:
        queue = sorted((size[labels[i]], i) for i in tensors)
        while len(queue) > 1:
            (_, i), (_, j) = heapq.heappop(queue), heapq.heappop(queue)
            pairs.append((i, j))
            labels.append(labels[i] | labels[j])
            live.symmetric_difference_update((i, j, len(labels) - 1))
            heapq.heappush(queue, (size[labels[-1]], len(labels) - 1))

    def score(label: int) -> tuple[float, int]:
        return math.log(size[union(holders[label])]) + noise[label], label

    scores = {label: score(label) for label in holders}
    waiting = sorted(scores.values())  # a heap, which keeps outdated scores too
    while scores:
        _, label = entry = heapq.heappop(waiting)
        if scores.get(label) != entry:
            continue
        del scores[label]
        join(joined := holders.pop(label))
        result = len(labels) - 1 if len(joined) > 1 else min(joined)
        labels[result] &= ~(1 << label)
        for other in filter(scores.__contains__, _bits(labels[result])):
            holders[other] = holders[other] - joined | {result}
            scores[other] = score(other)
            heapq.heappush(waiting, scores[other])
    join(live)
    return tuple(pairs)
