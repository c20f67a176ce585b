"""The contraction primitive and the permutation, on random layouts and by every method."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback.extend import Spec, contract
from pullback.gpu.ops import contract as on_cuda
from pullback.gpu.ops.contract_kernels import Problem, stream, tiles
from pullback.ops.gemm import ADJOINT, PLAIN, as_gemm, gemm_labels, strided_axes
from pullback.testing import assert_close, normal

DTYPES = ["float64", "complex128", "float32", "complex64", "int32"]
SIZES = [1, 2, 3, 5, 8, 17, 37, 64, 301, 5003]


def problems(dtype, count, most):
    """Labels, sizes, conjugations, operands and the result, with up to `most` multiplications."""
    rng, dtype = np.random.default_rng(DTYPES.index(dtype)), np.dtype(dtype)
    for _ in range(count):
        sizes = {}
        for label in range(rng.integers(9)):
            fitting = [n for n in SIZES if n * math.prod(sizes.values()) <= most]
            sizes[label] = fitting[rng.integers(len(fitting))]
        lacking = rng.integers(4, size=len(sizes))
        labels = tuple(
            tuple(k for k in rng.permutation(len(sizes)).tolist() if lacking[k] != t) for t in range(3)
        )
        conj = tuple((rng.integers(2, size=2) * (dtype.kind == "c")).astype(bool).tolist())
        # Whole numbers make every sum exact, in any order.
        a, b = (np.asarray(np.round(normal(*map(sizes.get, term))(rng, dtype))) for term in labels[:2])
        x, y = (z.conj() if flag else z for z, flag in zip((a, b), conj))
        yield labels, sizes, conj, a, b, np.asarray(np.einsum(x, labels[0], y, labels[1], labels[2]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_contractions(dtype, device):
    for labels, _, conj, a, b, expected in problems(dtype, 50, 1 << 18):
        assert_close(contract(pb.asarray(a), pb.asarray(b), labels, conj), expected, 0, str(labels))


@pytest.mark.parametrize("conj", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("shape", [(40, 50, 60), (1, 200, 60), (200, 1, 60), (1, 1, 20000)])
def test_transposed_views_reach_blas(shape, conj, device):
    (m, n, k), rng = shape, np.random.default_rng(0)
    a, b = (normal(*sides)(rng, np.dtype("complex128")) for sides in ((m, k), (k, n)))
    expected = (a.conj() if conj[0] else a) @ (b.conj() if conj[1] else b)
    for x in (pb.asarray(a), pb.asarray(a.T.copy()).T):
        for y in (pb.asarray(b), pb.asarray(b.T.copy()).T):
            assert_close(contract(x, y, ("ik", "kj", "ij"), conj), expected)


def test_gemm_plans_compute_the_contraction():
    def matrix(start, op, rows, columns, leading):
        steps = (1, leading) if op == PLAIN else (leading, 1)
        assert leading >= (rows if op == PLAIN else columns)
        return start + np.add.outer(np.arange(rows) * steps[0], np.arange(columns) * steps[1])

    for labels, sizes, conj, a, b, expected in problems("complex128", 150, 1 << 15):
        orders = gemm_labels(labels, sizes, conj)
        gemm = as_gemm(orders, sizes, conj)
        a, b, expected = (
            np.einsum(z, old, new).ravel() for z, old, new in zip((a, b, expected), labels, orders)
        )
        (count, strides), result = gemm.loops[0] if gemm.loops else (1, (0, 0, 0)), np.zeros_like(expected)
        sides, ops = [(gemm.m, gemm.k), (gemm.k, gemm.n), (gemm.m, gemm.n)], (*gemm.ops, PLAIN)
        for i in range(count):
            at = [matrix(i * s, op, *n, ld) for s, op, n, ld in zip(strides, ops, sides, gemm.leading)]
            x, y = (z[index] for z, index in zip((b, a) if gemm.swapped else (a, b), at))
            result[at[2]] = (x.conj() if ops[0] == ADJOINT else x) @ (y.conj() if ops[1] == ADJOINT else y)
        assert_close(result, expected, 0, str(labels))


@pytest.mark.parametrize(
    ("labels", "conj"),
    [
        (((0, 1), (1, 2), (2, 0)), (False, False)),
        (((1, 0), (2, 1), (0, 2)), (True, True)),
        (((0, 3, 1), (1, 3, 2), (3, 0, 2)), (False, False)),
        (((3, 1, 0), (1, 2), (3, 0, 2)), (False, False)),
    ],
)
def test_strides_and_flags_replace_copies(labels, conj):
    assert gemm_labels(labels, dict.fromkeys(range(4), 70), conj) == labels


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", ["stream", "tiles", "gemm"])
def test_each_cuda_method(method, dtype, run_step):
    engine = pb.asarray(0, device="cuda:0").device
    for i, (labels, sizes, conj, a, b, expected) in enumerate(problems(dtype, 40, 1 << 20)):
        result = Spec(expected.shape, dtype)
        if method != "gemm":
            # A plan for a small device reaches, on small tensors, the branches that are for large ones.
            problem = Problem(strided_axes(labels, sizes), result.dtype, conj, (1, 132)[i % 2])
            chosen = {"stream": stream, "tiles": tiles}[method](problem)
            step = engine.guarded(on_cuda.kernel_step)(engine, chosen, result, "")
        elif dtype != "int32":
            step = engine.guarded(on_cuda.library_step)(engine, result.dtype, labels, sizes, conj, "")
        else:
            pytest.skip("cuBLAS has no integers")
        (data,) = run_step(engine, step, [engine.upload(a), engine.upload(b)], [result])
        assert_close(engine.download(data, result), expected, 0, f"{labels} {sizes}")


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64", "complex128"])
@pytest.mark.parametrize(
    "shape",
    [
        (3, 4, 5),
        (513, 1025),
        (2,) * 19,
        (3,) * 12,
        (5, 67, 3, 41, 24),
        (100003, 3),
        (500, 1028),
        (4, 6, 52, 148),
    ],
)
def test_permutations(shape, dtype, device):
    rng = np.random.default_rng(0)
    x = rng.integers(-100, 100, shape).astype(dtype)
    for axes in (range(len(shape))[::-1], *(rng.permutation(len(shape)) for _ in range(3))):
        assert_close(pb.transpose(pb.asarray(x), tuple(axes)), x.transpose(axes), 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"), [((8316, 8572), "int8"), ((4415, 4159), "int16"), ((4415, 4159), "float32")], ids=str
)
def test_permutations_whose_blocks_take_several_boxes(shape, dtype):
    x = np.random.default_rng(0).integers(-100, 100, shape, "int8").astype(dtype)
    assert np.array_equal(pb.asarray(x, device="cuda:0").T.to_device("cpu"), x.T)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    rows, columns = (1 << 16) + 3, 1 << 15
    left, right = (np.arange(n, dtype="int64").astype("int8") for n in (rows, columns))
    u, v = (pb.asarray(x, device="cuda:0") for x in (left, right))
    large = pb.einsum("i,j->ij", u, v)
    assert_close(large.T[-1], left * right[-1])
    assert_close((large @ pb.stack([v + i for i in range(8)], axis=1))[:, 1], left * (right @ (right + 1)))
