"""`while_loop` and `fori_loop`: loops whose length may depend on values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pullback.tree as tree
from pullback.arrays.promotion import ArrayLike, common_dtype
from pullback.core.devices import following
from pullback.core.dtypes import int64, is_integer
from pullback.core.failure import Failure, user_line
from pullback.core.primitive import Unbatched
from pullback.core.program import Program, Var
from pullback.core.pytrees import PyTree
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import ConvergenceError, DTypeError, MissingRuleError
from pullback.ops import views
from pullback.ops.control import Origin, while_op
from pullback.ops.guard import guard
from pullback.ops.higher_order import Flat, StagedFunction, stage_function
from pullback.ops.lanes import any_active, select
from pullback.transforms import bodies, boundary
from pullback.transforms.batching import one_by_one
from pullback.transforms.branching import as_predicate, choose
from pullback.transforms.lanes import blank, on_lanes
from pullback.transforms.linear import Pull, Tangents
from pullback.transforms.masks import Mask, cut, merge, partition
from pullback.transforms.programs import batch_program, jvp_program, transpose_program, unbatched_unless
from pullback.transforms.reverse import vjp_flat
from pullback.transforms.scan import scan

# Reverse mode of a bounded loop nests scans. Each level keeps this many carries at most, and takes as many
# idle steps after the loop has ended; and each costs one more forward pass.
_RADIX = 32
_FIRST_PHASE = [16, 16]  # enough steps to outweigh the idle ones of the second
_FLAT = 8  # steps, up to which one level keeps about as few carries as two would


def _repeat(
    test: StagedFunction, body: StagedFunction, init: Sequence[Tensor], origin: Origin
) -> Sequence[Tensor]:
    (test_program, body_program), captured = bodies.sharing(test, body)
    with following(captured):
        return while_op(*captured, *init, test=test_program, body=body_program, origin=origin)


@while_op.def_joint_jvp
def _while_jvp(
    tangents: Tangents, *operands: Tensor, test: Program, body: Program, origin: Origin
) -> tuple[Sequence[Tensor], Tangents]:
    carries = len(body.outputs)
    consts = len(operands) - carries
    pushed, values, active, live = bodies.pushed_body(body, operands, tangents, consts, carries)
    inputs = [*test.inputs, *map(Var, partition(test.input_specs, active).marked)]
    test = bodies.rewired(test, [inputs[i] for i in bodies.side_by_side(active, consts)])
    ys, ts = cut(while_op(*values, test=test, body=pushed, origin=origin), carries)
    return ys, merge(ts, live)


def _reached(body: Program, active: Mask) -> Mask:
    """The operands that carry a derivative at some step, if the `active` ones do at the first."""
    carry = slice(len(body.inputs) - len(body.outputs), len(body.inputs))
    return bodies.settled(active, carry, lambda mask: jvp_program(body, mask)[1])


def _unbounded(origin: Origin) -> MissingRuleError:
    return MissingRuleError(
        f"{origin.line}: while_loop has no reverse-mode derivative without max_steps (nor has fori_loop with "
        "traced bounds); pass while_loop(..., max_steps=n), or use scan, fixed_point or forward mode. If the "
        "loop solves a linear system, as in a derivative rule, wrap it in custom_linear_solve"
    )


@while_op.def_vjp
def _while_vjp(
    active: Mask, *operands: Tensor, test: Program, body: Program, origin: Origin
) -> tuple[Sequence[Tensor], Pull]:
    if origin.max_steps is not None:
        results, recording = vjp_flat(
            functools.partial(_in_phases, test, body, origin.max_steps), operands, active
        )
        return results, recording.pull

    def pull(cotangents: Tangents) -> Tangents:
        if any(
            ct is not None and live
            for ct, live in zip(cotangents, _reached(body, active)[-len(cotangents) :])
        ):
            raise _unbounded(origin)
        return [None] * len(operands)

    return while_op(*operands, test=test, body=body, origin=origin), pull


def _phases(steps: int) -> list[list[int]]:
    """The lengths of nested scans that run one after another, and take at least `steps` steps in all.

    Most loops end long before a large bound, so a first phase spares them its many levels.
    """
    if steps <= _FLAT:
        return [[steps]]
    if steps <= _RADIX**2:
        radix = bodies.integer_root(steps, 2)
        return [[-(-steps // radix), radix]]
    inner = [_RADIX, _RADIX]
    while math.prod(inner) * _RADIX < steps:
        inner.append(_RADIX)
    return [_FIRST_PHASE, [-(-steps // math.prod(inner)), *inner]]


def _in_phases(test: Program, body: Program, steps: int, *operands: Tensor) -> Sequence[Tensor]:
    fixed, carry = cut(operands, len(operands) - len(body.outputs))
    for lengths in _phases(steps):
        carry = _as_scans(test, body, lengths, *fixed, *carry)
    return carry


def _as_scans(test: Program, body: Program, lengths: Sequence[int], *operands: Tensor) -> Sequence[Tensor]:
    """The loop as nested scans, each of whose steps is skipped once the test fails.

    The backward pass of `cond` runs its branch again, so every level keeps only its own carries.
    """
    if not lengths:
        return body.evaluate(*operands)
    fixed, init = cut(operands, len(operands) - len(body.outputs))

    def step(carry: list[Tensor], _: None) -> tuple[list[Tensor], None]:
        (goes_on,) = test.evaluate(*fixed, *carry)
        return [
            *choose(goes_on, lambda: carry, lambda: _as_scans(test, body, lengths[1:], *fixed, *carry))
        ], None

    with following(operands):
        return scan(step, [x.weakened(False) for x in init], length=lengths[0])[0]  # type: ignore[no-any-return]


@while_op.def_transpose()
def _while_transpose(cotangents: Tangents, *operands: Spec | Tensor, **params: Any) -> Tangents:
    body, origin = params["body"], params["origin"]
    if origin.max_steps is None:
        raise _unbounded(origin)
    transpose_program(
        body, _reached(body, tuple(isinstance(x, Spec) for x in operands))
    )  # raises if nonlinear
    return bodies.transposed(while_op, cotangents, operands, params)


@while_op.def_batch
def _while_batch(
    batched: Mask, *operands: Tensor, test: Program, body: Program, origin: Origin
) -> Sequence[Tensor | Unbatched]:
    size, consts = bodies.batch_size(operands, batched), len(operands) - len(body.outputs)
    mask = bodies.settled(
        batched, slice(consts, len(operands)), lambda mask: batch_program(body, mask, size)[1]
    )
    mapped_test, (varies,) = batch_program(test, mask, size)
    if not varies:
        mapped, has = batch_program(body, mask, size, mask[consts:])
        values = bodies.with_batch(operands, batched, mask, size)
        return unbatched_unless(while_op(*values, test=mapped_test, body=mapped, origin=origin), has)
    if not size:
        return blank(body, size)
    if test.has_effects or body.has_effects:  # an inactive example must have none
        return one_by_one(while_op, batched, operands, {"test": test, "body": body, "origin": origin})
    mask = mask[:consts] + (True,) * len(body.outputs)
    mapped_test, _ = batch_program(test, mask, size)

    def advanced(lanes: Tensor, carry: Sequence[Tensor]) -> list[Tensor]:
        moved = on_lanes(body, lanes, mask, *fixed, *carry)
        return [select(lanes, new, old) for new, old in zip(moved, carry)]

    def step(lanes: Tensor, *carry: Tensor) -> list[Tensor]:
        after = advanced(lanes, carry)
        return [*mapped_test.evaluate(*fixed, *after), *after]

    def goes_on(*carry: Tensor) -> list[Tensor]:
        return mapped_test.evaluate(*fixed, *carry)

    def nested_step(*carry: Tensor) -> list[Tensor]:
        return advanced(any_active(goes_on(*carry)[0], kept=1), carry)

    with following(operands):
        fixed, init = cut(bodies.with_batch(operands, batched, mask, size), consts)
        if test.output_specs[0].ndim:  # an inner map has made its lanes a carry already
            return _repeat(stage_function(goes_on, init), stage_function(nested_step, init), init, origin)
        init = [*mapped_test.evaluate(*fixed, *init), *init]
        specs = [x.spec for x in init]
        return _repeat(
            stage_function(lambda lanes, *_: [lanes], specs), stage_function(step, specs), init, origin
        )[1:]


def _bounded(test: Flat, body: StagedFunction, init: Sequence[Tensor], origin: Origin) -> list[Tensor]:
    """The loop, with a count of its steps. It fails if the test still holds after the last one allowed."""

    def step(count: Tensor, _: Tensor, *carry: Tensor) -> list[Tensor]:
        after = body.program.evaluate(*body.captured, *carry)
        return [count + 1, *test(*after), *after]

    def goes_on(count: Tensor, running: Tensor, *_: Tensor) -> list[Tensor]:
        return [running & (count < origin.max_steps)]

    start = [views.literal(0, int64), *test(*init), *init]
    specs = [x.spec for x in start]
    _, running, *ends = _repeat(stage_function(goes_on, specs), stage_function(step, specs), start, origin)
    message = (
        f"{origin.line}: while_loop: cond_fun is still true after max_steps={origin.max_steps} steps; raise "
        "max_steps, or loosen the test"
    )
    return [guard(x, running, Failure(ConvergenceError, message)) for x in ends]


def _run(
    test: StagedFunction, body: StagedFunction, init: Sequence[Tensor], origin: Origin
) -> Sequence[Tensor]:
    """The last carry. An array that is passed on as it is becomes a constant, which no step copies."""
    carry = body.program.inputs[len(body.captured) :]
    moves = [var is not atom or not var.spec.ndim for var, atom in zip(carry, body.program.outputs)]
    if any(moves) and not all(moves):
        moving, constant = partition(init, moves)

        def on_moving(staged: StagedFunction, *values: Tensor) -> list[Tensor]:
            return staged.program.evaluate(*staged.captured, *merge(values, moves, constant))

        narrow_test = stage_function(functools.partial(on_moving, test), moving)
        narrow_body = stage_function(
            lambda *values: partition(on_moving(body, *values), moves).marked, moving
        )
        return merge(_run(narrow_test, narrow_body, moving, origin), moves, constant)
    if origin.max_steps is None:
        return _repeat(test, body, init, origin)
    return _bounded(functools.partial(test.program.evaluate, *test.captured), body, init, origin)


def while_loop(
    cond_fun: Callable[[PyTree], ArrayLike],
    body_fun: Callable[[PyTree], PyTree],
    init_val: PyTree,
    *,
    max_steps: int | None = None,
) -> PyTree:
    """Starting from `init_val`, repeat `carry = body_fun(carry)` while `cond_fun(carry)` is true.

    Reverse mode needs `max_steps`. Its time follows the steps taken, and its memory grows as the logarithm
    of `max_steps`. A loop that needs more steps raises `ConvergenceError`.
    """
    limit = None if max_steps is None else bodies.as_count("while_loop: max_steps", max_steps, least=0)
    origin = Origin(user_line(), limit)
    with following(tree.leaves(init_val)):
        body, first = bodies.stage_step("while_loop", lambda x: (body_fun(x), []), init_val)
        if not (start := first.leaves):
            return init_val

        def goes_on(*carry: Tensor) -> list[Tensor]:
            return [as_predicate("while_loop: what cond_fun returns", cond_fun(first.holding(carry)))]

        test = stage_function(goes_on, start)
        with following([*start, *test.captured, *body.captured]):
            return first.holding(_run(test, body, start, origin))


def fori_loop(
    lower: ArrayLike, upper: ArrayLike, body_fun: Callable[[Tensor, PyTree], PyTree], init_val: PyTree
) -> PyTree:
    """Starting from `init_val`, do `carry = body_fun(i, carry)` for each `i` in `range(lower, upper)`.

    With known bounds this is a `scan`. With traced ones it is a `while_loop`, and has no reverse mode.
    """
    with following(tree.leaves((init_val, lower, upper))):
        first, stop = (boundary.as_tensor("fori_loop", bound) for bound in (lower, upper))
        if any(x.ndim or not is_integer(x.dtype) for x in (first, stop)):
            raise DTypeError(
                f"fori_loop: the bounds must be integer scalars; got {first.spec} and {stop.spec}"
            )
        known = not isinstance(first, Tracer) and not isinstance(stop, Tracer)
        length = max(int(stop) - int(first), 0) if known else None
        first = _first_index(first, stop)

        def step(state: tuple[Tensor, PyTree]) -> tuple[Tensor, PyTree]:
            return state[0] + 1, body_fun(*state)

        if length is None:
            stop = stop.astype(first.dtype)
            return while_loop(lambda state: state[0] < stop, step, (first, init_val))[1]
        return scan(lambda state, _: (step(state), None), (first, init_val), length=length)[0][1]


def _first_index(first: Tensor, stop: Tensor) -> Tensor:
    """`first`, in the dtype of the bounds if every index surely fits that, and else as a Python int."""
    dtype = common_dtype([first, stop])
    if not is_integer(dtype):  # int64 beside uint64
        return first.astype(int64)
    limits = np.iinfo(dtype)
    for bound in (first, stop):
        if bound.weak and (isinstance(bound, Tracer) or not limits.min <= int(bound) <= limits.max):
            return first.astype(int64).weakened(dtype is not int64 or first.weak)
    return first if first.weak and stop.weak else first.astype(dtype).weakened(False)
