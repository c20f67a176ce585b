"""Memory plans and the order of a graph's steps, neither of which needs a device."""

import itertools

import numpy as np
import pytest

from pullback.compiler.memory import Lifetime, plan_arena
from pullback.gpu import Step, scratch_layout
from pullback.gpu.ordering import Call, dependencies, with_rests
from pullback.gpu.pool import AddressCache, Block, Ledger


@pytest.mark.parametrize("count", [0, 1, 60, 1500])
def test_buffers_in_use_together_never_overlap(count):
    rng = np.random.default_rng(count)
    sizes, first = (2 ** rng.uniform(0, 22, count)).astype(int), rng.integers(0, count + 1, count)
    last = first + rng.integers(0, 30, count)
    offsets, total = plan_arena([Lifetime(*map(int, row)) for row in zip(sizes, first, last)])
    start = np.array(offsets, int)
    assert not (start % 256).any() and (start + sizes <= total).all()
    meet = (first[:, None] <= last) & (first <= last[:, None])
    overlap = (start[:, None] < start + sizes) & (start < (start + sizes)[:, None])
    np.testing.assert_array_equal(meet & overlap, np.eye(count, dtype=bool))
    live = max((sizes[(first <= t) & (t <= last)].sum() for t in first), default=0)
    assert total <= 1.5 * live + 256


def test_a_long_chain_needs_a_few_buffers():
    _, total = plan_arena([Lifetime(4096, step, step + 1) for step in range(20_000)])
    assert total <= 4 * 4096


def test_small_places_rest_along_a_chain_but_not_between_large_groups():
    chain = [Lifetime(4096, step, step + 1) for step in range(100)]
    assert len(set(plan_arena(with_rests(chain))[0][:32])) == 32
    groups = [Lifetime(4096, step, step + 1) for step in range(50) for _ in range(100)]
    assert with_rests(groups)[:-200] == groups[:-200]
    assert all(rested.last >= given.last for rested, given in zip(with_rests(groups), groups))


def test_scratch_parts_are_aligned():
    assert scratch_layout(1, 0, 257, 256) == ([0, 256, 256, 768], 1024)


def call(reads, writes, concurrent=True):
    return Call(Step(print, "step", concurrent=concurrent), tuple(reads), tuple(writes))


def test_independent_steps_do_not_wait_for_each_other():
    diamond = [call([0], [1]), call([1], [2]), call([1], [3]), call([1, 2, 3], [4])]
    assert dependencies(diamond, {}) == [set(), {0}, {0}, {1, 2}]


@pytest.mark.parametrize("seed", range(5))
def test_steps_that_share_memory_or_a_handle_are_ordered(seed):
    rng = np.random.default_rng(seed)
    calls = [
        call(rng.integers(max(i - 6, 0), i, 2) if i % 3 else [], [i], rng.random() < 0.8) for i in range(80)
    ]
    last = [max(j for j, c in enumerate(calls) if i in c.reads + c.writes) for i in range(80)]
    buffers = [Lifetime(int(rng.integers(1, 3000)), i, last[i]) for i in range(80)]
    extents = {i: (at, at + buffers[i].nbytes) for i, at in enumerate(plan_arena(buffers)[0])}
    earlier = []
    for wait in dependencies(calls, extents):
        earlier.append(wait.union(*(earlier[i] for i in wait)))

    def touch(writes, uses):
        pairs = itertools.product(writes, uses)
        return any(extents[a][0] < extents[b][1] and extents[b][0] < extents[a][1] for a, b in pairs)

    for (i, a), (j, b) in itertools.combinations(enumerate(calls), 2):
        if (
            touch(a.writes, b.reads + b.writes)
            or touch(b.writes, a.reads)
            or not (a.step.concurrent or b.step.concurrent)
        ):
            assert i in earlier[j]


def random_program(rng):
    """Calls on slots, with in-place updates, and each slot's place in an arena that is reused at once."""
    calls, live = [], [0]
    for fresh in range(1, 60):
        reads = {int(slot) for slot in rng.choice(live[-5:], 2)}
        updates = fresh > 1 and rng.random() < 0.2 and max(reads)
        calls.append(call(sorted(reads), [updates or fresh]))
        live += [] if updates else [fresh]
    uses = {slot: [i for i, c in enumerate(calls) if slot in c.reads + c.writes] for slot in live[1:]}
    buffers = [Lifetime(int(rng.integers(1, 9)), min(steps), max(steps)) for steps in uses.values()]
    offsets, size = plan_arena(buffers, 1)
    return calls, {slot: (at, at + b.nbytes) for slot, at, b in zip(uses, offsets, buffers)}, size


@pytest.mark.parametrize("seed", range(30))
def test_every_order_that_the_edges_allow_gives_the_serial_result(seed):
    rng = np.random.default_rng(seed)
    calls, extents, size = random_program(rng)

    def results(order):
        memory, seen = [None] * size, {}
        for i in order:
            seen[i] = hash(
                (i, *(tuple(memory[slice(*extents.get(slot, (0, 0)))]) for slot in calls[i].reads))
            )
            start, stop = extents[calls[i].writes[0]]
            memory[start:stop] = [seen[i]] * (stop - start)
        return seen

    # Each segment is a graph of its own, as between steps that cannot be captured.
    edges = [0, *sorted(map(int, rng.choice(len(calls), 5, replace=False))), len(calls)]
    for _ in range(20):
        order = []
        for start, stop in itertools.pairwise(edges):
            waits, done = dependencies(calls[start:stop], extents), []
            while ready := [i for i, wait in enumerate(waits) if i not in done and wait <= set(done)]:
                done.append(ready[rng.integers(len(ready))])
            order += [start + i for i in done]
        assert results(order) == results(range(len(calls)))


def test_graphs_are_forgotten_once_a_block_goes_back_to_the_driver():
    ledger, graphs = Ledger(), AddressCache(8)
    blocks = [Block(np.empty(size, np.int8), ledger) for size in (100, 20)]
    for _ in range(2):
        assert graphs.find((512,), ledger) is None
        graphs.put((512,), "a graph")
        blocks.insert(0, Block(np.empty(3, np.int8), ledger))
        assert graphs.find((512,), ledger) == "a graph"
        blocks.pop()
    assert graphs.find((512,), ledger) is None
    assert ledger.reserved == 6
