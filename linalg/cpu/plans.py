"""The primitives on the CPU: which method each takes, eagerly and in a compiled program."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pullback.extend import DType, MultiPrimitive, Primitive, Spec, native
from pullback.linalg import primitives
from pullback.linalg.cpu import direct, drivers, kernels, lanes, stepping
from pullback.linalg.cpu.helpers import Array
from pullback.linalg.cpu.kernels import Across
from pullback.linalg.cpu.script import FIRST_ARRAY, Block, Script
from pullback.linalg.primitives import Vectors
from pullback.linalg.replays import SMALL

Routine = native.Routine
Op: TypeAlias = Primitive | MultiPrimitive
Param: TypeAlias = Vectors | int
Run: TypeAlias = Callable[..., Sequence[Array]]

_MANY, _SMALL = 32, 32  # the least matrices, and their largest side, for which loops across the batch win
_SERIAL = 1 << 25  # multiply-adds in one factorization, up to which LAPACK's own threads gain nothing
# Nanoseconds that Python and NumPy add to a script: for a call, and for each element; and how many in all,
# before it is compiled.
_CALL_COST, _ELEMENT_COST, _HOT = 40_000, 5, 10_000_000
_SUCCESS = np.zeros((), np.int32)


def _qr_across(a: Spec, *, vectors: Vectors) -> Across:
    m, n = a.shape[-2:]
    return Across(lanes.r_of_qr if vectors == "none" else lanes.qr, n, (m, n, min(m, n)))


def _eigh_across(a: Spec, *, vectors: bool) -> Across:
    n = a.shape[-1]
    return Across(lanes.eigh if vectors else lanes.eigenvalues, 2 * n * n, (n,))


def _svd_across(a: Spec, *, vectors: Vectors) -> Across:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    return Across(
        lanes.singular_values if vectors == "none" else lanes.svd, m * n + k * k + k, (m, n), (m < n,)
    )


def _factor_across(write: Callable[..., None]) -> Callable[..., Across]:
    return lambda a: Across(write, 0, a.shape[-2:])


def _solve_across(write: Callable[..., None], *options: str) -> Callable[..., Across]:
    def method(*operands: Spec, **params: bool) -> Across:
        m, n = operands[-1].shape[-2:]
        return Across(write, m * n, (m, n), tuple(params[option] for option in options))

    return method


class _Methods(NamedTuple):
    """The ways to run one primitive."""

    driver: Callable[..., None]  # one matrix at a time
    across: Callable[..., Across] | None = None  # many small ones at once
    leftovers: Callable[..., None] | None = None  # the driver for those that `across` cannot finish
    lightness: int = 1  # how many times fewer multiply-adds it takes than its size suggests
    rounds_alike: bool = True  # in Python and in native code, as it does if LAPACK does the arithmetic
    either_way: bool = False  # whether the driver takes a first operand that lies by columns
    direct: Callable[..., Sequence[Array] | None] | None = None  # for one small matrix, with the same bits


_METHODS: dict[Op, _Methods] = {
    primitives.lu: _Methods(drivers.lu, _factor_across(lanes.lu)),
    primitives.full_pivot_lu: _Methods(
        drivers.full_pivot_lu, _factor_across(lanes.full_pivot_lu), rounds_alike=False
    ),
    primitives.pivots_to_permutation: _Methods(drivers.pivots_to_permutation),
    primitives.lu_solve: _Methods(
        drivers.lu_solve, _solve_across(lanes.lu_substitute, "adjoint"), either_way=True
    ),
    primitives.triangular_solve: _Methods(
        drivers.triangular_solve,
        _solve_across(lanes.triangular_solve, "left", "lower", "adjoint", "unit"),
        either_way=True,
    ),
    primitives.banded_solve: _Methods(drivers.banded_solve),
    primitives.cholesky: _Methods(drivers.cholesky, _factor_across(lanes.cholesky), lightness=6),
    primitives.qr: _Methods(drivers.qr, _qr_across),
    primitives.pivoted_qr: _Methods(drivers.pivoted_qr),
    primitives.eigh: _Methods(drivers.eigh, _eigh_across),
    primitives.svd: _Methods(drivers.svd, _svd_across, drivers.svd_if_flagged, direct=direct.svd),
    primitives.eig: _Methods(drivers.eig),
    primitives.schur: _Methods(drivers.schur),
}


class _Problem(NamedTuple):
    """An op with the specs of its operands and results."""

    op: Op
    operands: Sequence[Spec]
    results: Sequence[Spec]
    params: Mapping[str, Param]
    specs: tuple[Spec, ...]  # of both
    leading: int  # how many axes the batch has
    batch: int

    @classmethod
    def of(cls, op: Op, operands: Sequence[Spec], params: Mapping[str, Param]) -> _Problem:
        assert op.core_ranks
        results, batch = op.infer(operands, dict(params)), operands[0].shape[: -op.core_ranks[0]]
        return cls(op, operands, results, params, (*operands, *results), len(batch), math.prod(batch))

    @property
    def name(self) -> str:
        return self.op.name.removeprefix("linalg.")

    @property
    def is_empty(self) -> bool:
        return not all(spec.size for spec in self.specs)

    @property
    def is_small(self) -> bool:
        """Whether it is many small matrices."""
        sides = [size for x in self.operands for size in x.shape[self.leading :]]
        oblong = self.params.get("vectors") == "complete" and len(set(sides)) > 1
        return self.batch >= _MANY and max(sides) <= _SMALL and not oblong

    def script(self, driver: Callable[..., None], shared: bool = False, flipped: bool = False) -> Script:
        """`flipped` says that the first operand lies by columns."""
        script, blocks = Script(native.Fortran.integer(), shared), []
        for slot, spec in enumerate(self.specs, FIRST_ARRAY):
            rows, columns = (1, 1, *spec.shape[self.leading :])[-2:]
            dtype: DType = script.integer if spec.dtype == np.int32 else spec.dtype
            blocks.append(Block(slot, 0, dtype, (rows, columns), (columns, 1)))
        driver(script, blocks[0].T if flipped else blocks[0], *blocks[1:], **self.params)
        return script

    def trivial(self) -> list[Array]:
        """The results for empty matrices: identities, permutations that move nothing, and success."""

        def result(spec: Spec) -> Array:
            core = spec.shape[self.leading :]
            value = np.eye(*core) if len(core) == 2 else np.arange(*core) if core else np.zeros(())
            return np.broadcast_to(value.astype(spec.dtype), spec.shape)

        return [*map(result, self.results)]


def _constant_routine(problem: _Problem) -> Routine:
    def emit(code: native.Assembler, *addresses: native.Address) -> None:
        for address, result in zip(addresses[len(problem.operands) :], problem.trivial()):
            code.copy(address, code.constant(result), result.nbytes)

    return Routine(f"kernel {problem.name}, of empty matrices", emit)


def _routine(problem: _Problem) -> Routine:
    if problem.is_empty:
        return _constant_routine(problem)
    op, operands, _, params, specs, _, batch = problem
    methods = _METHODS[op]
    side = min((1, *operands[0].shape[problem.leading :])[-2:])
    each = max(spec.size for spec in specs[len(operands) - 1 :]) // batch * side  # multiply-adds
    serial = each <= _SERIAL * methods.lightness
    tasks = native.task_count(2 * batch * each * serial)

    def scripted(driver: Callable[..., None]) -> Routine:
        script = problem.script(driver, shared=batch == 1)
        shares = len(script.stages) > 1
        return kernels.scripted(f"library call {problem.name}", script, specs, batch, tasks, serial or shares)

    if not (methods.across and problem.is_small):
        return scripted(methods.driver)
    label = f"kernel {problem.name}, across the batch"
    parts = [kernels.across(label, methods.across(*operands, **params), specs, len(operands), batch, tasks)]
    parts += [scripted(methods.leftovers)] if methods.leftovers else []

    def emit(code: native.Assembler, *addresses: native.Address) -> None:
        for part in parts:
            part.emit(code, *addresses)

    return Routine(label, emit, max(part.scratch for part in parts))


def routine(op: Op, *operands: Spec, **params: Param) -> Routine:
    """The native code for `op`."""
    return _routine(_Problem.of(op, operands, params))


def _compiled(problem: _Problem, make: Callable[[], Routine]) -> Run | None:
    if native.compile_mode() == "never":
        return None
    return native.as_function(make(), len(problem.operands), problem.results)


_spent: Counter[tuple[Op, DType]] = Counter()  # at all sizes, since one kernel serves them


class _Eager:
    """Python runs the script until that has cost enough. Native code then makes the very same calls."""

    def __init__(self, problem: _Problem, flipped: bool = False) -> None:
        methods = _METHODS[problem.op]
        self._problem, self._script = problem, problem.script(methods.driver, flipped=flipped)
        self._calls = 0
        self._may_compile = methods.rounds_alike and self._script.integer == np.int32
        self._native: Run | None = None

    def run(self, *arrays: Array) -> Sequence[Array]:
        if self._native:
            return self._native(*arrays)
        problem, self._calls = self._problem, self._calls + 1
        kernel = problem.op, problem.operands[0].dtype
        _spent[kernel] += _CALL_COST + _ELEMENT_COST * problem.operands[0].size
        if self._may_compile and self._calls > 1 and _spent[kernel] > _HOT:
            given, self._may_compile = (problem.name, self._script, problem.specs, problem.batch), False
            if native_run := _compiled(problem, functools.partial(kernels.scripted, *given, 1, False)):
                self._native = native_run
                return native_run(*arrays)
        return stepping.run(self._script, problem.batch, arrays, problem.results)


def plan(op: Op, *operands: Spec, **params: Param) -> Callable[..., Array | Sequence[Array]]:
    """Many matrices run as native code even eagerly, so vectors' signs are the same under `jit`."""
    call = _METHODS[op].direct
    if not (call and operands[0].ndim == 2 and 0 < operands[0].size <= SMALL):
        return _plan(op, operands, params)
    return lambda a: [*found, _SUCCESS] if (found := call(a, **params)) else _plan(op, operands, params)(a)


def _plan(
    op: Op, operands: Sequence[Spec], params: Mapping[str, Param]
) -> Callable[..., Array | Sequence[Array]]:
    problem = _Problem.of(op, operands, params)
    if problem.is_empty:
        return lambda *_: op.pack(problem.trivial())
    if problem.batch >= _MANY and (many := _compiled(problem, functools.partial(_routine, problem))):
        return lambda *arrays: op.pack(many(*arrays))
    plain = _Eager(problem)
    if not (_METHODS[op].either_way and operands[0].size > SMALL * problem.batch):
        return lambda *arrays: op.pack(plain.run(*arrays))
    flipped = _Eager(problem, flipped=True)
    return lambda a, *rest: op.pack(
        flipped.run(a.mT, *rest) if a.mT.flags.c_contiguous else plain.run(a, *rest)
    )
