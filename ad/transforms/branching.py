"""`cond`, `while_loop` and `fori_loop`: control flow that depends on values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pullback.tree as tree
from pullback.arrays.promotion import common_dtype
from pullback.core.devices import following
from pullback.core.dtypes import bool_, int64
from pullback.core.primitive import Unbatched
from pullback.core.program import Program, Var
from pullback.core.spec import Spec
from pullback.core.staging import stage
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import DTypeError, MissingRuleError
from pullback.ops import scalar, views
from pullback.ops.control import cond_op, while_op
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard_op
from pullback.ops.reduce import reduce_max, reduce_min, reduce_sum
from pullback.transforms import bodies, boundary
from pullback.transforms.bodies import cut
from pullback.transforms.linear import Tangents
from pullback.transforms.programs import Mask, batch_program, chosen, jvp_program, spread
from pullback.transforms.reverse import vjp_flat
from pullback.transforms.scan import scan

Flat = Callable[..., Sequence[Tensor]]
Branches = tuple[Program, ...]  # for false, and for true


def _choose(predicate: Tensor, *branches: Flat) -> list[Tensor]:
    programs, captured = bodies.sharing(*(stage(branch, ()) for branch in branches))
    if not isinstance(predicate, Tracer):
        return programs[bool(predicate)].evaluate(*captured)
    return bodies.bind(cond_op, [predicate, *captured], branches=tuple(programs))


def _repeat(test: bodies.Staged, body: bodies.Staged, init: Sequence[Tensor]) -> list[Tensor]:
    (test_program, body_program), captured = bodies.sharing(test, body)
    with following(captured):
        return bodies.bind(while_op, [*captured, *init], test=test_program, body=body_program)


# Lanes: under vmap, the examples whose predicate is false still compute.


def _select(lanes: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return scalar.where(views.pad_rank(lanes, a.ndim - 1), a, b)


def _any(lanes: Tensor) -> Tensor:
    return reduce_max(lanes, axes=(0,), keepdims=False)


def _harmless(program: Program) -> bool:
    """Whether, on any values, it raises nothing, ends, and turns zero cotangents into zeros."""
    ops = {equation.op for equation in program.equations}
    return guard_op not in ops and all(isinstance(op, Elementwise | views.Generated) for op in ops)


def _on_lanes(program: Program, lanes: Tensor, batched: Mask, *operands: Tensor) -> list[Tensor]:
    """Map a program. Inactive lanes get the values of the first active one, so they cannot fail alone."""
    size = lanes.shape[0]
    mapped, _ = batch_program(program, batched, size, (True,) * len(program.outputs))
    if _harmless(program):
        return mapped.evaluate(*operands)
    index = views.iota(size=size)
    first = index == reduce_min(
        scalar.where(lanes, index, views.literal(size, int64)), axes=(0,), keepdims=True
    )

    def sheltered(x: Tensor) -> Tensor:
        alone = _select(first, scalar.stop_gradient(x), views.literal(0, x.dtype))
        reduce = reduce_max if x.dtype is bool_ else reduce_sum
        return _select(lanes, x, reduce(alone, axes=(0,), keepdims=True))

    return mapped.evaluate(*(sheltered(x) if b else x for x, b in zip(operands, batched)))


def _blank(program: Program, size: int) -> list[Tensor]:
    return [views.zeros(y.with_shape((size, *y.shape))) for y in program.output_specs]


def _marked(results: Sequence[Tensor], has: Sequence[bool]) -> list[Tensor | Unbatched]:
    return [y if b else Unbatched(y) for y, b in zip(results, has)]


# cond


def _joined(
    transform: Callable[..., tuple[Program, Mask]], branches: Branches, *args: Any
) -> tuple[Branches, Mask]:
    """The branches transformed, each giving whatever either does."""
    mask = tuple(map(any, zip(*(transform(branch, *args)[1] for branch in branches))))
    return tuple(transform(branch, *args, mask)[0] for branch in branches), mask


@cond_op.def_joint_jvp
def _cond_jvp(tangents: Tangents, *operands: Tensor, branches: Branches) -> tuple[Sequence[Tensor], Tangents]:
    pushed, live = _joined(jvp_program, branches, tuple(t is not None for t in tangents[1:]))
    results = bodies.bind(cond_op, [*operands, *(t for t in tangents if t is not None)], branches=pushed)
    return results[: len(live)], spread(results[len(live) :], live)


@cond_op.def_vjp
def _cond_vjp(
    active: Mask, predicate: Tensor, *operands: Tensor, branches: Branches
) -> tuple[Sequence[Tensor], Callable[[Tangents], Tangents]]:
    """The backward branch computes the forward one again, so the two need share no residuals."""

    def back(branch: Program, cotangents: Tangents) -> list[Tensor]:
        pulled = vjp_flat(branch.evaluate, operands, active[1:])[1].pull(cotangents)
        return [boundary.or_zeros(ct, x.spec) for ct, x in chosen([*zip(pulled, operands)], active[1:])]

    def pull(cotangents: Tangents) -> Tangents:
        with following([*operands, *cotangents]):
            return spread(
                _choose(predicate, *(functools.partial(back, b, cotangents) for b in branches)), active
            )

    return bodies.bind(cond_op, [predicate, *operands], branches=branches), pull


@cond_op.def_transpose()
def _cond_transpose(cotangents: Tangents, *operands: Spec | Tensor, branches: Branches) -> Tangents:
    for branch in branches:
        bodies.require_linear(branch, tuple(isinstance(x, Spec) for x in operands[1:]))
    return bodies.transposed(cond_op, cotangents, operands, {"branches": branches})


@cond_op.def_batch
def _cond_batch(batched: Mask, *operands: Tensor, branches: Branches) -> Sequence[Tensor | Unbatched]:
    size, predicate = chosen(operands, batched)[0].shape[0], operands[0]
    if not batched[0]:
        mapped, has = _joined(batch_program, branches, batched[1:], size)
        return _marked(bodies.bind(cond_op, operands, branches=mapped), has)
    if not size:
        return _blank(branches[0], size)

    def side(branch: Program, lanes: Tensor) -> list[Tensor]:
        run = functools.partial(_on_lanes, branch, lanes, batched[1:], *operands[1:])
        return run() if _harmless(branch) else _choose(_any(lanes), lambda: _blank(branch, size), run)

    with following(operands):
        false, true = side(branches[0], ~predicate), side(branches[1], predicate)
    return [_select(predicate, a, b) for a, b in zip(true, false)]


def _predicate(name: str, value: Any, kinds: str) -> Tensor:
    x = boundary.as_tensor(name, value)
    if x.ndim or x.dtype.kind not in kinds:
        raise DTypeError(f"{name} must be a boolean scalar; got {x.spec}. Reduce it with pb.any or pb.all")
    return x.astype(bool_)


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true, and else `false_fun(*operands)`.

    Both are staged, and must return the same structure, shapes and dtypes. Only the chosen one runs.
    """
    with following([pred, *tree.leaves(operands)]):
        predicate = _predicate("cond: pred", pred, "biuf")
        args = tree.map(functools.partial(boundary.as_tensor, "cond"), operands)
        returned: list[tuple[list[Tensor], Any]] = []

        def flat(branch: Callable[..., Any]) -> list[Tensor]:
            returned.append(boundary.flatten("cond", branch(*args)))
            return returned[-1][0]

        staged = [stage(functools.partial(flat, branch), ()) for branch in (false_fun, true_fun)]
        (false, structure), (true, other) = returned
        if structure != other:
            raise bodies.MismatchError(
                f"cond: the branches must return one structure; got {other} and {structure}"
            )
        specs = [a.spec.with_dtype(common_dtype([a, b])) for a, b in zip(true, false)]

        def agreed(program: Program, captured: list[Tensor], likes: list[Tensor]) -> list[Tensor]:
            ys = (y.weakened() if x.weak else y for y, x in zip(program.evaluate(*captured), likes))
            return [bodies.conformed("cond: the result of each branch", y, s) for y, s in zip(ys, specs)]

        with following(staged[0][1] + staged[1][1]):
            branches = (functools.partial(agreed, *one, likes) for one, likes in zip(staged, (false, true)))
            ys = _choose(predicate, *branches) if specs else []
            weak = (a.weak and b.weak for a, b in zip(true, false))
            return boundary.unflatten(structure, [y.weakened() if w else y for y, w in zip(ys, weak)])


# while_loop


@while_op.def_joint_jvp
def _while_jvp(
    tangents: Tangents, *operands: Tensor, test: Program, body: Program
) -> tuple[Sequence[Tensor], Tangents]:
    carries = len(body.outputs)
    consts = len(operands) - carries
    pushed, values, active, live = bodies.pushed_body(body, operands, tangents, consts, carries)
    inputs = [*test.inputs, *map(Var, chosen(test.input_specs, active))]
    test = bodies.rewired(test, [inputs[i] for i in bodies.side_by_side(active, consts)])
    ys, ts = cut(bodies.bind(while_op, values, test=test, body=pushed), carries)
    return ys, spread(ts, live)


@while_op.def_vjp
def _while_vjp(active: Mask, *operands: Tensor, test: Program, body: Program) -> tuple[Sequence[Tensor], Any]:
    carry = slice(len(operands) - len(body.outputs), len(operands))

    def pull(cotangents: Tangents) -> Tangents:
        live = bodies.settled(tuple(active), carry, lambda mask: jvp_program(body, mask)[1])[carry]
        if all(ct is None for ct in chosen(cotangents, live)):
            return [None] * len(operands)
        raise MissingRuleError(
            "while_loop has no reverse-mode derivative, since its number of steps is not known in advance "
            "(nor has fori_loop with traced bounds); use scan, fixed_point or forward mode"
        )

    return bodies.bind(while_op, operands, test=test, body=body), pull


@while_op.def_batch
def _while_batch(
    batched: Mask, *operands: Tensor, test: Program, body: Program
) -> Sequence[Tensor | Unbatched]:
    size, consts = chosen(operands, batched)[0].shape[0], len(operands) - len(body.outputs)
    mask = bodies.settled(
        batched, slice(consts, len(operands)), lambda mask: batch_program(body, mask, size)[1]
    )
    mapped_test, (varies,) = batch_program(test, mask, size)
    if not varies:
        mapped, has = batch_program(body, mask, size, mask[consts:])
        values = bodies.with_batch(operands, batched, mask, size)
        return _marked(bodies.bind(while_op, values, test=mapped_test, body=mapped), has)
    if not size:
        return _blank(body, size)
    mask = mask[:consts] + (True,) * len(body.outputs)
    mapped_test, _ = batch_program(test, mask, size)

    def step(lanes: Tensor, *carry: Tensor) -> list[Tensor]:
        moved = _on_lanes(body, lanes, mask, *fixed, *carry)
        after = [_select(lanes, new, old) for new, old in zip(moved, carry)]
        return [*mapped_test.evaluate(*fixed, *after), *after]

    with following(operands):
        fixed, init = cut(bodies.with_batch(operands, batched, mask, size), consts)
        init = [*mapped_test.evaluate(*fixed, *init), *init]
        specs = [x.spec for x in init]
        return _repeat(stage(lambda lanes, *_: [_any(lanes)], specs), stage(step, specs), init)[1:]


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Starting from `init_val`, repeat `carry = body_fun(carry)` while `cond_fun(carry)` is true.

    It has forward-mode derivatives only. For reverse mode, use `scan` or `fixed_point`.
    """
    with following(tree.leaves(init_val)):
        body, start, structure = bodies.stage_step("while_loop", lambda x: (body_fun(x), []), init_val)

        def test(*carry: Tensor) -> list[Tensor]:
            return [
                _predicate("while_loop: what cond_fun returns", cond_fun(structure.unflatten(carry)), "b")
            ]

        return bodies.final_carry(structure, start, _repeat(stage(test, start), body, start) if start else [])


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Tensor, Any], Any], init_val: Any) -> Any:
    """Starting from `init_val`, do `carry = body_fun(i, carry)` for each `i` in `range(lower, upper)`.

    With known bounds this is a `scan`. With traced ones it is a `while_loop`, and has no reverse mode.
    """
    with following(tree.leaves((init_val, lower, upper))):
        first, stop = (boundary.as_tensor("fori_loop", bound) for bound in (lower, upper))
        if any(x.ndim or x.dtype.kind not in "iu" for x in (first, stop)):
            raise DTypeError(
                f"fori_loop: the bounds must be integer scalars; got {first.spec} and {stop.spec}"
            )
        first = first if stop.weak else first.astype(common_dtype([first, stop]))

        def step(state: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
            return state[0] + 1, body_fun(*state)

        if isinstance(first, Tracer) or isinstance(stop, Tracer):
            return while_loop(lambda state: state[0] < stop, step, (first, init_val))[1]
        length = max(int(stop) - int(first), 0)
        return scan(lambda state, _: (step(state), None), (first, init_val), length=length)[0][1]
