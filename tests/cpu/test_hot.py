"""Eager ops that NumPy is slow at become kernels once they are hot."""

import numpy as np
import pytest

import pullback as pb
from pullback.cpu import assembler
from pullback.testing import assert_close

X = np.random.default_rng(0).uniform(0.9, 1.1, (12_000, 3)).astype("float32")


def cold_and_hot(f, monkeypatch):
    x = pb.asarray(X)
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "auto")
    monkeypatch.setattr("pullback.cpu.hot._HOT", 16 * x.size)
    monkeypatch.setattr("pullback.cpu.hot._SUMMING", 1)
    monkeypatch.setattr("pullback.cpu.tiers._HOT_EAGER", 1)
    cold, before = f(x), sum(assembler._library.cache_info()[:2])
    *_, hot = (f(x) for _ in range(40))
    assert sum(assembler._library.cache_info()[:2]) > before
    return cold, hot


@pytest.mark.llvm
@pytest.mark.parametrize("f", [pb.cumsum, pb.cumprod, pb.cummax, pb.prod, pb.max, pb.argsort, pb.sort])
def test_ops_in_a_fixed_order_keep_their_bits(f, monkeypatch):
    np.testing.assert_array_equal(*cold_and_hot(lambda x: f(x, axis=1), monkeypatch))


@pytest.mark.llvm
@pytest.mark.parametrize("width", [3, 360])
def test_arithmetic_with_a_row_keeps_its_bits(width, monkeypatch):
    np.testing.assert_array_equal(*cold_and_hot(lambda x: (y := x.reshape(-1, width)) / y[0], monkeypatch))


@pytest.mark.llvm
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_keeps_its_places(side, monkeypatch):
    table = np.sort(np.append(X.ravel()[:999], [np.nan, X[0, 0]]))
    for found in cold_and_hot(lambda x: pb.searchsorted(table, x.ravel()[3:], side), monkeypatch):
        np.testing.assert_array_equal(found, table.searchsorted(X.ravel()[3:], side))


@pytest.mark.llvm
@pytest.mark.parametrize("size", [1, 2, 7, 8])
def test_a_compiled_search_finds_every_place(size):
    table, wanted = np.arange(size) * 2.0, np.append(np.arange(-1.0, 2 * size), np.nan)
    for side in "left", "right":
        search = pb.prepare(
            pb.make_program(lambda t, w, side=side: pb.searchsorted(t, w, side), table, wanted)
        )
        np.testing.assert_array_equal(search.run(table, wanted), table.searchsorted(wanted, side))


def long_sums(x):
    return pb.sum(x.reshape(3, -1), 1)


@pytest.mark.llvm
@pytest.mark.parametrize(
    "f",
    [
        lambda x: pb.sum(x, 0),
        long_sums,
        pb.sum,
        pb.log,
        pb.tanh,
        lambda x: x // 0.01,
        lambda x: pb.hypot(x, x),
        pb.nn.layer_norm,
        pb.linalg.norm,
    ],
)
def test_others_keep_their_values(f, monkeypatch):
    assert_close(*cold_and_hot(f, monkeypatch))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8"])
@pytest.mark.parametrize(("shape", "axes"), [((2001, 3), (0,)), ((41, 50, 2, 5), (0, 1)), ((200, 31), (0,))])
def test_reductions_down_a_few_columns(shape, axes, dtype):
    a = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    for name in ("sum",) if dtype == "complex128" else ("sum", "max", "min"):
        ours, theirs = getattr(pb, name), getattr(np, name)
        np.testing.assert_array_equal(ours(pb.asarray(a), axes), theirs(a, axes), strict=True)
        last = tuple(-1 - axis for axis in axes)
        got = ours(pb.asarray(a).T, last, keepdims=True)
        np.testing.assert_array_equal(got, theirs(a.T, last, keepdims=True), strict=True)
