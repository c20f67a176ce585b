import numpy as np
import pytest

import pullback as pb


@pytest.fixture
def run(device, monkeypatch):
    """`run(f, *arrays)` gives the results of the compiled `f`, the same on every replay, and its steps."""
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")

    def run(f, *arrays):
        prepared = pb.prepare(pb.make_program(f, *arrays), device)
        tensors = pb.tree.map(lambda x: pb.asarray(x, device=device), arrays)
        runs = [
            [np.asarray(y.to_device("cpu")) for y in pb.tree.leaves(prepared.run(*tensors))] for _ in range(4)
        ]
        for first, last in zip(runs[0], runs[-1]):
            np.testing.assert_array_equal(first, last)
        return runs[-1], prepared.explain()

    return run


@pytest.fixture
def register(monkeypatch):
    """Registers a family for one test."""
    for name in ("families", "_cells", "_rows"):
        monkeypatch.setattr(pb.extend.registry, name, getattr(pb.extend.registry, name).copy())
    return pb.extend.register
