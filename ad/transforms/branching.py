"""`cond` and `switch`: branches that depend on values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pullback.tree as tree
from pullback.arrays.numbers import checked_if, may_be_large
from pullback.arrays.promotion import common_dtype
from pullback.core.devices import following
from pullback.core.dtypes import bool_, is_complex, is_integer
from pullback.core.failure import Failure
from pullback.core.primitive import Unbatched
from pullback.core.program import Program
from pullback.core.pytrees import Structure
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import ArgumentError, DTypeError, MissingRuleError
from pullback.ops import views
from pullback.ops.control import cond_op
from pullback.ops.higher_order import Flat, StagedFunction, closed_program, stage_function, without_effects
from pullback.ops.lanes import any_active, select
from pullback.transforms import bodies, boundary
from pullback.transforms.batching import one_by_one
from pullback.transforms.lanes import blank, harmless, on_lanes
from pullback.transforms.linear import Pull, Tangents
from pullback.transforms.masks import Mask, cut, merge, partition, present, without_none
from pullback.transforms.programs import (
    Split,
    batch_program,
    jvp_program,
    transpose_program,
    unbatched_unless,
    vjp_program,
    vjp_programs,
)
from pullback.transforms.sums import Total, separated, sparse_outputs

Branches = tuple[Program, ...]  # for false, and for true

_LARGE = 1 << 10  # elements, from which copying an operand costs more than a step's own small ops
_FAR_SMALLER = 8  # so that the residuals of 32 nested steps take about as much room as a few operands


def choose(predicate: Tensor, false: Flat, true: Flat) -> Sequence[Tensor]:
    """`cond` for functions of no arguments whose results agree."""
    if not isinstance(predicate, Tracer) and not predicate.ndim:
        return true() if predicate else false()
    programs, captured = bodies.sharing(stage_function(false, ()), stage_function(true, ()))
    count = len(programs[0].outputs)
    return cond_op(predicate, *captured, branches=tuple(map(bodies.with_an_output, programs)))[:count]


def _joined(
    transform: Callable[..., tuple[Program, Mask]], branches: Branches, *args: Hashable
) -> tuple[Branches, Mask]:
    """The branches transformed, each giving whatever either does."""
    mask = tuple(map(any, zip(*(transform(branch, *args)[1] for branch in branches))))
    return tuple(transform(branch, *args, mask)[0] for branch in branches), mask


@cond_op.def_joint_jvp
def _cond_jvp(tangents: Tangents, *operands: Tensor, branches: Branches) -> tuple[Sequence[Tensor], Tangents]:
    pushed, live = _joined(jvp_program, branches, present(tangents[1:]))
    results, found = cut(cond_op(*operands, *without_none(tangents), branches=pushed), len(live))
    return results, merge(found, live)


@cond_op.def_vjp
def _cond_vjp(active: Mask, *operands: Tensor, branches: Branches) -> tuple[Sequence[Tensor], Pull]:
    if not operands[0].ndim and (splits := _cheap_splits(branches, active[1:])):
        return _saving_residuals(active, operands[0], operands[1:], splits)

    def pull(cotangents: Tangents) -> Tangents:
        """The backward branch computes the forward one again, so the two need share no residuals."""
        backward = [vjp_program(without_effects(b), active[1:], present(cotangents)) for b in branches]
        with following([*operands, *cotangents]):
            return merge(_pulled(operands[0], backward, [*operands[1:], *without_none(cotangents)]), active)

    return cond_op(*operands, branches=branches), pull


def _cheap_splits(branches: Branches, active: Mask) -> list[Split] | None:
    """The branches' vjps, if one passes a large operand on, and their residuals are far smaller than that.

    Then the other may update it in place, and keeping it at each step of a loop would take quadratic time.
    """
    passed = [set(branch.inputs).intersection(branch.outputs) for branch in branches]
    size = max((var.spec.size for var in set.union(*passed)), default=0)
    if size < _LARGE:
        return None
    try:
        splits = [vjp_programs(branch, active) for branch in branches]
    except MissingRuleError:  # that is raised only if a cotangent reaches the op that lacks a rule
        return None
    kept = 0
    for split in splits:
        specs = split.forward.input_specs + split.forward.output_specs
        kept += sum(specs[i].size for i in split.saved if i >= len(active))
    return splits if kept * _FAR_SMALLER <= size else None


def _saving_residuals(
    active: Mask, predicate: Tensor, operands: Sequence[Tensor], splits: Sequence[Split]
) -> tuple[Sequence[Tensor], Pull]:
    """The forward branch also gives its residuals, and zeros for those of the other."""
    count = len(splits[0].live)
    with following([predicate, *operands]):
        results, *residuals = _either(predicate, [split.forward for split in splits], count, operands)
    saved = [[(*operands, *results, *own)[i] for i in split.saved] for split, own in zip(splits, residuals)]
    wanted = partition([x.spec for x in operands], active[1:]).marked

    def pull(cotangents: Tangents) -> Tangents:
        def back(side: int, *values: Tensor) -> list[Tensor]:
            split, (*own, given) = splits[side], cut(values, *map(len, saved))
            pairs = zip(merge(given, present(cotangents)), split.forward.output_specs)
            seeds = [boundary.or_zeros(ct, spec) for ct, spec in partition(pairs, split.live).marked]
            pulled = merge(split.backward.evaluate(*own[side], *seeds), split.found)
            return [*map(boundary.or_zeros, partition(pulled, active[1:]).marked, wanted)]

        inputs = [*saved[0], *saved[1], *without_none(cotangents)]
        backward = [
            closed_program(functools.partial(back, side), [x.spec for x in inputs]) for side in (0, 1)
        ]
        with following([predicate, *inputs]):
            return merge(_pulled(predicate, backward, inputs), active)

    return results, pull


def _either(
    predicate: Tensor, programs: Sequence[Program], count: int, inputs: Sequence[Tensor]
) -> list[Sequence[Tensor]]:
    """Run one of two programs whose first `count` outputs agree. Gives those, and then the rest of each.

    The rest of the one that does not run are zeros.
    """
    false, true = programs

    def run_false() -> list[Tensor]:
        return [*false.evaluate(*inputs), *map(views.zeros, true.output_specs[count:])]

    def run_true() -> list[Tensor]:
        shared, own = cut(true.evaluate(*inputs), count)
        return [*shared, *map(views.zeros, false.output_specs[count:]), *own]

    return cut(choose(predicate, run_false, run_true), count, len(false.outputs) - count)


def _pulled(predicate: Tensor, backward: Sequence[Program], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run the chosen backward program. Pieces are put in place after it, where a loop can see them."""
    sparse = tuple(map(all, zip(*map(sparse_outputs, backward))))
    false, true = (separated(program, sparse) for program in backward)
    whole, *values = _either(predicate, [false.program, true.program], sparse.count(False), inputs)
    specs = backward[0].output_specs
    totals = [Total(spec.shape) for spec in specs]
    for site, piece in zip(false.sites + true.sites, false.pieces(values[0]) + true.pieces(values[1])):
        totals[site.output].add(piece)
    sums = partition(zip(totals, specs), sparse).marked
    return merge([total.value() if total else views.zeros(spec) for total, spec in sums], sparse, whole)


@cond_op.def_transpose()
def _cond_transpose(cotangents: Tangents, *operands: Spec | Tensor, branches: Branches) -> Tangents:
    for branch in branches:
        transpose_program(branch, tuple(isinstance(x, Spec) for x in operands[1:]))  # raises if nonlinear
    return bodies.transposed(cond_op, cotangents, operands, {"branches": branches})


@cond_op.def_batch
def _cond_batch(batched: Mask, *inputs: Tensor, branches: Branches) -> Sequence[Tensor | Unbatched]:
    size, (predicate, *operands) = bodies.batch_size(inputs, batched), inputs
    if not batched[0]:
        mapped, has = _joined(batch_program, branches, batched[1:], size)
        return unbatched_unless(cond_op(any_active(predicate), *operands, branches=mapped), has)
    if not size:
        return blank(branches[0], size)
    if any(branch.has_effects for branch in branches):  # an inactive example must have none
        return one_by_one(cond_op, batched, inputs, {"branches": branches})

    def side(branch: Program, lanes: Tensor) -> Sequence[Tensor]:
        run = functools.partial(on_lanes, branch, lanes, batched[1:], *operands)
        return run() if harmless(branch) else choose(lanes, lambda: blank(branch, size), run)

    def skipped() -> Sequence[Tensor]:
        mapped, _ = batch_program(branches[0], batched[1:], size, (True,) * len(branches[0].outputs))
        return mapped.evaluate(*operands)

    def nested() -> list[Tensor]:
        lanes = any_active(predicate, kept=1)
        taken = on_lanes(branches[1], lanes, batched[1:], *operands)
        return [select(lanes, a, b) for a, b in zip(taken, skipped())]

    with following(inputs):
        if predicate.ndim > 1 and harmless(branches[0]):  # an inner map's lanes stay apart
            return choose(predicate, skipped, nested)
        predicate = any_active(predicate, kept=1)
        false, true = side(branches[0], ~predicate), side(branches[1], predicate)
    return [select(predicate, a, b) for a, b in zip(true, false)]


def as_predicate(name: str, value: object, numbers: bool = False) -> Tensor:
    """A bool scalar. With `numbers`, a real one is true unless it is zero."""
    x = boundary.as_tensor(name, value)
    if x.ndim or (is_complex(x.dtype) if numbers else x.dtype is not bool_):
        raise DTypeError(f"{name} must be a boolean scalar; got {x.spec}. Reduce it with pb.any or pb.all")
    return x.astype(bool_)


def _pick(number: Tensor, functions: Sequence[Flat], first: int = 0) -> Sequence[Tensor]:
    """Run the one of `functions`, counted from `first`, whose number is nearest."""
    if (half := len(functions) // 2) == 0:
        return functions[0]()
    return choose(
        number if number.dtype is bool_ else number >= first + half,
        lambda: _pick(number, functions[:half], first),
        lambda: _pick(number, functions[half:], first + half),
    )


def _structure_of_chosen(name: str, number: Tensor, structures: Sequence[Structure]) -> Structure:
    """Equal structures may still list a dict's keys in different orders."""
    orders = [bodies.key_orders(structure) for structure in structures]
    if orders.count(orders[0]) == len(orders):
        return structures[0]
    if not isinstance(number, Tracer):
        return structures[min(max(int(number), 0), len(structures) - 1)]
    message = (
        f"{name}: the branches order a dict's keys differently, and which one runs is not known yet, so the "
        f"result has the order {orders[0]} whichever does. Write the keys in one order"
    )
    Failure(UserWarning, message).report(0)
    return structures[0]


def _branch(name: str, number: Tensor, funs: Sequence[Callable[..., Any]], operands: Any) -> Any:
    """Stage each of `funs`, make their results agree, and run the one of that `number`."""
    args = boundary.as_arguments(name, operands)
    returned: list[list[Tensor]] = []
    structures = []

    def flat(fun: Callable[..., Any]) -> list[Tensor]:
        ys, structure = boundary.flatten(name, fun(*args))
        returned.append(ys)
        structures.append(structure)
        return ys

    staged = [stage_function(functools.partial(flat, fun), ()) for fun in funs]
    for structure in structures[1:]:
        if structure != structures[0]:
            raise boundary.MismatchError(
                f"{name}: the branches must return one structure; got {structure} and {structures[0]}"
            )
    columns = list(zip(*returned))
    specs = [column[-1].spec.with_dtype(common_dtype(column)) for column in columns]

    def agreed(branch: StagedFunction, likes: Sequence[Tensor]) -> list[Tensor]:
        ys = (y.weakened(x.weak) for y, x in zip(branch.program.evaluate(*branch.captured), likes))
        return [bodies.conformed(f"{name}: the result of each branch", y, spec) for y, spec in zip(ys, specs)]

    for likes in returned:  # of a branch that is not taken too
        for like, spec in zip(likes, specs):
            bodies.check_conforms(f"{name}: the result of each branch", like, spec)
    with following([x for branch in staged for x in branch.captured]):
        ys = _pick(number, [functools.partial(agreed, *pair) for pair in zip(staged, returned)])
        return boundary.unflatten(_structure_of_chosen(name, number, structures), [*map(_like, ys, columns)])


def _like(y: Tensor, column: Sequence[Tensor]) -> Tensor:
    """`y`, as a Python number if every branch gave one."""
    weak = all(x.weak for x in column)
    return checked_if(weak and any(map(may_be_large, column)), y.weakened(weak))


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true, and else `false_fun(*operands)`.

    Both are staged, and must return the same structure, shapes and dtypes. Only the chosen one runs.
    """
    with following([pred, *tree.leaves(operands)]):
        predicate = as_predicate("cond: pred", pred, numbers=True)
        return _branch("cond", predicate, [false_fun, true_fun], operands)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, with the integer scalar `index` clamped into range.

    All are staged, and must return the same structure, shapes and dtypes. Only the chosen one runs.
    """
    if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
        raise ArgumentError(f"switch: branches must be a sequence of one or more functions; got {branches!r}")
    with following([index, *tree.leaves(operands)]):
        number = boundary.as_tensor("switch", index)
        if number.ndim or not is_integer(number.dtype):
            raise DTypeError(
                f"switch: index must be an integer scalar; got {number.spec}. For a bool, use cond"
            )
        return _branch("switch", number, branches, operands)
