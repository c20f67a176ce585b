"""The order in which a network's tensors are contracted."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pullback.einsum.notation import Network
from pullback.einsum.search import Pairs, annealed, by_elimination
from pullback.errors import ArgumentError

_CROWD = 48  # a greedy search pairs up all the tensors that share a label, which is quadratic
_COSTLY, _WRITE = 1e8, 24  # in multiplications: a path that is worth a longer search, and storing an element
_EXHAUSTIVE = 4  # operands, up to which opt_einsum tries every path
_MOVE = 20_000  # multiplications that take a CPU about as long as trying one rotation
_MAX_MOVES, _MAX_SWEEPS = 60_000, 1000  # a tenth of a second; and as many as a small tree gains from
_ELIMINATIONS, _MOVES_PER_LABEL = 12, 50  # the most that are tried, and what each costs
# How to rank a step, by the sizes of its result and its two tensors. No one of them suits every network.
_GREEDY_COSTS: list[Callable[..., int]] = [
    lambda result, a, b, *_: result,
    lambda result, a, b, *_: result - 2 * (a + b),
    lambda result, a, b, *_: (result << 32) // (a + b),
]


def optimize_key(optimize: Any) -> Hashable:
    """What `optimize=` asks for, as a key: a strategy's name, a path of tuples, or an optimizer."""
    if isinstance(optimize, str):
        return optimize
    if optimize is None or isinstance(optimize, bool):
        return "left-to-right" if optimize is False else "auto"
    if callable(optimize):
        return optimize  # type: ignore[no-any-return]
    try:
        steps = list(optimize.get_path() if hasattr(optimize, "get_path") else optimize)
        if steps and isinstance(steps[0], str) and steps[0] == "einsum_path":
            del steps[0]
        return tuple([tuple(map(operator.index, step)) for step in steps])
    except TypeError:
        raise ArgumentError(
            "einsum: optimize takes a strategy's name, a path such as [(1, 2), (0, 1)], or an opt_einsum "
            f"or cotengra optimizer; got {optimize!r}"
        ) from None


def find_path(network: Network, optimize: Any) -> Pairs:
    """The pairs to contract, for a result of `optimize_key`."""
    count = len(network.terms)
    if isinstance(optimize, tuple):
        return _pairs(network, optimize)
    if optimize == "left-to-right":
        return tuple((count + i - 2 if i > 1 else 0, i) for i in range(1, count))
    if count < 3 and optimize == "auto":
        return ((0, 1),) * (count - 1)
    if optimize == "auto":
        return _default_path(network)
    search = _strategy(optimize) if isinstance(optimize, str) else optimize
    return _pairs(network, search(*symbolic(network)) if count > 2 else [range(count)])


def symbolic(network: Network) -> tuple[list[frozenset[str]], frozenset[str], dict[str, int]]:
    """The inputs, output and sizes as optimizers take them. They work with logarithms, so no size is 0."""
    names = [symbol(label) for label in range(len(network.sizes))]
    output, *inputs = (frozenset(names[label] for label in term) for term in (network.output, *network.terms))
    return inputs, output, {name: max(size, 1) for name, size in zip(names, network.sizes)}


def symbol(label: int) -> str:
    """The one character by which an optimizer knows a label."""
    return chr(0x10000 + label)


def _strategy(name: str) -> Any:
    import opt_einsum

    try:
        return opt_einsum.paths.get_path_fn(name)
    except KeyError:
        raise ArgumentError(
            f"einsum: {name!r} is not a strategy; use 'auto', 'auto-hq', 'greedy', 'optimal', 'dp', "
            "'branch-2', 'branch-all', 'random-greedy' or 'left-to-right'"
        ) from None


def _default_path(network: Network) -> Pairs:
    """opt_einsum's choice by the number of operands or, if that is costly, the best of several, annealed."""
    counts = Counter(label for term in network.terms for label in set(term))
    crowded = [label for label, count in counts.items() if count > _CROWD]  # searched as if they were kept
    problem = symbolic(network._replace(output=(*network.output, *crowded)))

    def work(pairs: Pairs) -> int:
        labels = result_labels(network, pairs)
        written = sum(map(network.size, labels[len(network.terms) :]))
        return sum(network.size({*labels[i], *labels[j]}) for i, j in pairs) + _WRITE * written

    found = [_pairs(network, _strategy("auto")(*problem))]
    if work(found[0]) <= _COSTLY:
        return found[0]
    found += [_pairs(network, _strategy("greedy")(*problem, cost_fn=cost)) for cost in _GREEDY_COSTS]
    if len(network.terms) <= _EXHAUSTIVE:
        return min(found, key=work)

    def moves(pairs: Pairs) -> int:
        """The search takes about as long as the contraction would, at most."""
        return min(work(pairs) // _MOVE, _MAX_MOVES)

    best, terms = min(found, key=work), result_labels(network, ())
    trials = min(_ELIMINATIONS, moves(best) // (_MOVES_PER_LABEL * len(network.sizes)))
    best = min([best, *(by_elimination(network, terms, seed) for seed in range(trials))], key=work)
    sweeps = min(moves(best) // len(best), _MAX_SWEEPS)
    return annealed(network, best, result_labels(network, best), sweeps, _WRITE)


def _pairs(network: Network, path: Sequence[Sequence[int]]) -> Pairs:
    """A NumPy path as pairs. A step of more than two tensors is ordered by the default strategy."""
    count = len(network.terms)
    live, pairs = list(range(count)), list[tuple[int, int]]()
    for number, step in enumerate(path):
        if not step or len(set(step)) != len(step) or not all(0 <= i < len(live) for i in step):
            raise ArgumentError(
                f"einsum: step {number} of the path is {tuple(step)}, but it must name distinct positions "
                f"among the {len(live)} operands that are left"
            )
        group = [live.pop(i) for i in sorted(step, reverse=True)][::-1]
        inner = [(0, 1)] * (len(group) - 1) if len(group) < 3 else _within(network, pairs, group)
        for i, j in inner:
            pairs.append((group[i], group[j]))
            group.append(count + len(pairs) - 1)
        live.append(group[-1])
    if len(live) > 1:
        raise ArgumentError(
            f"einsum: the path leaves {len(live)} of {count} operands uncontracted; it must end with one"
        )
    return tuple(pairs)


def _within(network: Network, pairs: Sequence[tuple[int, int]], group: Sequence[int]) -> Pairs:
    """A path for the tensors `group` that exist after `pairs`."""
    terms = dict(enumerate(result_labels(network, pairs)))
    inside = tuple(terms.pop(i) for i in group)
    done = {i for pair in pairs for i in pair}
    needed = set(network.output).union(*(term for i, term in terms.items() if i not in done))
    kept = tuple(needed.intersection(label for term in inside for label in term))
    return find_path(network._replace(terms=inside, output=kept), "greedy")


def result_labels(network: Network, pairs: Sequence[tuple[int, int]]) -> list[tuple[int, ...]]:
    """The labels of each operand, after its own diagonals and sums, and then of each step's result.

    A result has its batch labels first, then the first tensor's and the second's, as a GEMM leaves them.
    """
    users = Counter(label for term in (*network.terms, network.output) for label in set(term))
    labels = [tuple(k for k in dict.fromkeys(term) if users[k] > 1) for term in network.terms]
    for i, j in pairs:
        left, right = labels[i], labels[j]
        shared = [k for k in left if k in right]
        users.subtract(shared)
        free = [k for k in left + right if k not in shared]
        labels.append((*(k for k in shared if users[k] > 1), *free))
    return labels


def positions(pairs: Pairs) -> list[tuple[int, ...]]:
    """The pairs as a NumPy path, whose steps remove their operands from a list and append their result."""
    live, path = list(range(len(pairs) + 1)), list[tuple[int, ...]]()
    for number, pair in enumerate(pairs, len(live)):
        path.append(tuple(sorted(map(live.index, pair))))
        live = [*(i for i in live if i not in pair), number]
    return path or [(0,)]


def label_order_path(terms: Sequence[Sequence[int]], order: Sequence[int]) -> list[tuple[int, ...]]:
    """The NumPy path that joins the tensors on each label in turn, and then whatever is left."""
    live, path = [set(term) for term in terms], []
    for label in order:
        if len(step := tuple(i for i, term in enumerate(live) if label in term)) == 2:
            live.append(live.pop(step[1]) | live.pop(step[0]))
            path.append(step)
    return [*path, tuple(range(len(live)))]
