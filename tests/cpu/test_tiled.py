"""The kernel that contracts tensors where they lie."""

import numpy as np
import pytest

import pullback as pb
from pullback.core.spec import Spec
from pullback.cpu.segment import Segment
from pullback.cpu.tiled import Tiling
from pullback.ops.gemm import strided_axes
from pullback.testing import normal


def check(terms, sizes, dtype, conj, swapped, rng):
    a, b = (normal(*[sizes[k] for k in term])(rng, np.dtype(dtype)) for term in terms[:2])
    routine = Tiling(strided_axes(terms, sizes), a.dtype, conj, swapped).routine()
    x, y = (v.astype(complex).conj() if flag else v.astype(complex) for v, flag in zip((a, b), conj))
    expected = np.einsum(x, list(terms[0]), y, list(terms[1]), list(terms[2]), optimize=True)
    (actual,) = Segment(routine, 2, [Spec(expected.shape, a.dtype)]).run(a, b)
    assert np.abs(actual - expected).max() <= 30 * np.finfo(dtype).eps * np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["float64", *(pytest.param(d, marks=pytest.mark.slow) for d in "fFD")])
def test_any_order_of_axes(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        # A label's role is the tensor that lacks it, or 3 for a batch label.
        roles = [0, 1, 2, *rng.integers(4, size=rng.integers(4)).tolist()]
        sizes = dict(enumerate(rng.choice([2, 3, 4, 7, 8, 16], len(roles)).tolist()))
        terms = [tuple(k for k in rng.permutation(len(roles)).tolist() if roles[k] != i) for i in range(3)]
        conj = tuple(bool(flag and np.dtype(dtype).kind == "c") for flag in rng.integers(2, size=2))
        if np.prod(list(sizes.values())) < 1e6:
            check(terms, sizes, dtype, conj, bool(rng.integers(2)), rng)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("left", [(0, 2), (2, 0)])
def test_long_sums_with_ragged_edges(left, swapped, dtype):
    check(
        [left, (2, 1), (0, 1)],
        {0: 71, 1: 149, 2: 601},
        dtype,
        (False, False),
        swapped,
        np.random.default_rng(0),
    )


def test_an_infinity_stays_in_its_row_and_nothing_is_permuted():
    t, w = np.ones((5, 64, 2, 30)), np.ones((5, 5, 2, 2))
    t[4, 63, 1, 29] = np.inf
    program = pb.prepare(pb.make_program(lambda t, w: pb.einsum("wbsc,wvps->bvpc", t, w), t, w), "cpu")
    result = np.asarray(pb.tree.leaves(program.run(pb.asarray(t), pb.asarray(w)))[0])
    np.testing.assert_array_equal(result, np.einsum("wbsc,wvps->bvpc", t, w))
    assert "kernel contract" in program.explain()
