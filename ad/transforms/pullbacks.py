"""The pullback of one op, derived from its rules once per signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pullback.core.caching import BoundedCache, held_bytes, params_key
from pullback.core.devices import following
from pullback.core.eager import EAGER, is_eager, plan_for
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.spec import Shape, Spec, picker
from pullback.core.staging import stage
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.ops.call import replay
from pullback.ops.gather import gather
from pullback.transforms.linear import (
    Tangents,
    backward_pass,
    has_jvp,
    is_inexact,
    linear_group,
    push,
    transposed,
)
from pullback.transforms.masks import Mask, cut, merge, partition, present, without_none
from pullback.transforms.sums import Placed, Scattered, Total, is_sparse

Cotangent = Tensor | Total | None
# From the saved values and the results' cotangents to the cotangents of the active operands.
NodePull = Callable[[Any, Sequence[Any]], Sequence[Cotangent]]
Adjoint = Callable[[Sequence[Tensor], Tangents], Tangents]

# A pullback becomes a program of its own after it has run this often. That costs about as much as the runs,
# or as one run on this many elements, which would also hold all its partial derivatives at once.
_HOT_RUNS = 4
_HOT_ELEMENTS = 1 << 16


class Pullback(NamedTuple):
    """`save` picks what `pull` reads from an op's operands followed by its results."""

    live: Sequence[bool]  # which results have a derivative
    save: Callable[[Sequence[Tensor]], Any]
    pull: NodePull

    def on_plain(self) -> Pullback:
        """A quicker one for operands that are plain, and always on the same engines."""
        return self._replace(pull=self.pull.on_plain()) if isinstance(self.pull, _Derived) else self


class _Staged:
    """An adjoint as one program, for one set of cotangents. It takes the saved values and then those."""

    def __init__(self, adjoint: Adjoint, saved: Sequence[Tensor], cotangents: Tangents) -> None:
        def flat(*values: Tensor) -> list[Tensor]:
            known, given = cut(values, len(saved))
            pulled = adjoint(known, merge(given, present(cotangents)))
            self._found = present(pulled)
            return without_none(pulled)

        with setting("engine", None):
            self._program, self._held = stage(flat, [x.spec for x in (*saved, *without_none(cotangents))])
        inputs, outputs = self._program.inputs, self._program.outputs
        only_passes_on = all(atom in inputs for atom in outputs)
        self._pick = picker([inputs.index(atom) for atom in outputs]) if only_passes_on else None

    def runner(self, values: Sequence[Tensor]) -> Callable[..., Tangents]:
        """What runs it on values like these."""
        program, held, found = self._program, self._held, self._found
        run: Callable[..., Sequence[Tensor]] = program.evaluate
        if pick := self._pick:
            run = lambda *values: pick(values)  # noqa: E731
        elif is_eager([*held, *values]):
            run = plan_for(replay, [*held, *values], {"program": program}, self).apply
        return run if all(found) and not held else lambda *values: merge(run(*held, *values), found)


class _Derived:
    """A `NodePull` that follows an op's rules at first, and runs as one program once that pays."""

    def __init__(self, adjoint: Adjoint, elements: int, single: bool) -> None:
        self._adjoint, self._single = adjoint, single
        self._runs_left = _HOT_RUNS if elements < _HOT_ELEMENTS else 0
        self._staged: BoundedCache[Mask, _Staged] = BoundedCache(64)

    def __call__(self, saved: Sequence[Tensor], cotangents: Tangents) -> Tangents:
        values = [*saved, *without_none(cotangents)]
        if self._runs_left > 0 and not _plans_dearly(values):
            self._runs_left -= 1
            with following(values):
                return self._adjoint(saved, cotangents)
        return self._staged_for(saved, cotangents).runner(values)(*values)

    def _staged_for(self, saved: Sequence[Tensor], cotangents: Tangents) -> _Staged:
        key, self._runs_left = present(cotangents), 0
        return self._staged.get(key) or self._staged.put(key, _Staged(self._adjoint, saved, cotangents))

    def on_plain(self) -> NodePull:
        runners: dict[Hashable, Callable[..., Tangents]] = {}

        def pull(saved: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Tangents:
            (cotangent,) = cotangents
            if cotangent._trace is not state.trace or cotangent._trace is not EAGER:
                return self(saved, cotangents)
            key = cotangent.engine or (state.engine,)
            if key not in runners:
                if self._runs_left > 0:
                    return self(saved, cotangents)
                runners[key] = self._staged_for(saved, cotangents).runner([*saved, cotangent])
            return runners[key](*saved, cotangent)

        return pull if self._single else self


def _plans_dearly(values: Sequence[Tensor]) -> bool:
    """Whether each op on new shapes would be compiled by itself."""
    return is_eager(values) and any(x.engine and not x.engine.plans_cheaply for x in values)


def _from_transpose_rules(
    op: AnyOp, specs: Sequence[Spec], params: Params, active: Mask
) -> tuple[list[int], Adjoint]:
    """For an op that is linear in each active operand: what to save, and the adjoint."""
    wanted = partition(range(len(specs)), active).marked
    groups: dict[range, list[int]] = {}  # the wanted operands of each transpose rule
    for i in wanted:
        groups.setdefault(linear_group(op, i), []).append(i)
    saved = [i for i in range(len(specs)) if any(i not in group for group in groups)]

    def adjoint(values: Sequence[Tensor], cotangents: Tangents) -> Tangents:
        known = dict(zip(saved, values))
        pulled: dict[int, Tensor | None] = {}
        for group, members in groups.items():
            operands = [spec if i in group else known[i] for i, spec in enumerate(specs)]
            found = transposed(op, members, cotangents, operands, params)
            pulled |= {i: found[i] for i in members}
        return [pulled[i] for i in wanted]

    return saved, adjoint


def _from_jvp_rule(
    op: AnyOp, specs: Sequence[Spec], results: Sequence[Spec], params: Params, active: Mask
) -> tuple[list[int], Adjoint, Mask, int]:
    """What to save, the adjoint, which results are live, and the bytes that the adjoint holds."""
    live: Mask = ()

    def linear(*values: Tensor) -> list[Tensor]:
        nonlocal live
        operands, ys, tangents = cut(values, len(specs), len(results))
        pushed = push(op, merge(tangents, active), ys, operands, params)
        live = present(pushed)
        return without_none(pushed)

    with setting("engine", None):
        program, captured = stage(linear, [*specs, *results, *partition(specs, active).marked])
    held, known, tangents = cut(program.inputs, len(captured), len(specs) + len(results))
    used = cut(program.used_inputs(), len(held), len(known))[1]
    inputs = [*held, *partition(known, used).marked, *tangents]
    program = Program(inputs, program.constants, program.equations, program.outputs)

    def adjoint(values: Sequence[Tensor], cotangents: Tangents) -> Tangents:
        given = partition(cotangents, live).marked
        needed = program if all(present(given)) else program.pruned(present(given))
        return backward_pass(needed, [*captured, *values], without_none(given))

    return partition(range(len(known)), used).marked, adjoint, live, program.nbytes + held_bytes(captured)


def reshape_back(shape: Shape, cotangents: Sequence[Tensor | Total]) -> Sequence[Cotangent]:
    """A sum of pieces passes through a reshape as it is."""
    (cotangent,) = cotangents
    if not isinstance(cotangent, Total):
        return (views.reshaped(cotangent, shape),)
    cotangent.shape = shape
    return cotangents


class Window(NamedTuple):
    """Where a slice lies in the `whole`."""

    whole: Spec
    starts: Shape
    steps: Shape
    counts: Shape


def window_of(whole: Spec, parts: Sequence[int | slice]) -> Window:
    """Where valid ints and slices along the first axes read."""
    starts, steps, counts = [0] * whole.ndim, [1] * whole.ndim, list(whole.shape)
    for axis, part in enumerate(parts):
        picked = range(counts[axis])[part]
        if isinstance(picked, int):
            starts[axis], counts[axis] = picked, 1
        else:
            starts[axis], steps[axis], counts[axis] = max(picked.start, 0), picked.step, len(picked)
    return Window(whole, tuple(starts), tuple(steps), tuple(counts))


def slice_back(window: Window, cotangents: Sequence[Tensor]) -> Sequence[Cotangent]:
    whole, starts, steps, counts = window
    piece = Placed(views.reshaped(cotangents[0], counts), starts, steps, whole.shape)
    return (Total(whole.shape, piece) if is_sparse(piece.updates.spec, whole) else piece.onto(None),)


def row_pull(whole: Spec, row: int) -> NodePull:
    """As `slice_back` for one row of a plain tensor, with nothing saved. It runs as one program."""
    window = window_of(whole, [row])
    return _Derived(lambda _, cotangents: slice_back(window, cotangents), whole.size, single=True).on_plain()  # type: ignore[arg-type,return-value]


def _gather_back(saved: tuple[Tensor, int, Shape, bool], cotangents: Sequence[Tensor]) -> Sequence[Cotangent]:
    piece = Scattered(cotangents[0], *saved)
    return (Total(piece.shape, piece),)


_pullbacks: BoundedCache[Hashable, Pullback] = BoundedCache(8192)


def pullback_of(op: AnyOp, operands: Sequence[Tensor], params: Params, active: Mask) -> Pullback | None:
    """The pullback of an op that has no vjp rule, or None if only its decomposition can give one."""
    specs = [x.spec for x in operands]
    if op is views.slice_:
        window = Window(specs[0], params["starts"], params["steps"], params["shape"])
        return Pullback((True,), lambda _: window, slice_back)
    if op is views.reshape:
        return Pullback((True,), lambda _: specs[0].shape, reshape_back)
    key = (op, params_key(params) if params else None, active, *specs)
    if known := _pullbacks.get(key):
        return known
    results, nbytes = op.infer(specs, params), 0
    live = tuple(map(is_inexact, results))
    if op is gather and is_sparse(results[0], specs[0]):
        site = params["axis"], specs[0].shape, params["unique"]
        return _pullbacks.put(key, Pullback(live, lambda values: (values[1], *site), _gather_back))
    if not any(live):
        return _pullbacks.put(key, Pullback(live, picker(()), lambda *_: ()))
    if not has_jvp(op, active):
        return None
    if op.jvp_rule:
        saved, adjoint, live, nbytes = _from_jvp_rule(op, specs, results, params, active)
    else:
        saved, adjoint = _from_transpose_rules(op, specs, params, active)
    pull = _Derived(adjoint, max(spec.size for spec in (*specs, *results)), single=not op.multiple)
    return _pullbacks.put(key, Pullback(live, picker(saved), pull), nbytes + held_bytes([*params.values()]))
