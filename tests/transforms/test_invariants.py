"""A `while_loop` does once what is the same at every step, and fails no more than it would have."""

import functools

import numpy as np
import pytest
import scipy.sparse.linalg

import pullback as pb
from pullback.compiler.simplify import simplify
from pullback.ops.control import while_op
from pullback.sparse.linalg import cg
from pullback.testing import assert_close

RNG = np.random.default_rng(0)
A, B = RNG.random((70, 70)), RNG.normal(size=70)


def repeated(step, x, count):
    return pb.while_loop(lambda s: s[1] < count, lambda s: (step(s[0]), s[1] + 1), (x, 0))[0]


def ops_in_the_loop(f, *args):
    (loop,) = (e for e in simplify(pb.make_program(f, *args)).equations if e.op is while_op)
    return {e.op.name for part in ("test", "body") for e in loop.params[part].equations}


STEPS = {
    "exp": lambda xp, a, x: xp.exp(-a) @ x / 70,
    "sum": lambda xp, a, x: x / a.sum(1) + 1,
    "linalg.lu_factor": lambda xp, a, x: xp.linalg.solve(a + 9 * xp.eye(70), x) + 1,
    "fft.c2c": lambda xp, a, x: xp.fft.fft(a[0] + 0j).real * x / 40,
}


@pytest.mark.parametrize("name", STEPS)
def test_invariant_work_leaves_the_loop(name, device):
    def f(a, x, count):
        return repeated(lambda x: STEPS[name](pb, a, x), x, count)

    assert name in {
        e.op.name for e in simplify(pb.make_program(functools.partial(STEPS[name], pb), A, B)).equations
    }
    assert name not in ops_in_the_loop(f, A, B, 3)
    jitted, expected = pb.jit(f), B
    for count in range(4):
        assert_close(jitted(A, B, count), expected)
        expected = STEPS[name](np, A, expected)


def test_so_does_that_of_the_test(device):
    def f(a, x):
        return pb.while_loop(lambda x: x[0] < pb.sum(pb.exp(a)), lambda x: 2 * x, x)

    assert "exp" not in ops_in_the_loop(f, A, np.ones(2))
    assert_close(pb.jit(f)(A, np.ones(2)), np.full(2, 2 ** np.ceil(np.log2(np.exp(A).sum()))))


@pytest.mark.parametrize("reads, stays", [(lambda m, x: m.T @ x, False), (lambda m, x: m[1] * x, True)])
def test_a_slice_leaves_the_loop_if_its_reader_needs_a_copy(reads, stays, device):
    def f(wide, x):
        return repeated(lambda x: reads(wide[:, :70], x), x, 2)

    assert ("slice" in ops_in_the_loop(f, np.hstack([A, -A]), B)) == stays
    assert_close(pb.jit(f)(np.hstack([A, -A]), B), reads(A, reads(A, B)))


def test_a_loop_that_takes_no_step_does_not_fail(device):
    f = pb.jit(lambda a, count: repeated(lambda x: pb.linalg.solve(a, x), pb.asarray(B), count))
    for _ in range(3):
        assert_close(f(np.zeros((70, 70)), 0), B)
    with pytest.raises(pb.LinAlgError):
        f(np.zeros((70, 70)), 1).tolist()


def test_nor_does_it_run_an_inner_loop_that_would_never_end():
    def f(a, count):
        def step(x):
            return x + pb.while_loop(lambda v: v[0] > 0, lambda v: 2 * v, a)

        return repeated(step, pb.asarray(B), count)

    assert_close(pb.jit(f)(np.ones(70), 0), B)


def test_an_example_that_takes_no_step_does_not_fail(device):
    def f(a, count):
        return repeated(lambda x: pb.linalg.solve(a, x), pb.asarray(B), count)

    found = pb.jit(pb.vmap(f))(np.stack([0 * A, A]), np.array([0, 1]))
    assert_close(found, np.stack([B, np.linalg.solve(A, B)]))


def test_a_test_with_effects_runs_no_more_often(capsys):
    def goes_on(state):
        pb.debug.print("asked")
        return state[1] < 2

    pb.jit(lambda a: pb.while_loop(goes_on, lambda s: (pb.linalg.solve(a, s[0]), s[1] + 1), (B, 0)))(A)
    assert capsys.readouterr().out.count("asked") == 3


def test_a_huge_matrix_that_is_formed_on_the_fly_is_not_stored():
    def f(points, x):
        return repeated(lambda x: pb.sum(pb.exp(points[:, None] - points) * x, axis=1), x, 3)

    assert "exp" in ops_in_the_loop(f, np.ones(5000), np.ones(5000))


def test_cg_on_a_kernel_matrix_that_its_operator_builds(device):
    squares = (B[:, None] - B) ** 2

    def solution(scale):
        return cg(lambda v: pb.exp(-pb.asarray(squares) / scale) @ v + v, pb.asarray(B), rtol=1e-12)[0]

    matrix = np.exp(-squares / 0.3)
    x = scipy.sparse.linalg.cg(matrix + np.eye(70), B, rtol=1e-13)[0]
    value, slope = pb.jit(pb.value_and_grad(lambda scale: pb.asarray(B) @ solution(scale)))(0.3)
    assert_close(value, B @ x, 1e-9)
    assert_close(slope, -x @ (matrix * squares / 0.3**2) @ x, 1e-9)
