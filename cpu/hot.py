"""Eager ops on large operands at which NumPy is slow. Frequent ones become a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.core.dtypes import float32, is_complex, is_float
from pullback.core.engine import Apply, Engine
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.cpu.mode import compile_mode
from pullback.cpu.tiers import executable
from pullback.ops import cumulative, gather, order, reduce, scalar, sort
from pullback.ops.contract import contract_op
from pullback.ops.running import running_extreme

LARGE = 1 << 15  # elements, below which the call costs about as much as they do
_HOT = 1 << 24  # elements, on which NumPy loses about the time that compiling takes
_SORTING = 8  # times as much is lost on each element of a sort or a search
_SUMMING = 16  # times less is lost on each element of a long sum, or of arithmetic with a long row
_FEW = 16  # elements of a line, which are too few for a call of NumPy's sort
_NARROW = 32  # elements of the last axis, which are too few for one of NumPy's inner loops
_ROUNDS_ONCE = {scalar.add, scalar.subtract, scalar.multiply, scalar.divide}
_IN_ORDER = {cumulative.cumulative_sum, cumulative.cumulative_prod, running_extreme, order.argsort}
_IN_ORDER |= {gather.gather, gather.scatter_set, gather.scatter_max, gather.scatter_min}
_IN_ORDER |= {sort.searchsorted, scalar.where, scalar.fmod, scalar.remainder}
# NumPy computes these an element at a time. Their kernels round differently.
_SCALAR = {reduce.reduce_prod, scalar.atan2, scalar.hypot, scalar.logaddexp, scalar.logistic}
_SCALAR |= {scalar.sech2, gather.scatter_add}
# Those of the elementary functions whose kernels are off by about one unit in the last place more, at most.
_SCALAR |= {scalar.exp, scalar.exp2, scalar.expm1, scalar.log, scalar.log2, scalar.log10, scalar.log1p}
_SCALAR |= {scalar.sin, scalar.cos, scalar.atan, scalar.sinh, scalar.tanh, scalar.asinh}


def _is_narrow(x: Spec, reduced: Spec) -> bool:
    return x.shape[-1] < _NARROW and reduced.size > 1


def _gains(op: AnyOp, operands: Sequence[Spec], result: Spec, params: Params) -> bool:
    if is_complex(result.dtype) or compile_mode() == "never":
        return False
    repeats = all(x.size < result.size for x in operands)
    if op is contract_op:
        left, right, out = params["labels"]
        return repeats and len({*left, *right}) == len(out)
    if op in _ROUNDS_ONCE:
        return any(1 < x.size < result.size for x in operands)
    if op is sort.sort:
        return bool(result.shape[params["axis"]] <= _FEW)
    if op in _IN_ORDER:
        return params.get("by") is not scalar.logaddexp  # whose plan has tiers of its own
    narrow = isinstance(op, reduce.Reduction) and _is_narrow(operands[0], result)
    # NumPy adds one element at a time. In double precision that keeps up with memory, and pairs round less.
    single = op is reduce.reduce_sum and result.dtype is float32
    floors = op is scalar.floor_divide and is_float(result.dtype)
    return compile_mode() == "auto" and (op in _SCALAR or narrow or single or floors)


def _patience(op: AnyOp, operands: Sequence[Spec], result: Spec) -> int:
    """The elements after which NumPy has lost what compiling takes."""
    if op in (order.argsort, sort.sort, sort.searchsorted):
        return _HOT // _SORTING
    long_sum = op is reduce.reduce_sum and not _is_narrow(operands[0], result)
    has_whole_operand = any(x.size == result.size for x in operands)
    long_rows = op in _ROUNDS_ONCE and result.shape[-1] >= _NARROW and has_whole_operand
    return _HOT * _SUMMING if long_sum or long_rows else _HOT


def compiled_when_hot(
    apply: Apply, engine: Engine, op: AnyOp, operands: Sequence[Spec], result: Spec, params: Params
) -> Apply:
    """`apply`, for an op with a large operand or result, or what takes its place if a kernel is faster."""
    if not _gains(op, operands, result, params):
        return apply
    size = max(x.size for x in (*operands, result))
    if op in (gather.gather, sort.searchsorted):  # their work is their result, however large the table
        size = result.size
    owed, compiled = _patience(op, operands, result), None

    def tiered(*given: Tensor) -> Tensor:
        nonlocal owed, compiled
        owed -= size
        if owed > 0 or not all(x.data.flags.c_contiguous or 4 * x.size < size for x in given):
            return apply(*given)  # type: ignore[no-any-return]
        compiled = compiled or executable(Program.of_op(op, operands, [result], params), at_once=True)
        return Tensor(compiled.run(*[x.data for x in given])[0], result, engine)

    return tiered if size >= LARGE else apply
