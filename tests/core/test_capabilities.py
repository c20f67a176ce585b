"""Every row of the capability table is run, on its backend, by a case of some test module."""

import contextlib
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.schedule import schedule
from pullback.compiler.simplify import Simplifier
from pullback.core.dtypes import ALL
from pullback.core.registry import registry
from pullback.extend import Failure, guard
from pullback.gpu import Step
from pullback.gpu.device import CudaDevice
from pullback.gpu.target import TARGET
from pullback.ops.call import replay
from pullback.ops.views import lookup, reshape
from pullback.testing import Case, fixed, normal

BUILT_IN = ("core", "nn", "special", "linalg", "einsum", "fft")


def replayed(x):
    return replay(x, program=pb.make_program(lambda x: x[::-1], x))[0]


def guarded(x):
    return guard(x, pb.zeros(3, pb.bool, device=x.device), Failure(pb.ArgumentError, "never raised"))


flipped = pb.custom_jvp(pb.flip)
flipped.defjvp(lambda xs, ts: (pb.flip(xs[0]), pb.flip(ts[0])))

# The ops that only the compiler and the transforms make.
CASES = [
    Case(guarded, normal(3), reference=np.asarray, dtypes=ALL),
    Case(flipped, normal(3), reference=np.flip, dtypes=ALL),
    Case(
        lambda p, x: pb.cond(p, pb.flip, lambda x: x, x),
        fixed(True),
        normal(3),
        reference=lambda p, x: x[::-1],
        dtypes=ALL,
        name="branches",
    ),
    Case(
        lambda a: pb.jvp(pb.grad(lambda a: pb.linalg.det(a).real), (a,), (a,))[1],
        normal(4, 4),
        reference=lambda a: 3 * np.conj(np.linalg.det(a) * np.linalg.inv(a).T),
        order=0,
        name="curvature",
    ),
    Case(pb.jit(lambda x: x[::-1]), normal(3), reference=np.flip, dtypes=ALL, name="fused"),
    Case(
        lambda x: pb.jvp(pb.grad(lambda x: pb.sum(abs(x) ** 3)), (x,), (x,))[1],
        normal(3),
        reference=lambda x: 6 * abs(x) * x,
        order=0,
        name="kinks",
    ),
    Case(
        lambda x: pb.fori_loop(0, 101, lambda i, y: y[::-1], x),
        normal(3),
        reference=np.flip,
        dtypes=ALL,
        order=0,
        name="loop_kernel",
    ),
    Case(replayed, normal(3), reference=np.flip, dtypes=ALL),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_lookup_clamps(dtype, device):
    x = normal(2, 3)(np.random.default_rng(0), dtype)
    assert lookup(pb.asarray(x), pb.asarray([4, -1, 9])).tolist() == x.ravel()[[4, 0, 5]].tolist()


def all_cases():
    for path in Path(__file__).parents[1].rglob("test_*.py"):
        if re.search(r"^CASES\b", path.read_text("utf-8"), re.MULTILINE):
            spec = importlib.util.spec_from_file_location(path.stem, path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            yield from (case for case in module.CASES if isinstance(case, Case))
    yield Case(lookup, normal(3), fixed([0, 1]), reference=None, dtypes=ALL, order=0)  # as in the test above


class Witness(Simplifier):
    """Notes each op that a backend meets as it lowers a program, with the dtypes involved."""

    def __init__(self, backend, seen):
        super().__init__(backend)
        self.seen = seen

    def process(self, op, operands, params):
        result = super().process(op, operands, params)
        self.seen.update((op.name, x.dtype.name) for x in (*operands, *op.unpack(result)))
        return result


def checked_by(case, dtype):
    """Part of what `Case.check` computes: the value and, for floats, the first derivatives."""

    def f(*xs):
        if not (case.order and dtype.kind in "fc"):
            return case(*xs)
        results, pull = pb.vjp(case, *xs)
        return case(*xs), pull(results), pb.jvp(case, xs, xs)

    return pb.make_program(f, *case.build(dtype).tensors())


class NeedsDevice(Exception):
    pass


class Facts:
    """What a CUDA plan may know of a device without using one."""

    multiprocessors, architecture, shared_memory = 132, "sm_90", 227 << 10
    info = SimpleNamespace(architecture=architecture, float64_rate=0.5, memory=80 << 30)
    kernel_step = CudaDevice.kernel_step

    @property
    def launcher(self):
        return self

    def bind(self, launch, ignored=0):
        return launch.dimensions()

    def __getattr__(self, name):
        raise NeedsDevice(name)


@pytest.mark.slow
def test_cuda_plans_take_what_their_ops_are_given():
    """A plan runs only on a device, so nothing else here would see it fall behind a change of its op."""
    planned = set()
    for case in all_cases():
        program = schedule(checked_by(case, case.dtypes[0]), TARGET)
        for e in program.equations:
            if e.op is not reshape and any(var.spec.size for var in e.outputs):
                with contextlib.suppress(NeedsDevice):
                    plan = registry.cell(e.op, pb.BackendKind.CUDA).plan
                    assert isinstance(plan(Facts(), *(x.spec for x in e.inputs), **e.params), Step)
                    planned.add(e.op.name)
    assert {"running_extreme", "scatter_add", "contract", "argsort", "fused"} <= planned


def test_every_row_has_a_case():
    seen = {backend: set() for backend in pb.BackendKind}
    for case in all_cases():
        for dtype in case.dtypes:
            program = checked_by(case, dtype)
            for backend, found in seen.items():
                found.add((case.name, dtype.name))
                Witness(backend, found).record(program.evaluate, program.input_specs)
    missing = {}
    for family, op, backend, dtype, _, _ in (row.values() for row in pb.capabilities()):
        if (
            family in BUILT_IN
            and not {(op, dtype), (f"{family}.{op}", dtype)} & seen[pb.BackendKind(backend)]
        ):
            missing.setdefault(f"{family}.{op} on {backend}", []).append(dtype)
    assert not missing, "\n".join(f"{row}: {dtypes}" for row, dtypes in missing.items())
