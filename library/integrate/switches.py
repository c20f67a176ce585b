"""The surfaces on which a program changes from one smooth formula to another, read from its ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Equation, HigherOrderPrimitive, Literal, is_complex, is_inexact, is_integer, ops


class Switches(NamedTuple):
    """Each element of `sides` changes only where that of `levels`, which is smooth, passes certain values.

    A side is NaN where its op does not run. A level is NaN if the surface is unknown.
    """

    levels: Tensor
    sides: Tensor


Rule = Callable[..., Switches | None]  # of an op's result, its operands and its parameters


def _when_real(rule: Rule) -> Rule:
    return lambda y, *xs, **params: None if is_complex(xs[0].dtype) else rule(y, *xs, **params)


def _cut(_: Tensor, z: Tensor, *__: Tensor) -> Switches | None:
    """The negative real axis."""
    return (
        Switches(z.imag, pb.where(z.real < 0, pb.signbit(z.imag), math.nan)) if is_complex(z.dtype) else None
    )


def _leader(extreme: Callable[..., Tensor], _: Tensor, x: Tensor, **params: Any) -> Switches:
    best = extreme(x, axis=params.get("axes", params.get("axis")), keepdims=True)
    return Switches(x - best, x == best)


def _nearest_entry(place: Tensor, table: Tensor, values: Tensor, **_: Any) -> Switches | None:
    if not table.size:
        return None
    below, above = (
        values - pb.take_along_axis(table, pb.clip(i, 0, table.shape[-1] - 1), -1) for i in (place - 1, place)
    )
    return Switches(pb.where(abs(below) < abs(above), below, above), place)


def _unknown(y: Tensor, *_: Tensor, **__: Any) -> Switches:
    return Switches(pb.asarray(math.nan), y.real)


_COMPARISONS = ops.less, ops.less_equal
_ROUNDINGS = ops.sign, ops.signbit, ops.floor, ops.ceil, ops.trunc, ops.rint
_JUMPS: dict[object, Rule] = {
    **dict.fromkeys(_COMPARISONS, lambda y, a, b: Switches(a - b, y)),
    **dict.fromkeys(_ROUNDINGS, _when_real(lambda y, x: Switches(x, y))),
    **dict.fromkeys([ops.log, ops.log2, ops.log10, ops.sqrt, ops.rsqrt, ops.pow], _cut),
    **dict.fromkeys([ops.floor_divide, ops.remainder], lambda _, a, b: Switches(a / b, a // b)),
    ops.fmod: lambda y, a, b: Switches(a / b, pb.round((a - y) / b)),
    ops.cast: lambda y, x, dtype: Switches(x, y) if is_integer(dtype) else None,
    ops.copysign: lambda _, a, b: Switches(b, pb.signbit(b)),
    ops.atan2: lambda y, a, b: _cut(y, pb.complex(*pb.broadcast_arrays(b, a))),
    ops.argmax: functools.partial(_leader, pb.max),
    ops.argmin: functools.partial(_leader, pb.min),
    ops.searchsorted: _nearest_entry,
    ops.argsort: _unknown,
}
_KINKS: dict[object, Rule] = {
    **dict.fromkeys([ops.maximum, ops.minimum], lambda _, a, b: Switches(a - b, a < b)),
    ops.abs: _when_real(lambda _, x: Switches(x, x < 0)),
    ops.max: functools.partial(_leader, pb.max),
    ops.min: functools.partial(_leader, pb.min),
}


def _joined(parts: Sequence[Switches]) -> Switches:
    flat = [[x.astype(pb.float64).reshape(-1) for x in pb.broadcast_arrays(*part)] for part in parts]
    return Switches(*(pb.concat([pb.zeros(0), *(pair[i] for pair in flat)]) for i in range(2)))


def _only_if(wanted: Tensor, found: Switches) -> Switches:
    return found._replace(sides=pb.where(wanted, found.sides, math.nan))


def _of_cond(kinks: Tensor, predicate: Tensor, *operands: Tensor, branches: Sequence[pb.Program]) -> Switches:
    def in_branch(taken: Tensor, branch: pb.Program) -> Switches:
        find = functools.partial(switches, branch)
        absent = pb.full(pb.make_program(find, kinks, *operands).output_specs[0].shape, math.nan)
        return pb.cond(taken, lambda: find(kinks, *operands), lambda: Switches(absent, absent))  # type: ignore[no-any-return]

    return _joined([*map(in_branch, (~pb.any(predicate), pb.any(predicate)), branches)])


def _of_scan(
    kinks: Tensor, *operands: Tensor, body: pb.Program, consts: int, carries: int, **loop: Any
) -> Any:
    def step(carry: list[Tensor], xs: Sequence[Tensor]) -> tuple[list[Tensor], Switches]:
        inputs = *operands[:consts], *carry, *xs
        return body.evaluate(*inputs)[:carries], switches(body, kinks, *inputs)

    return pb.scan(step, list(operands[consts : consts + carries]), operands[consts + carries :], **loop)[1]


def _only_selects(program: pb.Program, test: Equation) -> bool:
    """Whether a comparison only chooses between its own operands, as in `relu`. That spares a search."""

    def names(atoms: Sequence[object]) -> set[object]:
        return {atom.key if isinstance(atom, Literal) else atom for atom in atoms}

    readers = (equation for equation in program.equations if test.outputs[0] in equation.inputs)
    return test.outputs[0] not in program.outputs and all(
        reader.op is ops.where and names(reader.inputs[1:]) == names(test.inputs) for reader in readers
    )


def _felt(program: pb.Program) -> set[object]:
    """The values that reach a result other than through `stop_gradient`, as the steps of a solver do not."""
    felt: set[object] = {*program.outputs}
    for equation in reversed(program.equations):
        if equation.op is not ops.stop_gradient and not felt.isdisjoint(equation.outputs):
            felt.update(equation.inputs)
    return felt


def switches(program: pb.Program, kinks: Tensor, *inputs: Tensor) -> Switches:
    """As two vectors. Where only a derivative can jump, they count if `kinks` is true.

    So do those within a function that has a custom rule, since the rule says what its derivative is.
    """
    found: list[Switches | None] = []
    felt = _felt(program)

    def apply(equation: Equation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        op, params = equation.op, equation.params
        results: Sequence[Tensor] = op.unpack(op(*operands, **params))
        if felt.isdisjoint(equation.outputs):
            return results
        if op is ops.cond:
            found.append(_of_cond(kinks, *operands, **params))
        elif op is ops.scan:
            found.append(_of_scan(kinks, *operands, **params))
        elif op is ops.while_loop:
            found.extend(map(_unknown, results))
        elif isinstance(op, HigherOrderPrimitive) and (op.transparent or op is ops.checkpoint):
            inner = switches(op.programs(params)[0], kinks, *operands)
            found.append(_only_if(kinks, inner) if op.opaque else inner)
        elif (rule := _JUMPS.get(op) or _KINKS.get(op)) and is_inexact(operands[0].dtype) and results[0].size:
            own = rule(*results, *operands, **params)
            is_kink = op in _KINKS or (op in _COMPARISONS and _only_selects(program, equation))
            found.append(_only_if(kinks, own) if own and is_kink else own)
        return results

    program.evaluate(*inputs, apply=apply)
    return _joined([part for part in found if part])
