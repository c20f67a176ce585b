"""Prepared programs: graphs, staging, and steps that cannot be captured."""

import numpy as np
import pytest

import pullback as pb
from pullback.core.registry import Cell, registry
from pullback.extend import BackendKind, Primitive
from pullback.gpu import Step, graphs

pytestmark = pytest.mark.gpu


def host(x):
    return np.asarray(x.to_device("cpu"))


@pytest.fixture
def copy_op(monkeypatch):
    """Makes an op that copies its operand, and the list of the times that its step ran from Python."""

    def make(*, reads_back=False, **declared):
        op, runs = Primitive("copy"), []
        op.def_infer(lambda x: x)

        def plan(engine, x):
            def run(source, destination, _):
                runs.append(engine.read(source, x.dtype) if reads_back else None)
                engine.copy(destination, source, x.nbytes)

            return Step(run, "a copy", **declared)

        monkeypatch.setitem(registry._cells, (op, BackendKind.CUDA), Cell(plan=plan))
        return op, runs

    return make


def ladder(copy, x, rungs=4):
    for _ in range(rungs):
        x = copy(x) + 1
    return x


@pytest.mark.parametrize("size", [3, 1 << 18], ids=["small", "large"])
def test_a_loop_settles_into_replaying_graphs(engine, copy_op, size):
    copy, runs = copy_op()
    f, x = pb.jit(lambda x: ladder(copy, x)), pb.zeros(size)
    for _ in range(20):
        x = f(x)
    runs.clear()
    for _ in range(80):
        x = f(x)
    assert not runs
    np.testing.assert_array_equal(host(x), 400)


def in_a_while_loop(step, x):
    return pb.while_loop(lambda s: s[1] < 40, lambda s: (step(s[0]), s[1] + 1), (x, 0))[0]


def in_a_long_scan(step, x):
    return pb.scan(lambda v, _: (step(v), None), x, length=9000)[0]


@pytest.mark.parametrize(("repeat", "steps"), [(ladder, 4), (in_a_while_loop, 0), (in_a_long_scan, 0)])
def test_no_graph_outlives_its_memory(engine, copy_op, monkeypatch, repeat, steps):
    """The driver hands the freed addresses out again."""
    copy, _ = copy_op()
    launched, capture = [], graphs.capture

    def dated(*args):
        replay, recorded = capture(*args), engine.pool.ledger.releases
        return lambda: (launched.append((recorded, engine.pool.ledger.releases)), replay())

    monkeypatch.setattr(graphs, "capture", dated)
    f, x = pb.jit(lambda x: repeat(copy, x)), pb.ones(1 << 19)
    for _ in range(3):
        launched.clear()
        for _ in range(6):
            np.testing.assert_array_equal(host(f(x)), 1 + steps)
        assert launched and all(recorded == now for recorded, now in launched)
        engine.free_caches()
    assert engine.pool.ledger.releases


@pytest.mark.parametrize("size", [3, 5003, 1 << 18])
@pytest.mark.parametrize("dtype", ["int8", "complex128"])
def test_replays_never_change_earlier_results(engine, copy_op, size, dtype):
    copy, runs = copy_op()
    f = pb.jit(lambda x: ladder(copy, x))
    inputs = [pb.full(size, value, dtype=dtype) for value in range(40)]
    outputs = [f(x) for x in inputs]
    for value, (x, y) in enumerate(zip(inputs, outputs)):
        assert (host(x) == value).all() and (host(y) == value + 4).all()
    if inputs[0].spec.nbytes <= 1 << 20:  # small operands reach a graph although no address repeats
        runs.clear()
        f(outputs[0])
        assert not runs


def test_hundreds_of_operands_and_outputs_that_are_not_computed(engine, copy_op):
    copy, _ = copy_op(concurrent=True)
    constant = np.arange(3.0)

    @pb.jit
    def f(xs, unused):
        ys = [copy(x) for x in xs]
        return ys, xs[0], ys[1], pb.reshape(ys[2], (-1, 1)), pb.asarray(constant), 2.5, pb.zeros(0), unused

    kept = []
    for shift in range(4):
        arrays = [np.full(1 + i % 3, i + shift / 4) for i in range(600)]
        kept.append((arrays, f([pb.asarray(a) for a in arrays], pb.ones(2))))
    for arrays, (ys, *rest) in kept:
        wanted = [*arrays, *arrays[:2], arrays[2][:, None], constant, np.array(2.5), np.zeros(0), np.ones(2)]
        assert [y.tolist() for y in (*ys, *rest)] == [a.tolist() for a in wanted]


@pytest.mark.parametrize("count", [5, 40])
def test_a_program_without_temporaries(engine, copy_op, count):
    copy, _ = copy_op()
    f, xs = pb.jit(lambda xs: [copy(x) for x in xs]), [pb.asarray([i]) for i in range(count)]
    for _ in range(4):
        assert [y.tolist() for y in f(xs)] == [[i] for i in range(count)]
        engine.free_caches()


def test_a_step_sees_the_shape_of_a_reshaped_operand(engine):
    def f(x):
        doubled = x + x
        flat, turned = pb.reshape(doubled, (-1,)), pb.reshape(doubled, (4, 3))
        return pb.cumulative_sum(flat), pb.cumulative_sum(pb.reshape(x, (-1,))), x @ turned, turned

    values, compiled = np.arange(12.0).reshape(3, 4), pb.jit(f)
    turned = 2 * values.reshape(4, 3)
    for _ in range(5):
        for got, want in zip(
            compiled(pb.asarray(values)), (turned.cumsum(), values.cumsum(), values @ turned, turned)
        ):
            np.testing.assert_array_equal(host(got), want, strict=True)


def test_a_kept_loss_does_not_keep_the_other_results(engine, copy_op):
    copy, _ = copy_op()
    f = pb.jit(lambda xs: (pb.sum(xs[0]), [copy(x) for x in xs]))
    xs = [pb.full(10_000, float(i)) for i in range(20)]
    f(xs)
    before = engine.memory_stats().used
    losses = [f(xs)[0] for _ in range(50)]
    assert engine.memory_stats().used - before <= 512 * len(losses)


def test_graphs_are_split_at_a_step_that_reads_back(engine, copy_op):
    (copy, _), (read, seen) = copy_op(), copy_op(reads_back=True, capturable=False)

    def f(x):
        return ladder(copy, read(ladder(copy, x)))

    prepared = pb.prepare(pb.make_program(f, pb.zeros(3)), engine)
    assert [prepared.run(pb.full(3, float(i))).tolist() for i in range(9)] == [[i + 8] * 3 for i in range(9)]
    assert [value[0] for value in seen] == [i + 4 for i in range(9)]
    text = prepared.explain()
    assert "2 graph segments" in text and "launched directly:\n  a copy" in text and "peak memory" in text


def test_a_step_that_is_wrongly_called_capturable_is_named(engine, copy_op):
    read, _ = copy_op(reads_back=True)
    f, x = pb.jit(lambda x: ladder(read, x)), pb.zeros(3)
    with pytest.warns(RuntimeWarning, match="capturable=False.*a copy"):
        assert [f(x).tolist() for _ in range(6)] == [[4, 4, 4]] * 6


def test_branches_that_overlap_agree_with_the_cpu(engine):
    def f(*xs):
        values, rng = list(xs), np.random.default_rng(0)
        for _ in range(40):
            a, b = (values[i] for i in rng.integers(max(len(values) - 8, 0), len(values), 2))
            values.append(pb.tanh(a @ b) if rng.random() < 0.5 else a - pb.mean(b, axis=0))
        return values[-8:]

    for size in (24, 300):
        arrays = np.random.default_rng(1).standard_normal((4, size, size)) / size**0.5
        wanted, compiled = f(*(pb.asarray(a, device="cpu") for a in arrays)), pb.jit(f)
        xs = [pb.asarray(a) for a in arrays]
        for _ in range(6):
            for got, want in zip(compiled(*xs), wanted):
                np.testing.assert_allclose(host(got), np.asarray(want), atol=1e-6)


def test_temporaries_share_memory(engine, copy_op):
    copy, _ = copy_op()
    x = pb.zeros(1 << 20)
    assert host(pb.jit(lambda x: ladder(copy, x, 30))(x))[0] == 30
    assert engine.memory_stats().peak_reserved < 4.1 * x.spec.nbytes


def test_a_program_as_a_step_writes_every_output(engine, run_step):
    x = pb.asarray([1.0, 2.0])
    program = pb.make_program(lambda x: (x, (y := x * 2), y, pb.asarray([5.0, 6.0])), x)
    outputs = run_step(engine, engine.step(program), [x.data], program.output_specs)
    assert [engine.download(data, x.spec).tolist() for data in outputs] == [[1, 2], [2, 4], [2, 4], [5, 6]]


def test_a_profile_times_each_step(engine, copy_op):
    copy, _ = copy_op()
    small, large = pb.zeros(1), pb.zeros(1 << 27)
    program = pb.make_program(lambda a, b: (copy(a), copy(b)), small, large)
    times = pb.prepare(program, engine).profile(small, large)
    assert [label for label, _ in times] == ["a copy"] * 2
    quick, slow = sorted(seconds for _, seconds in times)
    assert 0 < quick < slow and large.spec.nbytes / slow < 2e13


def test_nvtx_names_turn_graphs_off(engine, copy_op, monkeypatch):
    monkeypatch.setenv("PULLBACK_NVTX", "1")
    copy, _ = copy_op()
    prepared = pb.prepare(pb.make_program(lambda x: ladder(copy, x), pb.zeros(1)), engine)
    assert prepared.run(pb.zeros(1)).tolist() == [4] and "0 graph segments" in prepared.explain()
