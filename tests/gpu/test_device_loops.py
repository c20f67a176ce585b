"""Loops and branches that the device runs by itself: they end, raise and can be interrupted."""

import threading
import time

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

pytestmark = pytest.mark.gpu

WIDE = 1 << 14  # a carry of this size keeps a loop from being one kernel


def with_ballast(test, body, first, size):
    """A `while_loop` that also carries a vector."""
    state = first, pb.zeros(size)
    return pb.while_loop(lambda s: test(s[0]), lambda s: (body(s[0]), pb.roll(s[1], 1) + 1), state)


@pytest.mark.parametrize("size", [1, WIDE])
@pytest.mark.parametrize("length", [5, 300])
def test_a_search_that_runs_off_the_end_raises(engine, length, size):
    search = pb.jit(lambda x: with_ballast(lambda i: x[i] != 7, lambda i: i + 1, 0, size))
    for _ in range(4):
        with pytest.raises(IndexError):
            search(pb.ones(length))[0].item()
        assert search(pb.ones(length).at[-1].set(7))[0].item() == length - 1


@pytest.mark.parametrize("size", [1, WIDE])
@pytest.mark.parametrize("n", [2, 40, 300])
def test_newtons_method_on_a_singular_matrix_raises(engine, n, size):
    def newton(a):
        def residual(x):
            return a @ x - pb.arange(n)

        def unsolved(x):
            return ~(pb.linalg.norm(residual(x)) < 1e-9)

        return with_ballast(unsolved, lambda x: x - pb.linalg.solve(a, residual(x)), pb.zeros(n), size)

    compiled = pb.jit(newton)
    for _ in range(4):
        with pytest.raises(np.linalg.LinAlgError):
            compiled(pb.ones((n, n)))[0].tolist()
        assert_close(compiled(2 * pb.eye(n))[0], np.arange(n) / 2)


def collatz(xp, loop, branch, x, n):
    """Loops in a loop, with a branch in the inner one."""

    def halve_or_triple(state):
        k, v = state
        return branch(k % 2 == 0, lambda: (k // 2, xp.roll(v, 1)), lambda: (3 * k + 1, xp.sin(v) + 1))

    def orbit(state):
        return state[0] - 1, loop(lambda s: s[0] != 1, halve_or_triple, state)[1]

    return loop(lambda s: s[0] > 0, orbit, (n, x))[1]


def python_loop(test, body, state):
    while test(state):
        state = body(state)
    return state


def test_nested_loops_and_branches_read_nothing_back(engine, monkeypatch):
    x = np.linspace(0, 1, WIDE)
    compiled = pb.prepare(
        pb.make_program(lambda x, n: collatz(pb, pb.while_loop, pb.cond, x, n), x, 1), engine
    )
    reads, read = [], engine.read
    monkeypatch.setattr(engine, "read", lambda *args: reads.append(args) or read(*args))
    placed, counts = pb.asarray(x), [pb.asarray(n) for n in range(20)]
    for call in range(40):
        reads.clear()
        expected = collatz(np, python_loop, lambda p, a, b: a() if p else b(), x, call % 20)
        assert_close(compiled.run(placed, counts[call % 20]), expected, 1e-12)
    assert [args[1] for args in reads] == [np.float64]  # the result, for the comparison
    assert "while_loop on the device" in compiled.explain()


def test_older_drivers_loop_on_the_host(engine, monkeypatch):
    monkeypatch.setattr("pullback.gpu.graphs.has_conditionals", lambda: False)
    x = np.linspace(0, 1, WIDE)
    compiled = pb.prepare(
        pb.make_program(lambda x, n: collatz(pb, pb.while_loop, pb.cond, x, n), x, 1), engine
    )
    expected = collatz(np, python_loop, lambda p, a, b: a() if p else b(), x, 7)
    for _ in range(4):
        assert_close(compiled.run(x, 7), expected, 1e-12)
    assert "on the device" not in compiled.explain()


@pytest.mark.parametrize("size", [1, WIDE])
def test_ctrl_c_ends_an_endless_loop(engine, size, ctrl_c_after):
    count = pb.jit(lambda stop: with_ballast(lambda i: i != stop, lambda i: i + 1, 0, size))
    for _ in range(3):
        assert count(pb.asarray(50))[0].item() == 50
        ctrl_c_after(0.3)
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            count(pb.asarray(-1))[0].item()
        assert time.monotonic() - start < 20


@pytest.mark.filterwarnings("ignore:a CUDA graph was not captured")
def test_long_scans_survive_a_thread_that_synchronizes(engine):
    runtime, done = pb.gpu.driver.cupy().cuda.runtime, threading.Event()

    def synchronize():
        while not done.is_set():
            try:
                runtime.deviceSynchronize()
            except runtime.CUDARuntimeError:  # CUDA refuses while a graph is being captured
                time.sleep(1e-4)

    thread = threading.Thread(target=synchronize)
    thread.start()
    try:
        for steps in (1500, 9000):
            f = pb.jit(lambda x, n=steps: pb.scan(lambda v, _: (pb.roll(v, 1) + 1, v[0]), x, length=n))
            for _ in range(4):
                assert f(pb.zeros(WIDE))[1].tolist() == list(range(steps))
    finally:
        done.set()
        thread.join()


def test_an_update_in_a_loop_does_not_copy_the_carry(engine):
    def f(x):
        return pb.fori_loop(0, 50, lambda i, x: x.at[3 * i].add(1.0).at[:2].set(5.0), x)

    x, compiled = pb.zeros(1 << 22), pb.jit(f)
    assert float(pb.sum(compiled(x))) == 59 and float(pb.sum(x)) == 0
    assert "temporaries" in (text := pb.prepare(pb.make_program(f, x), engine).explain())
    assert int(text.partition("temporaries ")[2].partition(" ")[0].replace(",", "")) < x.nbytes / 8


def test_an_inner_loop_may_take_over_its_first_carry(device):
    def f(x):
        def turn(state):
            count, a, b = state
            a, b = pb.scan(lambda c, _: ((c[0] + c[1], c[1] * 0.5), None), (a, b), length=3)[0]
            return count + 1, a, b

        kept = x + 1
        _, a, b = pb.while_loop(lambda state: state[0] < 2, turn, (0, kept, x * 2))
        return a, b, kept

    x = pb.ones(1 << 15, device=device)
    compiled = pb.jit(f)
    for _ in range(4):
        assert [set(y.tolist()) for y in (*compiled(x), x)] == [{5.9375}, {1 / 32}, {2}, {1}]
