"""The CPU's own transforms."""

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close, normal

pytestmark = pytest.mark.llvm


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((19, 2), (1,)),
        ((37, 120), (1,)),
        ((3, 32, 21), (1,)),
        ((4, 30, 64), (2, 0, 1)),
        ((40, 77), (1,)),
        ((3, 64), (1,)),
        ((13, 2), (0,)),
        ((2, 128, 256), (1, 2)),
    ],
)
def test_against_numpy(shape, axes, dtype):
    x = normal(*shape)(np.random.default_rng(0), np.dtype(dtype))
    prepared = pb.prepare(
        pb.make_program(lambda x: (pb.fft.fftn(x, axes=axes), pb.fft.ifftn(x, axes=axes)), x)
    )
    assert prepared.explain().count("kernel fft") == 2 * len(axes)
    wide = x.astype(complex)
    expected = np.fft.fftn(wide, axes=axes), np.fft.ifftn(wide, axes=axes)
    assert_close(prepared.run(x), expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((19, 2), (1,)),
        ((60,), (0,)),
        ((21, 28), (0, 1)),
        ((9, 15), (0, 1)),
        ((14, 3, 11), (2, 0)),
        ((6, 2), (0,)),
    ],
)
def test_real_transforms_against_numpy(shape, axes, dtype):
    rng, sizes = np.random.default_rng(0), [shape[axis] for axis in axes]
    x = normal(*shape)(rng, np.dtype(dtype))
    spectrum = np.fft.rfftn(x.astype(float), axes=axes)
    z = normal(*spectrum.shape)(rng, np.result_type(dtype, 1j))  # with parts that no real signal has
    prepared = pb.prepare(
        pb.make_program(lambda x, z: (pb.fft.rfftn(x, axes=axes), pb.fft.irfftn(z, s=sizes, axes=axes)), x, z)
    )
    assert "python" not in prepared.explain()
    expected = spectrum, np.fft.irfftn(z.astype(complex), sizes, axes)
    assert_close(prepared.run(x, z), expected, 8 * np.finfo(dtype).eps)


def check_all_four(shape, axis, dtype):
    rng, size = np.random.default_rng(0), shape[axis]
    x, z = normal(*shape)(rng, np.dtype(dtype)), normal(*shape)(rng, np.result_type(dtype, 1j))

    def transforms(fft, x, z):
        return fft.fft(z, axis=axis), fft.ifft(z, axis=axis), fft.rfft(x, axis=axis), fft.irfft(z, size, axis)

    prepared = pb.prepare(pb.make_program(lambda x, z: transforms(pb.fft, x, z), x, z))
    assert "python" not in prepared.explain()
    expected = transforms(np.fft, x.astype(float), z.astype(complex))
    assert_close(prepared.run(x, z), expected, 8 * np.finfo(dtype).eps, str(shape))


@pytest.mark.parametrize(("shape", "axis"), [((40, 131), 1), ((40, 1), 1)])
def test_long_and_prime_sizes(shape, axis):
    check_all_four(shape, axis, "float64")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_small_size_and_some_large_ones(dtype):
    for size in range(1, 135):
        check_all_four((5, size), 1, dtype)
    for size in (128, 202, 97 * 97, 2 * 3 * 5 * 7 * 11 * 13, 65537, 4 * 10007, 1 << 18):
        check_all_four((size,), 0, dtype)
        check_all_four((size, 2), 0, dtype)
    check_all_four((2, 16384, 3), 1, dtype)


def test_a_signal_that_is_cut_twice(monkeypatch):
    monkeypatch.setattr("pullback.fft.native._MAX_ROWS", 8)
    monkeypatch.setattr("pullback.fft.native._BUFFER_BYTES", 1 << 11)
    check_all_four((2, 3 << 10), 1, "float64")
