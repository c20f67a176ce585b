"""Eager broadcasts and reductions along axes need no pass of the compiler at a new shape."""

import itertools
import math

import numpy as np
import pytest

import pullback as pb
from pullback.gpu.eager.reductions import layouts
from pullback.testing import assert_close

SHAPES = [(3, 5), (1, 7, 1), (9000, 3), (2, 40_000), (5, 6, 7), (300, 2, 300), (2, 3, 4, 5), (700, 700)]


def proper_subsets(rank):
    return [axes for count in range(1, rank) for axes in itertools.combinations(range(rank), count)]


def values(shape, dtype):
    real, imag = np.random.default_rng(math.prod(shape)).uniform(-1, 9, (2, *shape))
    return real > 8.9 if dtype == "bool" else (real + 1j * imag if "complex" in dtype else real).astype(dtype)


def as_the_kernel_sums(x, layout):
    outputs, terms, run, inner, chunks, lanes = layout
    output, term = np.arange(outputs)[:, None], np.arange(terms)
    read = x[
        output // inner * run * inner + output % inner + term // run * outputs * run + term % run * inner
    ]
    return np.concatenate([read[:, term // lanes % chunks == chunk].sum(1) for chunk in range(chunks)])


@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
def test_the_layouts_cover_each_term_once(shape):
    x = values(shape, "int64")
    for axes in proper_subsets(len(shape)):
        passes, flat = layouts(shape, axes), x.ravel()
        assert passes or axes == (1, 3)
        for layout in passes:
            flat = as_the_kernel_sums(flat, layout)
        assert not passes or np.array_equal(flat, x.sum(axes).ravel())


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int8", "uint64", "bool"])
def test_reductions_along_axes(dtype, device):
    for shape in SHAPES:
        a = np.abs(values(shape, "int64")).astype(dtype) if dtype == "uint64" else values(shape, dtype)
        x = pb.asarray(a)
        for axes in proper_subsets(len(shape)):
            exact = a.astype(np.result_type(a, np.float64)).sum(axes).astype(a.sum().dtype)
            assert_close(x.sum(axes), exact)
            if dtype != "complex64":
                assert_close(x.max(axes, keepdims=True), a.max(axes, keepdims=True))
                assert_close(x[1:].min(axes) if len(a) > 1 else x.min(axes), a[len(a) > 1 :].min(axes))


def test_a_nan_wins_along_an_axis(device):
    a = np.array([[1.0, np.nan, -np.inf], [2, 0, -np.inf]])
    for axis in (0, 1):
        assert_close(pb.asarray(a).max(axis), a.max(axis))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8"])
def test_broadcasts_before_and_after_a_shape_gets_its_own_kernel(dtype, device):
    pairs = [((n, 5), (5,)) for n in (2, 3)] + [((n, 1), (1, 70)) for n in (2, 90)]
    pairs += [((2, 1, n, 1, 2), (1, 3, 1, 2, 1)) for n in (2, 3)] + [((1, n), (n,)) for n in (2, 3)]
    for a, b in ([values(shape, dtype) for shape in pair] for pair in pairs):
        x, y = pb.asarray(a), pb.asarray(b)
        for _ in range(6):
            assert_close(
                [x * y, pb.where(x == y, 2, y[..., ::-1])], [a * b, np.where(a == b, 2, b[..., ::-1])]
            )


def test_blocks_of_a_matrix(device):
    a = values((6, 7), "float64")
    spans = [slice(None), slice(1, 2), slice(2, 5), slice(-3, 99), slice(4, 2), slice(None, None, 2)]
    for index in itertools.product(spans, spans):
        assert_close(pb.asarray(a)[1:][index] + 1, a[1:][index] + 1)
