"""Eager outer products and sums. NumPy repeats an operand slowly, so frequent ones become a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.core.dtypes import is_complex
from pullback.core.engine import Apply, Engine
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.cpu.tiers import executable
from pullback.ops import scalar
from pullback.ops.contract import contract_op

LARGE = 1 << 15  # elements of a result, below which the call costs about as much as they do
_HOT = 1 << 24  # elements, on which NumPy loses about the time that compiling takes


def _is_outer(op: AnyOp, operands: Sequence[Spec], result: Spec, params: Params) -> bool:
    """Whether it repeats both operands, and rounds only once, so that a kernel gives the same bits."""
    if op is contract_op:
        left, right, out = params["labels"]
        single = len({*left, *right}) == len(out)
    else:
        single = op in (scalar.add, scalar.subtract, scalar.multiply, scalar.divide)
    return single and not is_complex(result.dtype) and all(x.size < result.size for x in operands)


def compiled_when_hot(
    apply: Apply, engine: Engine, op: AnyOp, operands: Sequence[Spec], result: Spec, params: Params
) -> Apply:
    """`apply`, for an op with a large result, or what takes its place if the op is an outer one."""
    if not _is_outer(op, operands, result, params):
        return apply
    spent, compiled = 0, None

    def tiered(a: Tensor, b: Tensor) -> Tensor:
        nonlocal spent, compiled
        if spent < _HOT:
            spent += result.size
            return apply(a, b)  # type: ignore[no-any-return]
        compiled = compiled or executable(Program.of_op(op, operands, [result], params))
        return Tensor(compiled.run(a.data, b.data)[0], result, engine)

    return tiered
