"""Whether a zero under `abs` or a norm moves at second order, where its tangent is 0: `cos(x) - cos(y)` does.

Neither derivative can tell alone. So the first replaces `probe` by `probed`, which holds the last ops that
made the tensor, and never runs them. The second pushes two generic directions through those ops. Values then
show what no pattern of ops can: that the diagonal of `h[:, None] - h` stays 0 however `h` moves.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import pullback.arrays as xp
from pullback.core import dtypes as dt
from pullback.core.primitive import AnyOp, Params, Primitive
from pullback.core.program import Atom, Equation, Literal, Program, Var
from pullback.core.spec import Spec
from pullback.core.staging import is_literal
from pullback.core.state import state
from pullback.core.tensor import Tensor, Trace
from pullback.errors import MissingRuleError
from pullback.ops import core, kinks, scalar, views
from pullback.ops.call import call
from pullback.ops.higher_order import closed_program, per_program
from pullback.transforms.branching import choose
from pullback.transforms.forward import Dual, jvp_flat
from pullback.transforms.history import Result, Step, made
from pullback.transforms.linear import is_inexact
from pullback.transforms.masks import Mask, present
from pullback.transforms.programs import batch_program
from pullback.transforms.tape import Taped

_MAX_STEPS = 64  # ops that are followed back
_TURN = 0.5**0.5  # its multiples have no period

_MARKS = kinks.kink, kinks.push, kinks.pull, kinks.probe  # they would warn of the generic directions


class Excerpt(NamedTuple):
    """The last ops that made a tensor."""

    program: Program
    moving: Mask  # the inputs that the first derivative moves
    unknown: Mask  # those that it computed, in ways that the program does not show


probed = core.add(Primitive("kink_probed", dtypes=[dt.bool_]))  # (at, *inputs, excerpt)
probed.def_infer(lambda at, *inputs, excerpt: at.with_dtype(kinks.LEVEL))
probed.def_decomposition(lambda at, *inputs, excerpt: at.astype(kinks.LEVEL))


def _is_repeatable(op: AnyOp, params: Params) -> bool:
    """Whether it is cheap and harmless to run again, in forward mode."""
    if op is call:
        return _has_repeatable_ops(params["program"])
    return op is probed or op.is_mergeable(params)


@per_program
def _has_repeatable_ops(program: Program) -> bool:
    return all(_is_repeatable(equation.op, equation.params) for equation in program.equations)


def _nearest_steps(last: Result) -> dict[Step, Sequence[Result | Tensor]]:
    """The steps that can be repeated, with their operands."""
    steps: dict[Step, Sequence[Result | Tensor]] = {}
    queue = deque([last.step])
    while queue and len(steps) < _MAX_STEPS:
        step = queue.popleft()
        if step not in steps and step.operands is not None and _is_repeatable(step.op, step.params):
            steps[step] = step.operands[:1] if step.op is kinks.kink else step.operands
            queue.extend(x.step for x in steps[step] if isinstance(x, Result))
    return steps


class _Input(NamedTuple):
    """Of an excerpt. Those with equal `identity` are one."""

    identity: Hashable
    value: Tensor
    moving: bool = True
    unknown: bool = False


def _as_input(x: Result | Tensor, trace: Trace) -> _Input:
    if isinstance(x, Result):
        return _Input(x, x.step.values[x.position], unknown=True)
    if isinstance(x, Taped) and x._trace is trace:
        return _Input(x.node, x.primal)
    if isinstance(x, Dual) and x._trace is trace:
        return _Input((id(x.primal), id(x.tangent)), x.primal)
    return _Input(id(x), x, moving=False)


def _excerpt(traced: Dual | Taped, curved: Sequence[Tensor]) -> tuple[Excerpt, list[Tensor]]:
    """The ops that made `traced`, and their inputs."""
    last = made(traced, traced._trace)
    steps = _nearest_steps(last) if isinstance(last, Result) else {}
    bent = {given.identity for given in (_as_input(x, traced._trace) for x in curved) if given.moving}
    atoms: dict[Hashable, Atom] = {}
    inputs: dict[Var, _Input] = {}
    equations = []

    def atom(x: Result | Tensor) -> Atom:
        if isinstance(x, Tensor) and is_literal(x):
            return Literal(x.data, x.spec)
        given = _as_input(x, traced._trace)
        if given.identity not in atoms:
            atoms[given.identity] = var = Var(given.value.spec)
            inputs[var] = given._replace(unknown=True) if given.identity in bent else given
        return atoms[given.identity]

    for step in sorted(steps, key=lambda step: step.number):
        operands = tuple(map(atom, steps[step]))
        if step.op is kinks.kink:
            atoms[Result(step, 0)] = operands[0]
        else:
            results = tuple(Var(y.spec) for y in step.values)
            atoms.update((Result(step, i), var) for i, var in enumerate(results))
            equations.append(Equation(step.op, operands, results, step.params))
    output = atom(last)
    atom(traced.primal)  # never read, but the second derivative reaches it even if all else is unknown
    _, values, moving, unknown = zip(*inputs.values())
    return Excerpt(Program([*inputs], {}, equations, [output]), moving, unknown), list(values)


@kinks.probe.def_form
def _first_derivative(x: Tensor, at: Tensor, *curved: Tensor) -> Tensor | None:
    if not isinstance(x, Dual | Taped) or x._trace.level < max(state.trace.level, at._trace.level):
        return None  # it is still to be staged or batched
    if not (curved or isinstance(made(x, x._trace), Result)) or kinks.is_nowhere(at):
        return at.astype(kinks.LEVEL)
    excerpt, inputs = _excerpt(x, curved)
    return probed(at, *inputs, excerpt=excerpt)


def _is_linear(step: Step, operands: Sequence[Result | Tensor], trace: Trace) -> bool:
    moving = [i for i, x in enumerate(operands) if _as_input(x, trace).moving]
    rules = (range(arg, arg + 1) if isinstance(arg, int) else arg for arg in step.op.transpose_rules)
    return any(all(i in covered for i in moving) for covered in rules)


def is_curved(x: Tensor) -> bool:
    """Whether some op that made it is not linear, or is not known."""
    last = made(x, x._trace) if isinstance(x, Dual | Taped) else x
    if not isinstance(last, Result):
        return False
    steps = _nearest_steps(last)
    reached = [last, *itertools.chain(*steps.values())]
    if any(isinstance(y, Result) and y.step not in steps for y in reached):
        return True
    return not all(_is_linear(step, operands, x._trace) for step, operands in steps.items())


@probed.def_batch
def _batch(batched: Mask, at: Tensor, *inputs: Tensor, excerpt: Excerpt) -> Tensor:
    size = next(len(x) for x, b in zip((at, *inputs), batched) if b)
    program = batch_program(excerpt.program, tuple(batched[1:]), size, (True,))[0]
    everywhere = at if batched[0] else views.broadcast(at, shape=(size, *at.shape))
    return probed(everywhere, *inputs, excerpt=excerpt._replace(program=program))


def _generic(spec: Spec, seed: int) -> Tensor:
    """A direction that no program is likely to cancel."""
    count = views.reshaped(views.iota(size=spec.size), spec.shape).astype(dt.float64)
    angle = _TURN * (count + (seed + 1) * (1 + _TURN)) ** 2
    return (2 + (xp.exp(1j * angle) if dt.is_complex(spec.dtype) else xp.cos(angle))).astype(spec.dtype)


def _quietly(equation: Equation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    op, params = equation.op, equation.params
    if op is call:
        return params["program"].evaluate(*operands, apply=_quietly)  # type: ignore[no-any-return]
    run = op.decomposition if op in _MARKS or op is probed else op.dispatch
    assert run
    return op.unpack(run(*operands, **params))


def _last_scalings(program: Program) -> set[Atom]:
    """The products and quotients through which alone their operands reach the output."""
    uses = Counter(x for equation in program.equations for x in equation.inputs)
    wanted, found = set(program.outputs), set[Atom]()
    for op, inputs, outputs, _ in reversed(program.equations):
        if op in (scalar.multiply, scalar.divide) and outputs[0] in wanted:
            found.add(outputs[0])
            wanted.update(x for x in inputs if uses[x] == 1)
    return found


def _held_beside(x: Tensor, other: Tensor) -> Tensor:
    """A factor, held still where only the other is 0. If that one moves, the product's own tangent tells."""
    return scalar.where(kinks.is_zero(other) & ~kinks.is_zero(x), scalar.stop_gradient(x), x)


@per_program
def _bends(program: Program, first: Mask, second: Mask, unknown: Mask) -> Program | None:
    """From its inputs to where the output has a second derivative in the `first` and `second` of them.

    None if it has none anywhere. The `unknown` inputs may have one themselves.
    """
    count, specs, scalings = len(first), program.input_specs, _last_scalings(program)

    def apply(equation: Equation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if equation.outputs[0] in scalings:
            a, b = operands
            operands = _held_beside(a, b), _held_beside(b, a)
        return _quietly(equation, operands)

    evaluate = functools.partial(program.evaluate, apply=apply)

    def directions(number: int, mask: Mask) -> list[Tensor | None]:
        wanted = (moves and is_inexact(spec) for moves, spec in zip(mask, specs))
        return [_generic(specs[i], 3 * i + number) if w else None for i, w in enumerate(wanted)]

    def slope(*values: Tensor) -> list[Tensor]:
        own = iter(values[count:])
        along = [next(own) if u else t for u, t in zip(unknown, directions(0, first))]
        return [t for t in jvp_flat(evaluate, values[:count], along)[1] if t is not None]

    def bent(*inputs: Tensor) -> list[Tensor]:
        slopes, bends = ([t for t in directions(number, unknown) if t is not None] for number in (0, 1))
        along = directions(2, tuple(map(max, second, unknown)))
        return [t != 0 for t in jvp_flat(slope, [*inputs, *slopes], [*along, *bends])[1] if t is not None]

    def anywhere(*_: Tensor) -> list[Tensor]:
        return [views.literal(True, dt.bool_)]

    try:
        found = closed_program(bent, specs)
    except MissingRuleError:
        return closed_program(anywhere, specs)
    return found if found.outputs else None


def _second_derivative(active: Sequence[bool], at: Tensor, *inputs: Tensor, excerpt: Excerpt) -> Tensor:
    bends = _bends(excerpt.program, excerpt.moving, tuple(active[1:]), excerpt.unknown)
    levels = at.astype(kinks.LEVEL)
    if bends is None:
        return levels
    values = [scalar.stop_gradient(x) if is_inexact(x) else x for x in inputs]

    def raised() -> list[Tensor]:
        return [levels + (at & bends.evaluate(*values)[0]).astype(kinks.LEVEL)]

    return choose(at.any(), lambda: [levels], raised)[0]


@probed.def_joint_jvp
def _jvp(tangents: Sequence[Tensor | None], *operands: Tensor, excerpt: Excerpt) -> tuple[Tensor, None]:
    return _second_derivative(present(tangents), *operands, excerpt=excerpt), None


@probed.def_vjp
def _vjp(active: Mask, *operands: Tensor, excerpt: Excerpt) -> tuple[Tensor, Any]:
    return _second_derivative(active, *operands, excerpt=excerpt), lambda _: [None] * len(operands)
