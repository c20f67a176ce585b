import itertools
import time

import numpy as np
import opt_einsum
import pytest

import pullback as pb
from pullback.einsum.plan import cached_plan
from pullback.extend import ALL, Spec
from pullback.testing import Case, assert_close, normal


def summation(subscripts, *shapes, dtypes=("float64",), order=1):
    def einsum(*operands):
        return pb.einsum(subscripts, *operands)

    def reference(*arrays):
        return np.einsum(subscripts, *arrays)

    return Case(einsum, *itertools.starmap(normal, shapes), reference=reference, dtypes=dtypes, order=order)


def ncon(a, b, c):
    return pb.ncon([a, b, c], [[-2, 1], [1, 2, 3, 3], [2, -1]])


CASES = [
    summation("ij,jk,kl->li", (2, 3), (3, 4), (4, 2), dtypes=ALL, order=2),
    summation("iij,jk->i", (3, 3, 2), (2, 2), dtypes=["bool", "int8", "complex128"], order=2),
    summation("cb,Ba", (2, 3), (4, 2)),
    summation(" i j , j -> i ", (2, 3), (3,)),
    summation("ii", (3, 3)),
    summation("ijiij->ji", (2, 3, 2, 2, 3)),
    summation("...ij,j...k", (2, 1, 3, 4), (4, 3, 2)),
    summation("i...,i->...i", (2,), (2,)),
    summation("ij,ij->j", (1, 3), (4, 1)),
    summation("ai,bi,ci,i->abc", (2, 3), (3, 3), (2, 3), (3,)),
    summation(",i,->i", (), (3,), ()),
    summation("ij,jk->ik", (2, 0), (0, 3)),
    summation("ii,ij,j->j", (0, 0), (0, 2), (1,)),
    Case(
        ncon,
        *(normal(2, 3), normal(3, 4, 2, 2), normal(4, 5)),
        reference=lambda *xs: np.einsum("ai,ijkk,jb->ba", *xs),
        dtypes=ALL,
        order=1,
    ),
]


def test_cases(case, dtype, device):
    case.check(dtype, device)


def test_random_subscripts_match_numpy(device):
    rng = np.random.default_rng(0)
    for _ in range(60):
        sizes = rng.integers(1, 4, 6)
        terms = [rng.integers(6, size=rng.integers(4)).tolist() for _ in range(rng.integers(1, 5))]
        arguments = []
        for term in terms:
            stretched = np.where(rng.random(6) < 0.15, 1, sizes)
            arguments += rng.standard_normal(stretched[term]), term
        if rng.random() < 0.7:
            arguments.append(rng.permutation(sorted(set().union(*terms))).tolist()[: rng.integers(4)])
        given = [pb.asarray(x) if i % 2 == 0 and i < 2 * len(terms) else x for i, x in enumerate(arguments)]
        assert_close(pb.einsum(*given), np.einsum(*arguments), what=str(terms))


def test_labels_beyond_numpy(device):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    x, y = pb.asarray(a), pb.asarray(b)
    assert_close(pb.einsum("αβ,β七->七α", x, y), (a @ b).T)
    assert_close(pb.einsum(x, [10**9, -7], y, [-7, 500]), (a @ b).T)
    assert_close(pb.einsum(x, [..., 1], y, [1, 2], [2, ...]), (a @ b).T)
    tall = pb.reshape(x, (2, *(1,) * 62, 3))
    assert_close(
        pb.einsum(tall, range(64), y, [63, 64], [64, *range(63)]), (a @ b).T.reshape(4, 2, *(1,) * 62)
    )


def test_dtypes(device):
    x, y = pb.asarray(np.full(3, 100, "int8")), pb.asarray(np.ones(3, "float32"))
    assert pb.einsum("i,i", x, y).dtype == pb.float32
    assert pb.einsum("i,->i", y, 2.0).dtype == pb.float32
    assert int(pb.einsum("i->", x)) == 44
    assert int(pb.einsum("i->", x, dtype=pb.int64)) == 300


CHAIN = "ab,bc,cd,de->ae", [(30, 2), (2, 30), (30, 2), (2, 3)]


def optimizers():
    cotengra = pytest.importorskip("cotengra")
    return [
        opt_einsum.DynamicProgramming(),
        opt_einsum.RandomGreedy(max_repeats=4),
        cotengra.GreedyOptimizer(),
    ]


def test_every_kind_of_optimize():
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in CHAIN[1]]
    paths = [
        [(2, 3), (1, 2), (0, 1)],
        [[0, 1, 2, 3]],
        [(1,), (3, 0, 1), (0, 1)],
        np.einsum_path(CHAIN[0], *arrays)[0],
    ]
    for optimize in [True, False, "greedy", "optimal", "dp", "auto-hq", *paths, *optimizers()]:
        assert_close(pb.einsum(CHAIN[0], *arrays, optimize=optimize), np.einsum(CHAIN[0], *arrays))


def test_the_report_and_the_path():
    specs = [Spec(shape, "float64") for shape in CHAIN[1]]
    path, report = pb.einsum_path(CHAIN[0], *specs)
    assert path == ["einsum_path", (1, 2), (1, 2), (0, 1)]
    assert " 624\n" in report  # 2 * (2*30*2 + 2*2*3 + 30*2*3)
    assert "Peak memory:               768 bytes" in report  # the result and a 2 x 3
    given = ["einsum_path", (0, 3), (0, 1), (0, 1)]
    assert pb.einsum_path(CHAIN[0], *specs, optimize=given)[0] == given
    assert pb.einsum_path(CHAIN[0], *specs, optimize=False)[0] == ["einsum_path", (0, 1), (0, 2), (0, 1)]


def test_ncon_orders():
    a, b, c = (np.random.default_rng(0).standard_normal(shape) for shape in CHAIN[1][:3])
    result = pb.ncon([a, b, c, a[0]], [[-1, 1], [1, 2], [2, -2], [-3]], order=[2, 1], forder=[-3, -1, -2])
    assert_close(result, np.multiply.outer(a[0], a @ b @ c))


def lattice(rows, columns):
    def bonds(i, j):
        near = [(i + di, j + dj) for di, dj in ((0, 1), (1, 0), (0, -1), (-1, 0))]
        return [2 * columns * (i + k) + j + m for k, m in near if 0 <= k < rows and 0 <= m < columns]

    return [bonds(i, j) for i in range(rows) for j in range(columns)]


@pytest.mark.parametrize(
    "terms",
    [
        [[i, i + 1] for i in range(500)],
        lattice(20, 25),
        [[0, i + 1] for i in range(500)],
        [[0, i + 1, i + 2] for i in range(499)] + [[1]],
        [[i % 11, 11 + i % 13] for i in range(500)],
    ],
    ids=["chain", "lattice", "star", "batched chain", "crowded"],
)
def test_500_tensors_are_planned_in_a_second(terms):
    start = time.process_time()
    path, _ = pb.einsum_path(*(x for term in terms for x in (Spec([2] * len(term), "float64"), term)), [])
    assert time.process_time() - start < 1
    assert len(path) == 500


def test_plans_are_cached_by_signature():
    x = pb.ones((2, 2))
    pb.einsum("pq,qr,rs", x, x, x, optimize=[(0, 1), (0, 1)])
    misses = cached_plan.cache_info().misses
    pb.einsum("pq,qr,rs", x + 1, x, x, optimize=["einsum_path", [0, 1], [0, 1]])
    assert cached_plan.cache_info().misses == misses


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pb.einsum("ij,jk", x, x), "label 'j' has size 3 in operand 0, but size 2 in operand 1"),
        (lambda x: pb.einsum("ii", x), "label 'i' is repeated in operand 0 with sizes 2 and 3"),
        (lambda x: pb.einsum("...,...", x, x.T), r"axis -2 of '...' has size 2 in operand 0, but size 3"),
        (lambda x: pb.einsum("ij,k", x, x), "operand 1 has 2 axes, but 1 labels"),
        (lambda x: pb.einsum("ijk...", x), "operand 0 has 2 axes, but 3 labels"),
        (lambda x: pb.einsum("ij,jk", x), "describe 2 operands, but 1 were given"),
        (lambda x: pb.einsum("ij,i$", x, x), r"'\$' cannot be a label of operand 1"),
        (lambda x: pb.einsum("i..j", x), r"'\.' cannot be a label of operand 0"),
        (lambda x: pb.einsum("ij->i->j", x), "'-' cannot be a label of the output"),
        (lambda x: pb.einsum("...i...", x), "more than one ellipsis"),
        (lambda x: pb.einsum("...j->j", x), "the output needs '...'"),
        (lambda x: pb.einsum("ij->ii", x), "label 'i' twice"),
        (lambda x: pb.einsum("ij->k", x), "label 'k' but no operand does"),
        (lambda x: pb.einsum(x, "ij"), "labels of operand 0 must be a sequence of integers"),
        (lambda x: pb.einsum("ij"), "takes subscripts and operands"),
        (lambda x: pb.einsum("ij,ij", x, x, optimize="fast"), "'fast' is not a strategy"),
        (lambda x: pb.einsum("ij,ij", x, x, optimize=3), "optimize takes"),
        (lambda x: pb.einsum("ij,ij", x, x, optimize=[(0, 2)]), r"step 0 .* \(0, 2\), .* the 2 operands"),
        (lambda x: pb.einsum("ij,ij", x, x, optimize=[(0, 0)]), "distinct positions"),
        (lambda x: pb.einsum("ij,ij,ij", x, x, x, optimize=[(0, 1)]), "leaves 2 of 3 operands"),
        (lambda x: pb.einsum("ij", x, memory_limit="1GB"), "positive number of bytes"),
        (lambda x: pb.einsum("ij", x, executor=4), "dask.distributed.Client"),
        (lambda x: pb.ncon([x, x], [[1, -1], [1, -1]]), "label -1 is on 2 axes"),
        (lambda x: pb.ncon([x, x[:1]], [[1, -1], [1, -2]]), "label 1 has size 2 in operand 0, but size 1"),
        (lambda x: pb.ncon([x, x], [[1, 2], [1, 2]], order=[1]), r"order must list each of \[1, 2\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call(pb.ones((2, 3)))
    assert isinstance(caught.value, pb.PullbackError)
