"""Fused kernels in every loop order, against the same function run eagerly."""

import numpy as np
import pytest

import pullback as pb
from pullback.cpu import assembler, emit, lanes, machine, nest, runtime
from pullback.extend import Failure, guard
from pullback.testing import assert_close, normal


def softmax(x, axis):
    e = pb.exp(x - pb.max(x.real, axis=axis, keepdims=True))
    return e / pb.sum(e, axis=axis, keepdims=True)


def moments(x):
    centred = x - pb.sum(x, axis=-1, keepdims=True) / x.shape[-1]
    size = pb.sum(centred * centred, axis=-1)
    return centred, size, pb.sum(size), pb.sum(centred * x, axis=0), pb.sum(x * x)


FUNCTIONS = {
    "map": lambda x: (x * x + 3, x.real > 0),
    "reversed": lambda x: x[::-1, ..., ::-1] * x,
    "transposed": lambda x: pb.transpose(x) * 3,
    "mixed": lambda x: (pb.transpose(x + 1), pb.transpose(x[1:]), pb.transpose(x) + pb.transpose(x)[::-1]),
    "last": lambda x: softmax(x, -1),
    "first": lambda x: softmax(x, 0),
    "ends": lambda x: pb.sum(x * x, axis=(0, -1)),
    "middle": lambda x: pb.min(x.real, axis=1),
    "moments": moments,
}
SHAPES = [
    (3, 2),
    (70, 3),
    (5, 37),
    (2, 40_001),
    (700, 129),
    (530, 512),
    (3, 5, 2, 19),
    (11, 4, 3, 21),
    (3, 90, 2),
]


def check(name, shape, dtype):
    x = pb.asarray(normal(*shape)(np.random.default_rng(0), np.dtype(dtype)))
    x = x + 4 if name == "moments" else x
    assert_close(pb.jit(FUNCTIONS[name])(x), FUNCTIONS[name](x))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_loop_orders(name, dtype):
    for shape in SHAPES:
        check(name, shape, dtype)


@pytest.fixture
def without_masks(monkeypatch):
    """Generate code as for a processor that has AVX2 or NEON, if this one has more."""
    host = machine.processor()
    plain = host._replace(features=host.features.replace("+avx512", "-avx512"))
    for module in (machine, nest, emit, lanes):
        monkeypatch.setattr(module, "processor", lambda: plain)
    assembler._library.cache_clear()
    yield
    assembler._library.cache_clear()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_loop_orders_without_masks(name, without_masks):
    check(name, (71, 3), "complex64")
    check(name, (3, 2, 37), "float64")


def test_no_product_is_contracted():
    x, y = np.random.default_rng(0).standard_normal((2, 40, 50)) * 1e9
    shifted = pb.jit(lambda x, y: x * y - pb.max(x * y, axis=1, keepdims=True))(x, y)
    assert not np.asarray(shifted).max(axis=1).any()


@pytest.mark.parametrize("axis", [0, 1, None])
def test_single_precision_sums_do_not_drift(axis):
    x = np.full((1 << 20, 3) if axis == 0 else (3, 1 << 20), 0.1, np.float32)
    assert_close(pb.jit(lambda x: pb.sum(x, axis=axis))(x), x.sum(axis, np.float64), 1e-7)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_extrema_propagate_nan(axis):
    x = np.where(np.eye(40, 70, 50, bool), np.nan, np.arange(70.0) - 100)
    got = pb.jit(lambda x: (pb.max(x, axis=axis), pb.min(x, axis=axis)))(x)
    np.testing.assert_array_equal(got, (x.max(axis), x.min(axis)))


def test_new_sizes_compile_nothing():
    f = pb.jit(lambda x: softmax(x, -1))
    f(np.ones((20, 100)))
    before = assembler._library.cache_info().misses
    for size in range(101, 120):
        assert_close(f(np.ones((size, size))), np.full((size, size), 1 / size))
    assert assembler._library.cache_info().misses == before


def test_strided_operands():
    raw = np.arange(24.0).reshape(4, 6)
    for x in (raw, raw.T, raw[::2, ::-1], np.broadcast_to(raw[0], (4, 6))):
        assert_close(pb.jit(lambda x: x * 3)(pb.asarray(x, copy=False)), x * 3)


def test_guards():
    error, warning = Failure(ValueError, "negative at {detail}"), Failure(UserWarning, "zero at {detail}")
    f = pb.jit(lambda x: guard(guard(x, x == 0, warning), x < 0, error) + 1)
    x = np.ones(300_003)
    assert_close(f(x), x + 1)  # the lanes past the end hold zeros, and must not warn
    x[[250_000, 77]] = -1
    with pytest.raises(ValueError, match="negative at 77"):
        f(x)
    with pb.on_error("nan"):
        assert_close(f(x), np.where(x < 0, np.nan, x + 1))
    with pytest.warns(UserWarning, match="zero at 77"):
        assert_close(f(x + 1), x + 2)


@pytest.mark.parametrize("seed", range(6))
def test_random_permutations_and_slices(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.integers(60, 140), *rng.integers(2, 20, rng.integers(1, 4))]).tolist()
    axes = rng.permutation(len(shape)).tolist()
    index = tuple(slice(rng.integers(2) or None, None, rng.choice([1, 1, 1, 2, -1])) for _ in shape)

    def f(x):
        y = pb.transpose(x[index], axes)
        return y, y * y, pb.sum(y, axis=seed % y.ndim), x.at[index].set(x[index] * 3)

    x = pb.asarray(normal(*shape)(rng, np.dtype(["float32", "complex64", "int64"][seed % 3])))
    assert_close(pb.jit(f)(x), f(x))


def test_kernels_compile_for_neon(monkeypatch):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm, sources = machine.Processor("aarch64-unknown-linux-gnu", "generic", "+neon"), [runtime.source()]

    class Recording(machine.Library):
        def __init__(self, text, names):
            sources.append(text)
            self.addresses = dict.fromkeys(names, 0)

    for module in (nest, emit, lanes):
        monkeypatch.setattr(module, "processor", lambda: arm)
    monkeypatch.setattr(assembler, "Library", Recording)
    monkeypatch.setattr(assembler, "_library", assembler._library.__wrapped__)
    pb.prepare(pb.make_program(lambda x: moments(softmax(pb.sin(x), -1)), np.ones((40, 50), np.float32)))
    assert len(sources) > 1
    for text in sources:
        assert machine.object_code(text, arm)[18] == 183  # ELF's number for AArch64


@pytest.mark.parametrize("size", [37, 1 << 18])
def test_zero_absorbs_nan_in_a_kernel_of_many_products(size):
    def loss(x, w):
        y = pb.sqrt(x)
        return pb.sum(w * (y * y * y + 1 / (y + 1)))

    x, w = np.linspace(1, 2, size), np.ones(size)
    x[[0, 20, -1]], w[[0, 20, -1]], x[5] = [0, np.inf, np.nan], 0, np.nan
    got = np.asarray(pb.jit(pb.grad(loss))(x, w))
    assert got[[0, 20, -1]].tolist() == [0, 0, 0]
    assert_close(got, pb.grad(loss)(x, w))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int16"])
def test_sums_of_a_few_long_columns(dtype):
    def f(x):
        return pb.sum(x, axis=1), pb.sum(x * x, axis=1), x + 1, pb.sum(x), pb.max(x.real, axis=1)

    for shape in (3, 70_001), (2, 70_001, 3), (1, 5000, 2):
        x = pb.asarray(normal(*shape)(np.random.default_rng(0), np.dtype(dtype)))
        assert_close(pb.jit(f)(x), f(x))
    x = pb.asarray(normal(500, 3, 200)(np.random.default_rng(0), np.dtype(dtype)))
    assert_close(pb.jit(lambda x: pb.sum(x, axis=(0, 2)))(x), pb.sum(x, axis=(0, 2)))


@pytest.mark.parametrize(("side", "rank", "dtype"), [(2, 12, "float64"), (3, 8, "complex64")])
def test_axes_that_are_all_tiny(side, rank, dtype):
    def f(x):
        swapped = sum((i + 1) * x.swapaxes(i, (i + 1) % rank) for i in range(rank))
        return swapped * pb.arange(side), pb.flip(x[..., :1], -2) + swapped

    x = pb.asarray(normal(*[side] * rank)(np.random.default_rng(0), np.dtype(dtype)))
    assert_close(pb.jit(f)(x), f(x))
