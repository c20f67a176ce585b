"""The passes that group, and the tables of merged launches. Nothing here needs a device."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
from groups.blocks import mixed, moved, random_blocks

import pullback as pb
from pullback.compiler.groups.limits import GroupLimits
from pullback.compiler.groups.ops import Piece, copies, grouped
from pullback.compiler.groups.strides import Strided, in_step
from pullback.compiler.schedule import schedule
from pullback.cpu.groups import share_out
from pullback.extend import BackendKind, Family, Primitive
from pullback.gpu import Launch, Step, catalogue
from pullback.gpu.groups.lanes import MAX_LANES, shared_out
from pullback.gpu.groups.launches import copy_launch
from pullback.gpu.groups.merging import MAX_ADDRESSES, as_row, batches, merged, stand_in
from pullback.gpu.groups.recording import Recorder
from pullback.gpu.groups.steps import Layout
from pullback.gpu.target import TARGET
from pullback.linalg import primitives

LIMITS = GroupLimits(elements=1 << 16, min_members=3, max_members=64, min_pieces=8, ahead_bytes=1 << 22)
DEVICE = SimpleNamespace(multiprocessors=132, shared_memory=200 << 10, info=SimpleNamespace(float64_rate=0.5))


def steps_of(f, *args, **limits):
    program = schedule(pb.make_program(f, *args), TARGET._replace(groups=LIMITS._replace(**limits)))
    return [equation for equation in program.equations if equation.op.name != "reshape"]


def sizes_of(steps):
    return [len(e.params["members"]) if e.op is grouped else 1 for e in steps]


def squares(*sides):
    return [np.ones((side, side)) for side in sides]


def powers(blocks, counts):
    results = []
    for x, count in zip(blocks, counts):
        y = x
        for _ in range(count):
            y = y @ x
        results.append(y)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_member_reads_what_is_not_yet_there(seed):
    blocks = random_blocks([(n, n + 1) for n in range(5, 11)], "float64")
    program = schedule(
        pb.make_program(lambda xs: mixed(pb, xs, seed), blocks), TARGET._replace(groups=LIMITS)
    )
    there = {*program.inputs, *program.constants}
    for equation in program.equations:
        members = equation.params["members"] if equation.op is grouped else [equation]
        assert all(x in there or hasattr(x, "value") for member in members for x in member.inputs)
        assert there.isdisjoint(equation.outputs)
        there.update(equation.outputs)
    assert there >= set(program.outputs)
    assert any(equation.op is grouped for equation in program.equations)


def test_blocks_that_are_written_one_after_the_other_run_in_step():
    assert sizes_of(steps_of(lambda xs: powers(xs, [3] * 5), squares(20, 21, 22, 23, 24))) == [5, 5, 5]


def test_a_block_with_a_shorter_way_waits_for_the_others():
    def f(xs):
        return powers([xs[0], *map(pb.linalg.cholesky, xs[1:])], [1] * 4)

    assert sizes_of(steps_of(f, squares(20, 21, 22, 23)))[-1] == 4


def test_large_steps_and_few_steps_stay_alone():
    assert sorted(sizes_of(steps_of(lambda xs: powers(xs, [1] * 4), squares(20, 300, 22, 23)))) == [1, 3]
    assert sizes_of(steps_of(lambda xs: powers(xs, [1] * 2), squares(20, 21))) == [1, 1]
    assert sizes_of(steps_of(lambda xs: powers(xs, [1] * 7), squares(*range(20, 27)), max_members=4)) == [
        4,
        3,
    ]


def test_little_is_computed_before_its_turn():
    blocks = squares(*[100] * 40)
    steps = steps_of(lambda xs: powers(xs, [2] * 40), blocks, ahead_bytes=3 * blocks[0].nbytes)
    assert 3 <= max(sizes_of(steps)) <= 7


def test_effects_keep_their_order():
    def f(xs):
        for i, x in enumerate(xs):
            pb.debug.print(f"block {i}: {{}}", powers([x], [4 - i])[0])

    printed = [
        e.inputs[0].spec.shape[0] for e in steps_of(f, squares(20, 21, 22, 23)) if e.op.has_effects(e.params)
    ]
    assert printed == [20, 21, 22, 23]


def test_the_steps_do_not_grow_with_the_blocks():
    def f(xs):
        halves = [pb.concatenate([x[:2].T, x[2:5].T], axis=1) for x in xs]
        return [x @ y for x, y in zip(xs, halves)]

    for count in (6, 60):
        steps = steps_of(f, squares(*range(9, 9 + count)))
        assert [next(iter(e.params["members"])).op.name for e in steps] == ["copies", "contract"]


def test_arithmetic_is_not_taken_out_of_a_kernel():
    steps = steps_of(lambda xs: [pb.concatenate([2 * x, pb.sin(x)]) for x in xs], squares(*range(9, 19)))
    assert all(m.op is not copies for e in steps for m in e.params.get("members", [e]))
    assert sum(sizes_of(steps)) == 10


@pytest.mark.parametrize("seed", range(3))
def test_views_reshape_exactly_when_numpys_do(seed):
    rng, base = np.random.default_rng(seed), np.arange(144)

    def elements(view):
        return view.start + np.tensordot(view.strides, np.indices(view.shape), 1)

    for _ in range(200):
        x = moved(np, base.reshape(6, 4, 6), rng)
        if not np.shares_memory(x, base):
            continue
        view = Strided(x.shape, int(x.flat[0]), tuple(stride // x.itemsize for stride in x.strides))
        shape = moved(np, np.empty(x.size), rng).shape
        if np.prod(shape) == x.size:
            reshaped = view.reshaped(shape)
            assert bool(reshaped) == np.shares_memory(x.reshape(shape), base)
            assert not reshaped or np.array_equal(elements(reshaped), x.reshape(shape))
        source, target = in_step(view, Strided.dense(x.shape))
        assert np.array_equal(x.ravel()[elements(target).astype(int)], elements(source))


def test_a_table_gives_each_block_its_place_and_its_arguments():
    tagged = np.uint64(stand_in(1))  # a number that only looks like an address
    given = [((2, 3), stand_in(7) - 16, -5), ((1, 1, 2), stand_in(4) + 8, tagged)]
    one = merged([as_row(Launch("", "kernel", grid, 32, (at, n, 0.5))) for grid, at, n in given])
    addresses = np.frombuffer(one.addresses(range(0, 8000, 1000)), np.uint64)
    rows = one.table[one.rows_at :].view(np.uint64).reshape(2, -1, 2)
    words = (rows[..., 0] + addresses[rows[..., 1]])[:, 1:]
    assert [struct.unpack("Qqd", row) for row in words] == [(6984, -5, 0.5), (4008, tagged.astype(int), 0.5)]
    blocks = one.table[: one.rows_at].view(np.uint32).reshape(-1, 4).tolist()
    assert blocks == [*([0, x, y, 0] for y in range(3) for x in range(2)), [1, 0, 0, 0], [1, 0, 0, 1]]
    assert one.launch.grid == 8


def test_a_piece_may_lie_far_into_its_source():
    piece = Piece(0, (9,), 5 << 30, (1,), 2, (1,))
    row = as_row(copy_launch(piece, np.dtype("float64"), stand_in(3), stand_in(4)))
    assert list(row.slots.values()) == [3, 4]
    assert struct.unpack_from("3q", row.words, 8) == (0, 16, 5 << 30)


def test_only_launches_of_one_kernel_merge_and_their_addresses_fit():
    def job(name, slot, block=32):
        return [as_row(Launch("", name, 1, block, (stand_in(slot),)))]

    assert list(batches([job("a", 0), job("b", 1), job("a", 2), job("a", 3, 64)])) == [[0, 2], [1], [3]]
    assert list(map(len, batches([job("a", slot) for slot in range(600)]))) == [
        MAX_ADDRESSES,
        600 - MAX_ADDRESSES,
    ]


def test_lanes_are_loaded_evenly():
    costs = [1, 9, *[3] * (3 * MAX_LANES - 3)]
    lanes = shared_out(costs)
    assert sorted(step for lane in lanes for step in lane) == list(range(len(costs)))
    assert max(sum(costs[step] for step in lane) for lane in lanes) == 10


@pytest.mark.nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("name", ["svdvals", "eigh", "qr", "cholesky", "inv", "fused"])
def test_merged_kernels_compile(name):
    catalogue.check("groups")
    blocks = random_blocks([(n, n) for n in (13, 14, 15)], "complex128")
    groups = [
        e
        for e in steps_of(lambda xs: list(map(getattr(pb.linalg, name, pb.tanh), xs)), blocks)
        if e.op is grouped
    ]
    layout = Layout(DEVICE, groups[0].params["members"])
    assert len(layout.jobs) == 3
    jobs = [list(map(as_row, job.launches)) for job in layout.jobs]
    assert max(map(len, batches(jobs))) > 1
    for batch in batches(jobs):
        for rows in zip(*(jobs[number] for number in batch)):
            merged(rows).launch.check()


def test_a_step_that_may_do_more_than_launch_is_not_listed():
    def listed(plan):
        recorder = Recorder(SimpleNamespace(stream=1, fill=pytest.fail, multiprocessors=7))
        return recorder.launches(plan(recorder), [11, 12, 0])

    def launching(engine):
        return engine.kernel_step(Launch("", "kernel", engine.multiprocessors, 32, (..., 5, ...)))

    assert listed(launching) == [Launch("", "kernel", 7, 32, (11, 5, 12))]
    assert not listed(lambda engine: launching(engine)._replace(concurrent=False, run=pytest.fail))
    assert not listed(lambda engine: launching(engine)._replace(run=lambda *_: engine.fill("it ran")))
    assert not listed(lambda engine: engine.stream and launching(engine)._replace(run=pytest.fail))


@pytest.mark.parametrize(
    ("sides", "threads", "shared"),
    [
        ((35, 50, 40), 2, ([], [[1], [2], [0]])),
        ((35, 50, 40), 1, ([0, 1, 2], [])),
        ((3, 5, 4), 2, ([0, 1, 2], [])),
        ((300, 310, 320), 16, ([0, 1, 2], [])),
        ((40, 5, 200, 50, 6), 2, ([2], [[3], [0], [4, 1]])),
    ],
    ids=["longest first", "one thread", "too little", "each takes all threads", "one takes all threads"],
)
def test_the_tasks_of_the_cpu(sides, threads, shared):
    assert (
        share_out(pb.make_program(lambda xs: [x @ x for x in xs], squares(*sides)).equations, threads)
        == shared
    )


def test_members_on_one_lane_share_their_scratch(register):
    family = Family("lanes_test")
    op = family.add(Primitive("lanes_test.factor"))
    op.def_infer(lambda x: x)
    op.groupable = True
    family.implement(op, BackendKind.CPU, lambda x: abs)
    family.implement(op, BackendKind.CUDA, lambda _, x: Step(pytest.fail, "library", scratch=256 * x.size))
    register(family)
    (group,) = steps_of(lambda xs: list(map(op, xs)), [np.ones(4)] * (3 * MAX_LANES))
    layout = Layout(DEVICE, group.params["members"])
    starts = [{layout.scratches[e.outputs[0]] for e in lane} for lane in layout.lanes]
    assert starts == [{1024 * lane} for lane in range(MAX_LANES)]
    assert layout.scratch == 1024 * MAX_LANES


@pytest.mark.parametrize(("sides", "tasks"), [((500, 30), []), ((500, 480, 490), [[0], [2], [1]])])
def test_a_factorization_keeps_its_threads_unless_others_need_them(sides, tasks):
    program = pb.make_program(lambda xs: list(map(primitives.cholesky, xs)), squares(*sides))
    assert share_out(program.equations, 16)[1] == tasks
