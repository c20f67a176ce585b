"""Transforms of programs, for the rules of ops that hold them. Each result is cached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pullback.core.primitive import MultiPrimitive, Unbatched
from pullback.core.program import Atom, Program
from pullback.core.spec import Spec
from pullback.core.staging import stage
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.transforms.batching import vmap_flat
from pullback.transforms.boundary import or_zeros
from pullback.transforms.forward import jvp_flat
from pullback.transforms.linear import Tangents
from pullback.transforms.reverse import vjp_flat

T = TypeVar("T")
Mask = tuple[bool, ...]


def chosen(values: Sequence[T], mask: Sequence[bool]) -> list[T]:
    """The values where `mask` is true."""
    return [value for value, keep in zip(values, mask, strict=True) if keep]


def spread(values: Sequence[T], mask: Sequence[bool]) -> list[T | None]:
    """The inverse of `chosen`, with None elsewhere."""
    given = iter(values)
    return [next(given) if keep else None for keep in mask]


def closed_program(f: Callable[..., Sequence[Tensor]], specs: Sequence[Spec]) -> Program:
    """Stage a function of its arguments alone. Plain tensors that its rules captured become constants."""
    with setting("engine", None):
        program, captured = stage(f, specs)
    return program.closed_over(captured)


@functools.lru_cache(256)
def jvp_program(program: Program, active: Mask, force: Mask | None = None) -> tuple[Program, Mask]:
    """A program from the inputs and their `active` tangents to the outputs and their tangents.

    Also says which outputs have a tangent: those that need one, and those that `force` marks.
    """
    specs, live = program.input_specs, list(force or [False] * len(program.outputs))

    def pushed(*values: Tensor) -> list[Tensor]:
        ys, ts = jvp_flat(program.evaluate, values[: len(specs)], spread(values[len(specs) :], active))
        live[:] = [forced or t is not None for forced, t in zip(live, ts)]
        return ys + [or_zeros(t, y.spec) for y, t in chosen(list(zip(ys, ts)), live)]

    return closed_program(pushed, [*specs, *chosen(specs, active)]), tuple(live)


@functools.lru_cache(256)
def batch_program(
    program: Program, batched: Mask, size: int, force: Mask | None = None
) -> tuple[Program, Mask]:
    """The program mapped over a first axis of its `batched` inputs, and which outputs have that axis."""
    has = list(force or [False] * len(program.outputs))

    def mapped(*values: Tensor) -> list[Tensor]:
        ys, found = vmap_flat(program.evaluate, values, batched)
        has[:] = [forced or b for forced, b in zip(has, found)]
        return [views.broadcast(y, shape=(size, *y.shape)) if h > b else y for y, h, b in zip(ys, has, found)]

    specs = [
        spec.with_shape((size, *spec.shape)) if b else spec for spec, b in zip(program.input_specs, batched)
    ]
    return closed_program(mapped, specs), tuple(has)


def unbatched_unless(results: Sequence[Tensor], has: Sequence[bool]) -> list[Tensor | Unbatched]:
    """The results of a `batch_program`, as a batching rule returns them."""
    return [y if b else Unbatched(y) for y, b in zip(results, has)]


def forward_and_batch_rules(op: MultiPrimitive, run: Callable[..., Sequence[Tensor]]) -> None:
    """Give these two rules to an op that runs its `program` once. `run(*inputs, program)` applies it."""

    @op.def_joint_jvp
    def jvp(tangents: Tangents, *inputs: Tensor, program: Program) -> tuple[Sequence[Tensor], Tangents]:
        pushed, live = jvp_program(program, tuple(t is not None for t in tangents))
        results = run(*inputs, *(t for t in tangents if t is not None), program=pushed)
        return results[: len(live)], spread(results[len(live) :], live)

    @op.def_batch
    def batch(batched: Mask, *inputs: Tensor, program: Program) -> list[Tensor | Unbatched]:
        mapped, has = batch_program(program, batched, chosen(inputs, batched)[0].shape[0])
        return unbatched_unless(run(*inputs, program=mapped), has)


class Split(NamedTuple):
    """The two halves of a program's vjp."""

    forward: Program  # from the inputs to the outputs, followed by residuals
    backward: Program  # from the `saved` values and the `live` outputs' cotangents to the `found` inputs'
    saved: tuple[int, ...]  # indices into the inputs followed by all that `forward` returns
    live: Mask
    found: Mask


@functools.lru_cache(256)
def vjp_programs(program: Program, active: Mask) -> Split:
    """Reverse mode of a program, for its `active` inputs."""
    count, width = len(program.inputs), len(program.outputs)
    found: list[bool] = []

    def both(*values: Tensor) -> list[Tensor]:
        ys, recording = vjp_flat(program.evaluate, values[:count], active)
        pulled = recording.pull(values[count:])
        found.extend(ct is not None for ct in pulled)
        return ys + [ct for ct in pulled if ct is not None]

    joint = closed_program(both, program.input_specs + program.output_specs)
    inputs, live = joint.inputs[:count], tuple(joint.used_inputs()[count:])
    primal = Program(inputs, joint.constants, joint.equations, joint.outputs[:width]).pruned()
    # The backward half repeats broadcasts, whose results would be larger than what they come from.
    early = {id(equation) for equation in primal.equations if equation.op is not views.broadcast}
    late = [equation for equation in joint.equations if id(equation) not in early]
    rest = Program(joint.inputs[count:], joint.constants, late, joint.outputs[width:]).pruned()
    needed = rest.free_variables()
    known: list[Atom] = [*inputs, *primal.outputs]
    positions = {atom: i for i, atom in enumerate(known)}
    residuals = [var for var in needed if var not in positions]
    positions.update((var, i) for i, var in enumerate(residuals, len(known)))
    forward = Program(inputs, primal.constants, primal.equations, [*primal.outputs, *residuals])
    backward = Program(
        [*needed, *chosen(joint.inputs[count:], live)], rest.constants, rest.equations, rest.outputs
    )
    return Split(forward, backward, tuple(positions[var] for var in needed), live, tuple(found))
