"""The CPU's own transforms of many short signals."""

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close, normal


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((19, 2), (1,)),
        ((37, 120), (1,)),
        ((3, 32, 21), (1,)),
        ((4, 30, 64), (2, 0, 1)),
        ((2, 128, 256), (1, 2)),
    ],
)
def test_against_numpy(shape, axes, dtype):
    x = normal(*shape)(np.random.default_rng(0), np.dtype(dtype))
    prepared = pb.prepare(
        pb.make_program(lambda x: (pb.fft.fftn(x, axes=axes), pb.fft.ifftn(x, axes=axes)), x)
    )
    assert prepared.explain().count("kernel fft") == 2
    wide = x.astype(complex)
    expected = np.fft.fftn(wide, axes=axes), np.fft.ifftn(wide, axes=axes)
    assert_close(prepared.run(x), expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(40, 7), (3, 64), (40, 1)])
def test_other_sizes_go_to_scipy(shape):
    x = normal(*shape)(np.random.default_rng(0), np.dtype(complex))
    assert_close(pb.prepare(pb.make_program(pb.fft.fft, x)).run(x), np.fft.fft(x))
