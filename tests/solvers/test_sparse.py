"""Sparse arrays against SciPy's, and against dense ones."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from pullback import sparse
from pullback.sparse.ops import product
from pullback.testing import Case, assert_close, fixed, normal

RNG = np.random.default_rng(0)
ROWS, COLUMNS = np.array([2, 0, 2, 3, 0, 2, 3]), np.array([1, 4, 0, 2, 0, 1, 4])  # a duplicate, an empty row
CLASSES = {"csr": sparse.csr_array, "csc": sparse.csc_array, "coo": sparse.coo_array}


def dense(data):
    return scipy.sparse.coo_array((data, (ROWS, COLUMNS)), shape=(4, 5)).toarray()


def product_case(layout, x, dtypes, order=2):
    return Case(
        lambda data, rows, columns, x: CLASSES[layout]((data, (rows, columns)), shape=(4, 5)) @ x,
        normal(7),
        fixed(ROWS),
        fixed(COLUMNS),
        x,
        reference=lambda data, rows, columns, x: dense(data) @ x,
        dtypes=dtypes,
        order=order,
        name=layout,
    )


CASES = [
    product_case("csr", normal(5), ["float32", "complex128"]),
    product_case("csc", normal(5, 3), ["complex64"]),
    product_case("coo", normal(5, 2), ["float64"], order=1),
    Case(
        sparse.segment_sum,
        normal(7, 2),
        fixed(ROWS),
        num_segments=4,
        reference=lambda x, ids: (ids == np.arange(4)[:, None]) @ x,
        dtypes=["float64"],
        order=1,
    ),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


def uneven(dtype):
    """Rows and columns that are empty, short, and as long as the matrix."""
    values = normal(700, 900)(RNG, np.dtype(dtype)) * (RNG.random((700, 900)) < 0.01)
    values[[3, 4, 650]], values[:, 7], values[9] = 1, 2, 0
    return values


@pytest.mark.parametrize("layout", CLASSES)
@pytest.mark.parametrize(("dtype", "k"), [("float64", 1), ("float32", 3), ("float64", 70), ("complex128", 5)])
def test_products_with_uneven_rows(layout, dtype, k, device):
    values = uneven(dtype)
    a = CLASSES[layout](scipy.sparse.csr_matrix(values), device=device)
    both = pb.jit(lambda a, x, y: (a @ x, y @ a))
    for _ in range(4):
        x, y = normal(900, k)(RNG, np.dtype(dtype)), normal(k, 700)(RNG, np.dtype(dtype))
        assert_close(both(a, pb.asarray(x), pb.asarray(y)), (values @ x, y @ values))


@pytest.mark.parametrize("layout", CLASSES)
def test_methods_agree_with_dense_arrays(layout, device):
    data = normal(7)(RNG, np.dtype(complex))
    a, d = CLASSES[layout]((data, (ROWS, COLUMNS)), shape=(4, 5), device=device), dense(data)
    other = np.triu(RNG.normal(size=(4, 5)))
    b, v = sparse.csr_array(other, device=device), RNG.normal(size=5)

    def results(a, b, v):
        matrices = [
            a + b,
            a - 2 * a,
            -a / 4,
            a * b,
            a * v,
            v[:4, None] * a,
            a.T,
            a.mH,
            a.real,
            a.tocsr(),
            a.tocsc(),
        ]
        more = (
            [a.diagonal(k) for k in (0, -1, 2, 9)],
            a.sum(),
            a.sum(0),
            a.sum(-1),
            a.trace(),
            a + v,
            b @ (1j * v),
        )
        return [m.todense() for m in matrices], more, sparse.kron(a, b).toarray()

    expected = (
        [d + other, -d, -d / 4, d * other, d * v, v[:4, None] * d, d.T, d.conj().T, d.real, d, d],
        (
            [d.diagonal(k) for k in (0, -1, 2, 9)],
            d.sum(),
            d.sum(0),
            d.sum(1),
            d.trace(),
            d + v,
            other @ (1j * v),
        ),
        np.kron(d, other),
    )
    assert_close(results(a, b, pb.asarray(v)), expected)
    if layout == "csr":
        assert_close(pb.jit(results)(a, b, pb.asarray(v)), expected)
    assert_close((a @ b.T).todense(), d @ other.T)
    assert_close(a @ pb.asarray(np.ones((2, 5, 3))), d @ np.ones((2, 5, 3)))
    assert_close(a.to_scipy().toarray(), d)
    assert a.format == layout and a.device == b.data.device


@pytest.mark.parametrize("convert", [np.asarray, pb.asarray], ids=["host", "tensor"])
def test_assembly_gives_scipys_arrays(convert):
    ours = sparse.csr_array((np.arange(7), (convert(ROWS), convert(COLUMNS))))
    theirs = scipy.sparse.csr_array((np.arange(7), (ROWS, COLUMNS)))
    assert (ours.shape, ours.nnz, ours.indices.dtype) == (theirs.shape, 6, np.int32)
    assert_close((ours.data, ours.indices, ours.indptr), (theirs.data, theirs.indices, theirs.indptr))
    assert_close(ours @ np.arange(5), theirs @ np.arange(5))
    assert_close(np.ones(4) @ pickle.loads(pickle.dumps(ours)), np.ones(4) @ theirs)


def test_diagonals_and_identities(device):
    for diagonals, options in [
        ([1.0, -2.0, 1.0], {"offsets": [-1, 0, 1], "shape": (4, 6)}),
        ([[1.0, 2.0], [3.0, 4.0, 5.0]], {"offsets": [1, 0]}),
        ([1j, 2], {"offsets": -2}),
    ]:
        ours = sparse.diags_array(diagonals, device=device, **options)
        assert_close(ours.todense(), scipy.sparse.diags_array(diagonals, **options).toarray())
    assert_close(sparse.eye_array(3, 4, k=1, format="coo", device=device).todense(), np.eye(3, 4, 1))
    assert_close(sparse.eye_array(3, k=5, device=device) @ pb.ones(3), np.zeros(3))
    slope = pb.grad(lambda d: pb.sum(sparse.diags_array([d, 2 * d[1:]], offsets=[0, 1]) @ pb.ones_like(d)))
    assert_close(pb.jit(slope)(pb.ones(3)), np.array([1, 3, 3]))


def test_a_pattern_is_data_and_a_gradient_is_never_dense(device):
    size, traces = 100_000, []

    @pb.jit
    def slope(a, x):
        traces.append(1)
        return pb.grad(lambda data: x @ (a.with_data(data) @ x))(a.data)

    x = np.arange(size, dtype=float)
    for shift in range(4):
        columns = np.roll(np.arange(size), shift)
        a = sparse.csr_array((np.ones(size), columns, np.arange(size + 1)), shape=(size, size), device=device)
        assert_close(slope(a, pb.asarray(x)), x * columns)
    assert len(traces) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("indices", "indptr", "error", "message"),
    [
        ([0, 3], [0, 1, 2], pb.IndexingError, r"indices must be in range\(3\); got 3"),
        ([0, -1], [0, 1, 2], pb.IndexingError, "got -1"),
        ([0, 2**32], [0, 1, 2], pb.IndexingError, "got 4294967296"),
        ([0, 1], [0, 2, 1], pb.ArgumentError, "indptr must start at 0"),
        ([0, 1], [0, 1, 10**9], pb.ArgumentError, "indptr must start at 0"),
        ([0, 1], [0, 2], pb.ShapeError, "indptr needs 3 entries"),
        ([0.0, 1.0], [0, 1, 2], pb.DTypeError, "must be integers"),
    ],
)
def test_a_malformed_pattern_raises(indices, indptr, error, message, wrap, device):
    times = wrap(lambda data, i, p, x: sparse.csr_array((data, i, p), shape=(2, 3)) @ x)
    with pytest.raises(error, match=message):
        times(pb.ones(2), pb.asarray(indices), pb.asarray(indptr), pb.ones(3)).tolist()


@pytest.mark.parametrize("layout", CLASSES)
def test_a_product_stays_in_bounds_whatever_its_pattern(layout, device):
    wild = pb.asarray([0, 2**31 - 1, -(2**31)], pb.int32)
    assert pb.all(pb.isfinite(product(pb.ones(3), wild, wild, pb.ones((2, 1)), layout=layout, height=2)))


def test_other_mistakes():
    a = sparse.eye_array(3)
    with pytest.raises(pb.IndexingError, match=r"the rows must be in range\(2\); got 2"):
        sparse.csr_array(([1.0], ([2], [0])), shape=(2, 2))
    with pytest.raises(pb.ShapeError, match="cannot multiply"):
        a @ pb.ones(4)
    with pytest.raises(pb.DTypeError, match="would fill it"):
        a + 1
    with pytest.raises(pb.IndexingError, match="the id -1"):
        sparse.segment_sum([1, 2], [0, -1])
    assert sparse.segment_sum([1, 2, 4], [1, -1, 1], mode="drop").tolist() == [0, 5]


@pytest.mark.nvrtc
def test_kernels_compile():
    import pullback.sparse.cuda  # noqa: F401

    pb.gpu.catalogue.check("sparse.")


def test_the_zeros_of_a_dense_matrix_keep_their_derivatives_or_warn(device):
    def field(h):
        return pb.eye(2) + h * pb.asarray([[0.0, 1], [1, 0]])

    for f, slope in (
        (lambda h: sparse.kron(field(h), sparse.eye_array(3)).sum(), 6.0),
        (lambda h: sparse.linalg.spsolve(field(h), pb.ones(2)).sum(), -2.0),
    ):
        assert_close((pb.grad(f)(0.0), pb.jit(pb.grad(f))(0.0)), (slope, slope))
    with pytest.warns(RuntimeWarning, match="csr_array leaves out the zeros"):
        float(pb.grad(lambda h: sparse.csr_array(field(h)).sum())(0.0))
    constant = pb.eye(2)
    assert pb.jit(lambda: sparse.kron(constant, sparse.csr_array(constant)))().nnz == 4


def test_indexing_names_the_way_out():
    with pytest.raises(pb.DTypeError, match="todense"):
        sparse.eye_array(3)[0]
