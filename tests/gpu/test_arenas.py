"""The memory of a program with large temporaries."""

import pytest

import pullback as pb

pytestmark = pytest.mark.gpu


def gram_trace(x):
    for _ in range(3):
        y = pb.tanh(x @ x.T)
        x = y @ x / len(x)
    return x


def test_results_that_are_kept_do_not_move_the_temporaries():
    with pb.gpu.CudaEngine.open(0) as engine:
        x, f = pb.ones((4096, 64), device=engine), pb.jit(gram_trace)
        kept = [f(x)]
        before = engine.memory_stats().reserved
        for _ in range(5):
            kept += [f(x), x + 1]
        assert engine.memory_stats().reserved - before <= 12 * x.nbytes
        assert pb.allclose(kept[-2], kept[0])


def test_idle_temporaries_make_room_for_tensors():
    with pb.gpu.CudaEngine.open(0, memory_limit=400 << 20) as engine:
        pb.jit(gram_trace)(pb.ones((4096, 64), device=engine))
        assert float(pb.sum(pb.ones(40 << 20, device=engine))) == 40 << 20
