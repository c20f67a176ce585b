"""No built-in op but a callback makes a compiled loop run in Python, whatever its dtypes and sizes."""

import itertools
import math
import sys

import pytest
from core.test_capabilities import all_cases, checked_by

import pullback as pb
from pullback.compiler.simplify import Simplifier
from pullback.core.registry import Family, registry
from pullback.core.staging import stage
from pullback.cpu.segment import inlined
from pullback.ops.higher_order import HigherOrderPrimitive

CPU = pb.BackendKind.CPU
registry.load_built_in()
MODULES = [module for name, module in list(sys.modules.items()) if name.startswith("pullback.")]
FAMILIES = {x for module in MODULES for x in vars(module).values() if isinstance(x, Family)}  # and no test's
BUILT_IN = {op for family in FAMILIES for op in family.ops}
MAY_USE_PYTHON = {"callback"}
HOLD_OTHERS = {"scan", "while_loop", "cond", "fused", "loop_kernel", "grouped", "copies"}
HOLD_SIZES = {"shape", "starts", "size", "stages"}  # parameters that fix the operands' shapes
NEVER_EMPTY = ("fft", "argmin", "argmax", "sparse.direct")  # an empty axis makes their operands invalid
SIZES = (0, 1, 4099, 1 << 15)  # with a prime, and one past any limit that the cache sets


def test_every_op_has_native_code_or_a_decomposition():
    cells = {op.name: registry.cell(op, CPU) for op in BUILT_IN}
    lacking = {name for name, cell in cells.items() if cell.plan and not (cell.generated or cell.routine)}
    assert lacking == MAY_USE_PYTHON
    assert {"fft.c2c", "nn.slide", "sparse.product", "linalg.svd_factor"} < set(cells)


class Collector(Simplifier):
    """Notes the ops that are left to the CPU's implementations, once for each choice of ranks and flags."""

    def __init__(self, found):
        super().__init__(CPU)
        self.found = found

    def process(self, op, operands, params):
        if isinstance(op, HigherOrderPrimitive):
            for program in op.programs(params):
                Collector(self.found).record(program.evaluate, program.input_specs)
        elif (cell := registry.cell(op, CPU)).status == "native":
            ranks = tuple(x.ndim for x in operands) if cell.routine else ()
            flags = tuple(value for value in params.values() if isinstance(value, bool | str))
            flags += params.get("conj", ())
            key = op, ranks[:2], flags
            self.found.setdefault(key, (op, [x.spec for x in operands], params))
        return super().process(op, operands, params)


def variants(op, specs, params):
    """The signature in each dtype of `op`, and with other numbers in the place of each size."""
    own = next((x.dtype for x in specs if x.dtype.kind in "fc"), None)  # so indices keep theirs
    fixed = not own or "dtype" in params or any(params.get("conj", ()))
    for dtype in [own] if fixed else params.get("by", op).dtypes:
        yield [x.with_dtype(dtype) if x.dtype == own else x for x in specs]
    if registry.cell(op, CPU).routine and not HOLD_SIZES & set(params):
        for old, new in itertools.product({size for x in specs for size in x.shape}, SIZES):
            shapes = [tuple(new if n == old else n for n in x.shape) for x in specs]
            if max(map(math.prod, shapes)) < 1 << 28 and (new or not op.name.startswith(NEVER_EMPTY)):
                yield [x.with_shape(shape) for x, shape in zip(specs, shapes)]


def accepts(op, specs, params):
    try:
        return bool(op.infer(specs, params))
    except pb.PullbackError:
        return False


def stays_native(op, specs, params):
    def loop(*xs):
        return pb.scan(lambda _, row: (None, op.unpack(op(*row, **params))), None, xs, length=3)[1]

    return inlined(stage(loop, [x.with_shape((3, *x.shape)) for x in specs])[0]) is not None


@pytest.mark.slow
def test_every_op_stays_native_in_a_scan():
    found = {}
    for case in all_cases():
        program = checked_by(case, pb.float64 if pb.float64 in case.dtypes else case.dtypes[0])
        Collector(found).record(program.evaluate, program.input_specs)
    unseen = {op for op in BUILT_IN if registry.cell(op, CPU).routine} - {op for op, _, _ in found}
    assert {op.name for op in unseen} <= HOLD_OTHERS
    forcing = [
        f"{op.name}{changed} {params}"
        for op, specs, params in found.values()
        if op.name not in MAY_USE_PYTHON
        for changed in variants(op, specs, params)
        if accepts(op, changed, params) and not stays_native(op, changed, params)
    ]
    assert not forcing, "\n".join(forcing)
