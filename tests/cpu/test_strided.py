"""Copies of large views, by boxes and tiles, against NumPy's."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback.cpu import strided
from pullback.cpu.boxes import by_boxes
from pullback.cpu.walks import Dimension

pytestmark = pytest.mark.llvm


@pytest.fixture
def kernel_calls(monkeypatch):
    """Makes copies hot, and gives how often a kernel has been asked for since."""
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "auto")
    monkeypatch.setattr(strided, "_owed", 0)
    strided._kernel.cache_clear()
    return lambda: sum(strided._kernel.cache_info()[:2])


def numbers(shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 120, size, np.uint8).view(dtype).reshape(shape)


def random_view(rng, shape, dtype):
    """An array, and a view of it that permutes, reverses and skips."""
    steps, axes = rng.choice([1, 1, 1, 1, 1, 1, -1, 2], len(shape)), rng.permutation(len(shape))
    whole = numbers([shape[a] * abs(steps[a]) for a in axes], dtype)
    return whole, lambda a: a.transpose(np.argsort(axes))[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64", "complex128"])
def test_any_view_is_copied_whole_and_nothing_beside_it(dtype, kernel_calls):
    rng = np.random.default_rng(np.dtype(dtype).itemsize)
    for _ in range(25):
        shape = []
        while math.prod(shape) < strided.MANY:
            fitting = [
                n for n in (1, 2, 3, 4, 7, 9, 33, 100, 1031) if n * math.prod(shape) < 4 * strided.MANY
            ]
            shape.append(rng.choice(fitting))
        (x, read), (y, written) = (random_view(rng, shape, dtype) for _ in range(2))
        source, expected = np.broadcast_to(read(x)[..., : rng.choice([1, None, None])], shape), y.copy()
        written(expected)[...] = source
        strided.assign(written(y), source)
        assert y.tobytes() == expected.tobytes()
    assert kernel_calls() > 12


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: x.reshape(3, -1).T.ravel(),
        lambda xp, x: x[::2, 1:].ravel(),
        lambda xp, x: xp.concatenate([x, x[::-1, :2], x[:, :0]], axis=1),
        lambda xp, x: xp.pad(x, 2),
        lambda xp, x: xp.roll(x, 1, 1),
        lambda xp, x: xp.repeat(x, 2, axis=1),
        lambda xp, x: xp.einsum("ijk,kil->jl", x.reshape(7, -1, 3), xp.ones((3, 7, 2), "int64")),
    ],
)
def test_eager_copies(f, kernel_calls):
    x = np.arange(70_007 * 3).reshape(-1, 3)
    np.testing.assert_array_equal(f(pb, pb.asarray(x)), f(np, x), strict=True)
    assert kernel_calls()


def test_views_that_no_kernel_can_address_are_left_to_numpy(kernel_calls):
    count = 3 * strided.MANY
    unaligned = numbers((8 * count + 1,), "uint8")[1:].view("float64")
    between = np.lib.stride_tricks.as_strided(numbers((2 * count,), "complex64"), (count,), (12,))
    for x in unaligned, between:
        view = x.reshape(3, -1).T
        assert strided.reshape(view, (count,)).tobytes() == view.tobytes()
    assert by_boxes([Dimension(2, (1, 2)), Dimension(2, (1 << 30, 1))], 4) is None


def test_a_reshape_that_needs_no_copy_makes_none(kernel_calls):
    x = pb.ones((strided.MANY, 2, 2)) + 0
    assert np.shares_memory(x[::2].reshape(-1, 4), x) and not kernel_calls()


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 30_001), (1, 0)), ((37, *[2] * 11), (0, 5, 3, 9, 1, 7, 11, 2, 10, 4, 8, 6))]
)
def test_a_compiled_permutation_of_short_axes(shape, axes, dtype):
    x = numbers(shape, dtype)
    prepared = pb.prepare(pb.make_program(lambda x: x[::-1].transpose(axes), x))
    np.testing.assert_array_equal(prepared.run(x), x[::-1].transpose(axes), strict=True)
    assert "kernel transpose" in prepared.explain()
