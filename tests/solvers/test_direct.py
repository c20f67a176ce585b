"""`spsolve` within programs, and the reuse of its factors."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import pullback as pb
from pullback import sparse
from pullback.sparse.linalg import spsolve
from pullback.testing import assert_close


def advection(size):
    return scipy.sparse.diags_array([-1.5, 3, -0.5], offsets=[-1, 0, 1], shape=(size, size), format="csr")


def implicit_steps(a, u):
    return pb.fori_loop(0, 3, lambda _, u: pb.sin(spsolve(a, u)), u)


@pytest.mark.llvm
@pytest.mark.parametrize("size", [5, 150], ids=["dense", "SuperLU"])
def test_a_compiled_loop_stays_native(size):
    matrix, expected = advection(size), np.ones(size)
    for _ in range(3):
        expected = np.sin(scipy.sparse.linalg.spsolve(matrix, expected))
    leaves, structure = pb.tree.flatten((sparse.csr_array(matrix), pb.ones(size)))
    program = pb.make_program(lambda *xs: implicit_steps(*structure.unflatten(xs)), *leaves)
    prepared = pb.prepare(program)
    assert "native segments 1" in prepared.explain()
    assert_close(prepared.run(*leaves), expected, 1e-13)
    with pytest.raises(pb.LinAlgError, match="spsolve: the matrix is singular"):
        prepared.run(0 * leaves[0], *leaves[1:])


def test_what_superlu_raises_leaves_a_compiled_loop(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    a, steps = sparse.csr_array(advection(150)), pb.jit(implicit_steps)
    expected = steps(a, pb.ones(150))
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(scipy.sparse.linalg, "splu", interrupted)
        steps(2 * a, pb.ones(150))
    assert_close(steps(a, pb.ones(150)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_cuda_factors_once_for_all_right_sides_and_derivatives(dtype, monkeypatch):
    from pullback.sparse.cuda_qr import SparseQr

    calls, call = [], SparseQr._call
    monkeypatch.setattr(
        SparseQr, "_call", lambda self, name, *xs: calls.append(name) or call(self, name, *xs)
    )
    matrix = scipy.sparse.kronsum(advection(92), advection(92), format="csr").astype(dtype)
    b = np.random.default_rng(0).normal(size=(92 * 92, 2)).astype(dtype)
    a, right = sparse.csr_array(matrix, device="cuda"), pb.asarray(b, device="cuda")
    x, pull = pb.vjp(lambda b: spsolve(a, b), right)
    expected = [scipy.sparse.linalg.spsolve(m, b) for m in (matrix, matrix.T)]
    assert_close([x, pull(right)[0]], expected)
    assert_close(pb.jvp(lambda b: spsolve(a, b), (right,), (right,))[1], expected[0])
    assert calls.count("Factor") == 2  # the matrix and its transpose
