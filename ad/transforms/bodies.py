"""What the loops and `cond` do alike with the programs that they hold."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from pullback.arrays.numbers import checked_if, may_be_large
from pullback.arrays.promotion import common_dtype, fitted
from pullback.core.dtypes import bool_
from pullback.core.failure import Failure
from pullback.core.primitive import Params
from pullback.core.program import Atom, Literal, Program, Var
from pullback.core.pytrees import PyTree, Structure
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError
from pullback.ops import views
from pullback.ops.higher_order import (
    HigherOrderPrimitive,
    StagedFunction,
    stage_function,
    without_effects,
)
from pullback.transforms import boundary
from pullback.transforms.linear import Tangents
from pullback.transforms.masks import Mask, cut, partition, present
from pullback.transforms.programs import jvp_program


def rewired(
    program: Program, inputs: Sequence[Var] | None = None, outputs: Sequence[Atom] | None = None
) -> Program:
    inputs, outputs = (
        program.inputs if inputs is None else inputs,
        program.outputs if outputs is None else outputs,
    )
    return Program(inputs, program.constants, program.equations, outputs)


def sharing(*staged: StagedFunction) -> tuple[list[Program], list[Tensor]]:
    """The programs, changed so that each takes all that any of them captured; and those tensors."""
    everything = {id(x): x for _, captured in staged for x in captured}
    programs = []
    for program, captured in staged:
        own = {id(x): var for x, var in zip(captured, program.inputs)}
        first = [own.get(key) or Var(x.spec) for key, x in everything.items()]
        programs.append(rewired(program, [*first, *program.inputs[len(captured) :]]))
    return programs, list(everything.values())


def settled(mask: Mask, carry: slice, reached: Callable[[Mask], Sequence[bool]]) -> Mask:
    """`mask` over a body's inputs, grown until it has every carry that `reached(mask)` marks."""
    while True:
        grown = tuple(a or b for a, b in zip(mask[carry], reached(mask)))
        if grown == mask[carry]:
            return mask
        mask = (*mask[: carry.start], *grown, *mask[carry.stop :])


def side_by_side(mask: Mask, *counts: int) -> list[int]:
    """The order that takes values followed by their `mask`ed tangents to each group followed by its own."""
    tangents = itertools.count(len(mask))
    groups = cut(range(len(mask)), *counts)
    return [i for group in groups for i in (*group, *(next(tangents) for j in group if mask[j]))]


def pushed_body(
    body: Program, operands: Sequence[Tensor], tangents: Sequence[Tensor | None], consts: int, carries: int
) -> tuple[Program, list[Tensor], Mask, Mask]:
    """The jvp of a loop's body and its operands, in `side_by_side` order; and the masks of both ends."""
    carry = slice(consts, consts + carries)
    active = settled(present(tangents), carry, lambda mask: jvp_program(body, mask)[1])
    pushed, live = jvp_program(body, active, active[carry] + (False,) * (len(body.outputs) - carries))
    values = [
        *operands,
        *(boundary.or_zeros(t, x.spec) for x, t in partition([*zip(operands, tangents)], active).marked),
    ]
    order = side_by_side(active, consts, carries)
    outputs = [pushed.outputs[i] for i in side_by_side(live, carries)]
    return (
        rewired(pushed, [pushed.inputs[i] for i in order], outputs),
        [values[i] for i in order],
        active,
        live,
    )


def transposed(
    op: HigherOrderPrimitive, cotangents: Tangents, operands: Sequence[Spec | Tensor], params: Params
) -> Tangents:
    """The adjoint of an op that is linear in the operands given as specs: its vjp, at any point."""
    assert op.vjp_rule
    params = op.with_programs(params, without_effects)
    at = (views.zeros(x) if isinstance(x, Spec) else x for x in operands)
    pulled: Tangents = op.vjp_rule(tuple(isinstance(x, Spec) for x in operands), *at, **params)[1](cotangents)
    return pulled


def with_an_output(program: Program) -> Program:
    """The program, with a dummy output if it has none. It may be run for its effects alone."""
    if program.outputs:
        return program
    dummy = views.literal(False, bool_)
    return rewired(program, outputs=[Literal(dummy.data, dummy.spec)])


def as_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ArgumentError(f"{name} must be a Python int of at least {least}, or None; got {value!r}")
    return int(value)


def integer_root(value: int, degree: int) -> int:
    """The least positive integer whose power of this `degree` is at least `value`."""
    root = max(int(value ** (1 / degree)), 1)
    return root if root**degree >= value else root + 1


def batch_size(operands: Sequence[Tensor], batched: Mask) -> int:
    return operands[batched.index(True)].shape[0]


def with_batch(operands: Sequence[Tensor], had: Mask, has: Mask, size: int) -> list[Tensor]:
    """The operands, with a batch axis given to those that now need one."""
    return [views.broadcast(x, shape=(size, *x.shape)) if b > a else x for x, a, b in zip(operands, had, has)]


def check_conforms(what: str, x: Tensor, spec: Spec) -> None:
    """Raise unless `x` has `spec`, or stands for a Python number of a kind that the dtype can hold."""
    adapts = (
        x.weak and x.shape == spec.shape and common_dtype([x, views.literal(0, spec.dtype)]) is spec.dtype
    )
    if x.spec is not spec and not adapts:
        error = boundary.MismatchError if x.shape != spec.shape else DTypeError
        raise error(f"{what} must be {spec}; got {x.spec}. Broadcast one of them, or convert it with astype")


def conformed(what: str, x: Tensor, spec: Spec) -> Tensor:
    check_conforms(what, x, spec)
    return fitted(what, x, spec.dtype)


class Carry(NamedTuple):
    """A loop's first carry."""

    leaves: list[Tensor]
    structure: Structure
    large: Mask  # the Python ints that may come near the ends of int64

    def holding(self, values: Sequence[Tensor]) -> PyTree:
        """The carry at another step."""
        numbers = (y.weakened(x.weak) for x, y in zip(self.leaves, values))
        return boundary.unflatten(self.structure, [*map(checked_if, self.large, numbers)])


def stage_step(
    name: str, step: Callable[..., tuple[PyTree, list[Tensor]]], init: PyTree, rows: Sequence[Spec] = ()
) -> tuple[StagedFunction, Carry]:
    """Stage `step(carry, *rows) -> (carry, extras)`.

    A carry that starts as a Python number takes the dtype that the step gives it, as in JAX.
    """
    start, structure = boundary.flatten(name, init)
    ends: list[Tensor] = []
    returned, large = structure, tuple(x.weak and may_be_large(x) for x in start)

    def flat(given: Structure, *values: Tensor) -> list[Tensor]:
        nonlocal returned
        carry, extras = step(given.unflatten(map(checked_if, large, values)), *values[len(start) :])
        ends[:], returned = boundary.flatten(name, carry)
        if returned != structure:
            raise boundary.MismatchError(
                f"{name}: the new carry must have the structure {structure}; got {returned}"
            )
        if any(map(_promotes, start, ends)):
            return []
        return [conformed(f"{name}: each new carry", y, x.spec) for x, y in zip(start, ends)] + extras

    while True:
        staged = stage_function(functools.partial(flat, structure), [*start, *rows])
        known, large = large, tuple(was or (y.weak and may_be_large(y)) for was, y in zip(large, ends))
        if large == known and not any(map(_promotes, start, ends)):
            break
        start = [_promoted(name, x, y) if _promotes(x, y) else x for x, y in zip(start, ends)]
    if key_orders(returned) != key_orders(structure):
        later = stage_function(functools.partial(flat, returned), [*start, *rows])
        if repr(later.program) != repr(staged.program):
            message = (
                f"{name}: the step depends on the order of a dict's keys, and returns them in another; but "
                "every step gets the order of the first carry. Use one order, or index by key"
            )
            Failure(UserWarning, message).report(0)
    return staged, Carry(start, structure, large)


def key_orders(structure: Structure) -> list[tuple[Hashable, ...]]:
    return boundary.flatten_with_key_orders(structure.unflatten(range(structure.num_leaves)))[2]


def _promotes(x: Tensor, y: Tensor) -> bool:
    return x.weak and (not y.weak or common_dtype([x, y]) is not x.dtype)


def _promoted(name: str, x: Tensor, y: Tensor) -> Tensor:
    return fitted(f"{name}: the first carry", x, common_dtype([x, y])).weakened(y.weak)
