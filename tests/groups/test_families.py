"""An op of another family says that it can be grouped, and needs no more code for that."""

import numpy as np
import pytest

import pullback as pb
from pullback.extend import BackendKind, Failure, Family, Primitive
from pullback.gpu import STATUS, Launch

SOURCE = """
__global__ void running_root(const double* x, double* y, pb::i64 size, float offset, void* status, int code) {
  for (pb::i64 i = pb::thread_index(); i < size; i += pb::thread_count()) {
    if (x[i] < 0) pb_fail(status, code, i);
    y[i] = sqrt(x[i]) + offset + i;
  }
}
"""
NEGATIVE = Failure(pb.errors.ArgumentError, "running_root: an element is negative")

family = Family("grouping_test")
running_root = family.add(Primitive("grouping_test.running_root", dtypes=["float64"]))
running_root.def_infer(lambda x, *, offset: x)
running_root.groupable = True


def reference(x, offset):
    if (x < 0).any():
        NEGATIVE.report(0)
    return np.sqrt(x) + offset + np.arange(x.size)


def on_cuda(engine, x, *, offset):
    args = ..., ..., x.size, offset, STATUS, NEGATIVE
    return engine.kernel_step(Launch(SOURCE, "running_root", 1 + x.size // 100, 32, args))


family.implement(running_root, BackendKind.CPU, lambda _, *, offset: lambda x: reference(x, offset))
family.implement(running_root, BackendKind.CUDA, on_cuda)


@pytest.fixture(autouse=True)
def registered(register):
    register(family)


def roots(blocks):
    return [running_root(x, offset=i) for i, x in enumerate(blocks)]


def test_its_calls_are_one_step(run, device):
    blocks = [np.arange(float(size)) for size in (1, 40, 333, 1000)]
    got, steps = run(roots, blocks)
    for i, (y, x) in enumerate(zip(got, blocks, strict=True)):
        np.testing.assert_allclose(y, reference(x, i))
    assert ("python call grouped" if device == "cpu" else "4 of running_root") in steps


def test_its_failures_are_reported(run):
    with pytest.raises(pb.errors.ArgumentError, match="running_root"):
        run(roots, [np.ones(3), -np.ones(500), np.ones(7)])
