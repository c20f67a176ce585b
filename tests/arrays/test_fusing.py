"""Eager calls that recur become one program, and give what they gave before."""

import numpy as np
import pytest

import pullback as pb
from pullback.extend import fusing, is_staging

CALLS = 36


def test_a_hot_function_is_traced_once_for_each_option(device):
    traced = []

    @fusing()
    def shifted(x, pair, *, by):
        traced.append(is_staging())
        return x * by + pair[1], 1 / (pair[0] * by)

    x, y = pb.asarray([1, 2], device=device), pb.asarray([3, 4], device=device)
    for by in 0.0, -0.0, 1, 1.0, True:
        for _ in range(CALLS):
            got = shifted(x, (y, x), by=by)
        with np.errstate(divide="ignore"):
            want = np.array([1, 2]) * by + [1, 2], 1 / (np.array([3, 4]) * by)
        assert [(a.dtype, a.tolist()) for a in got] == [(a.dtype, a.tolist()) for a in want]
    assert sum(traced) == 5
    assert len(traced) < 5 * CALLS


def test_a_function_that_reads_values_stays_as_it_is(device):
    scaled = fusing()(lambda x: x * float(x[0]))
    for i in range(CALLS):
        assert scaled(pb.asarray([i, 1.0], device=device)).tolist() == [i * i, i]


def test_hot_layers_have_derivatives_of_every_order(device):
    x = pb.asarray(np.random.default_rng(0).normal(size=(2, 3)), device=device)

    def loss(x):
        return pb.sum(pb.nn.layer_norm(x, x[0]) ** 3)

    first, *_, last = (pb.hvp(loss, (x,), (x * x,)) for _ in range(CALLS))
    assert all(pb.allclose(a, b, 1e-10) for a, b in zip(pb.tree.leaves(first), pb.tree.leaves(last)))


@pytest.mark.parametrize("count", [2, 40])
def test_a_hot_update_still_reports_a_bad_index(count, device):
    x, values = pb.zeros((4, 3), device=device), pb.ones((count, 3), device=device)
    good = pb.ones(count, pb.int64, device=device)
    for _ in range(CALLS):
        assert x.at[good].add(values)[1].tolist() == [count] * 3
    bad = good.at[1].set(-7)
    for f in lambda v: x.at[bad].add(v), pb.grad(lambda v: x.at[bad].add(v).sum()):
        with pytest.raises(IndexError, match="index -7 is out of range"):
            f(values).tolist()
        with pb.on_error("nan"):
            assert pb.isnan(f(values)).any()


def test_the_cpu_fuses_only_small_calls_of_what_gains_only_by_fewer_launches():
    traced = set()

    @fusing(on_cpu=False)
    def doubled(x):
        traced.update([x.size] * is_staging())
        return x + x

    for size in [3, 100_000] * CALLS:
        doubled(pb.ones(size))
    assert traced == {3}


@pytest.mark.parametrize("size", [4, 2000])
@pytest.mark.parametrize(("dtype", "far"), [("float32", 1e30), ("float64", 1e200), ("complex64", 1e30)])
def test_hot_norms_stay_in_range(size, dtype, far):
    for unit in [1, far, 1 / far, 0] * (CALLS // 3):
        x = pb.full((size, 1), unit, dtype)
        for got in pb.linalg.norm(x), pb.linalg.norm(x, axis=0), pb.linalg.vector_norm(x.T):
            assert got.dtype == x.real.dtype
            assert got.item() == pytest.approx(unit * size**0.5, rel=1e-6, abs=0)


def test_a_norm_keeps_its_bits_where_nothing_is_compiled(monkeypatch):
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "never")
    z = pb.asarray(np.random.default_rng(0).normal(size=(50, 18)).view(complex))
    first, *_, last = (pb.linalg.norm(z, axis=1).tolist() for _ in range(CALLS))
    assert first == last
