"""The derivatives and the batching of the `scan` op. Each is a scan again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pullback.arrays as xp
from pullback.core.devices import following
from pullback.core.dtypes import traits
from pullback.core.primitive import Unbatched
from pullback.core.program import Atom, Literal, Program
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.ops.assemble import resized
from pullback.ops.control import scan_op
from pullback.ops.gather import SHORT_SUM
from pullback.ops.higher_order import stage_function
from pullback.transforms import bodies
from pullback.transforms.bodies import rewired
from pullback.transforms.boundary import or_zeros
from pullback.transforms.invariants import hoisted
from pullback.transforms.linear import Pull, Tangents
from pullback.transforms.masks import Mask, cut, merge, partition, present, without_none
from pullback.transforms.programs import Split, batch_program, jvp_program, transpose_program, vjp_programs
from pullback.transforms.sums import Scattered, Total, separated, sparse_outputs

# The backward loop stacks the pieces of a constant's cotangent, and adds them up afterwards, unless they
# would have more elements than this and than the constant. Then it adds each to a carry.
_MAX_STACKED = 1 << 22


def loop(
    body: Program,
    fixed: Sequence[Tensor],
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    *,
    length: int,
    reverse: bool,
) -> Sequence[Tensor]:
    """The last carry and the stacked outputs."""
    count = len(body.outputs)
    if not length or not (count or body.has_effects):
        return [*init, *(views.zeros(y.with_shape((0, *y.shape))) for y in body.output_specs[len(init) :])]
    prelude, body = hoisted(bodies.with_an_output(body), len(fixed))
    fixed = prelude.evaluate(*fixed)
    layout = {"consts": len(fixed), "carries": len(init)}
    return scan_op(*fixed, *init, *xs, body=body, **layout, length=length, reverse=reverse)[:count]


def row_spec(x: Tensor) -> Spec:
    return x.spec.with_shape(x.shape[1:])


@scan_op.def_joint_jvp
def _jvp(
    tangents: Tangents, *operands: Tensor, body: Program, consts: int, carries: int, **steps: Any
) -> tuple[Sequence[Tensor], Tangents]:
    pushed, values, active, live = bodies.pushed_body(body, operands, tangents, consts, carries)
    parts = cut(values, consts + sum(active[:consts]), carries + sum(live[:carries]))
    found = dict(zip(bodies.side_by_side(live, carries), loop(pushed, *parts, **steps)))
    ys, ts = cut([found[i] for i in sorted(found)], len(live))
    return ys, merge(ts, live)


@scan_op.def_batch
def _batch(
    batched: Mask, *operands: Tensor, body: Program, consts: int, carries: int, **steps: Any
) -> list[Tensor | Unbatched]:
    size, carry = bodies.batch_size(operands, batched), slice(consts, consts + carries)
    mask = bodies.settled(batched, carry, lambda mask: batch_program(body, mask, size)[1])
    mapped, has = batch_program(body, mask, size, mask[carry] + (False,) * (len(body.outputs) - carries))
    fixed, init, xs = cut(bodies.with_batch(operands, batched, mask, size), consts, carries)
    xs = [xp.moveaxis(x, 0, 1) if b else x for x, b in zip(xs, mask[carry.stop :])]
    return [
        Unbatched(y) if not b else y if i < carries else xp.moveaxis(y, 1, 0)
        for i, (y, b) in enumerate(zip(loop(mapped, fixed, init, xs, **steps), has))
    ]


class _Residuals(NamedTuple):
    values: list[Tensor]
    stacked: list[bool]  # which of them have a row for each step


def _saving(
    body: Program, wanted: Sequence[Atom], parts: Sequence[Sequence[Tensor]], **steps: Any
) -> tuple[Sequence[Tensor], _Residuals]:
    """Run a loop. Gives its results, and the values of the `wanted` atoms.

    No value is stacked that is the same at every step, or that an operand or a result holds already.
    """
    fixed, init, xs = parts
    prelude, body = hoisted(rewired(body, outputs=[*body.outputs, *wanted]), len(fixed))
    fixed = prelude.evaluate(*fixed)
    outputs, wanted = cut(body.outputs, len(body.outputs) - len(wanted))
    same: dict[Atom, Tensor] = dict(zip(body.inputs, fixed))
    same.update((atom, atom.tensor) for atom in wanted if isinstance(atom, Literal))
    stacked: dict[Atom, Tensor] = dict(zip(body.inputs[len(fixed) + len(init) :], xs))
    held = {*same, *stacked, *outputs[len(init) :]}
    body = rewired(body, outputs=[*outputs, *(atom for atom in dict.fromkeys(wanted) if atom not in held)])
    results = loop(body, fixed, init, xs, **steps)
    stacked.update(zip(body.outputs[len(init) :], results[len(init) :]))
    values = stacked | same
    return results[: len(outputs)], _Residuals([values[a] for a in wanted], [a not in same for a in wanted])


class _ConstantSums:
    """How the backward loop adds up the cotangents that its steps give to the constants."""

    def __init__(self, split: Split, specs: Sequence[Spec], length: int) -> None:
        owners = [i for i, found in enumerate(split.found) if found]  # the input that each output is for
        self._specs, self._found = specs, split.found
        self._sparse = tuple(i < len(specs) and s for i, s in zip(owners, sparse_outputs(split.backward)))
        self._backward = separated(split.backward, self._sparse)
        self._owners = [owners[site.output] for site in self._backward.sites]  # of each piece
        sizes = [length * updates.size for updates in self._backward.piece_specs[::2]]
        self._stacked = [size <= max(_MAX_STACKED, specs[i].size) for size, i in zip(sizes, self._owners)]
        carried = {*partition(owners, self._sparse).rest, *partition(self._owners, self._stacked).rest}
        self._carried = [i in carried for i in range(len(specs))]
        self._wide = length > SHORT_SUM

    def first(self) -> list[Tensor]:
        """The carries. A long sum is kept in a dtype in which it does not drift."""
        specs = partition(self._specs, self._carried).marked
        return [views.zeros(x.with_dtype(traits(x.dtype).accumulates_in) if self._wide else x) for x in specs]

    def step(
        self, sums: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], Tangents]:
        """Pull one step back. Gives the new sums, the pieces to stack, and the other inputs' cotangents."""
        whole, values = cut(self._backward.program.evaluate(*inputs), self._sparse.count(False))
        outputs = merge(whole, [not sparse for sparse in self._sparse])
        terms, others = cut(merge(outputs, self._found), len(self._specs))
        totals = dict(zip(partition(range(len(terms)), self._carried).marked, sums))
        for i, term in enumerate(terms):
            if term is not None:
                totals[i] += term.astype(totals[i].dtype)
        stacked, added = partition(zip(self._owners, self._backward.pieces(values)), self._stacked)
        for i, piece in added:
            totals[i] = views.reshaped(piece.onto(totals[i]), self._specs[i].shape)
        return [*totals.values()], [x for _, piece in stacked for x in (piece.updates, piece.at)], others

    def last(self, sums: Sequence[Tensor], stacks: Sequence[Tensor]) -> Tangents:
        """The cotangent of each constant."""
        totals = [Total(x.shape) for x in self._specs]
        for i, carry in zip(partition(range(len(totals)), self._carried).marked, sums):
            totals[i].add(carry.astype(self._specs[i].dtype))
        sites = partition(zip(self._owners, self._backward.sites), self._stacked).marked
        for (i, site), updates, at in zip(sites, stacks[::2], stacks[1::2]):
            totals[i].add(
                Scattered(_end_to_end(updates, site.axis), _end_to_end(at, site.axis), site.axis, site.shape)
            )
        return [total.value() if total else None for total in totals]


def _end_to_end(rows: Tensor, axis: int) -> Tensor:
    """Stacked rows, joined along an axis of theirs."""
    length, *shape = rows.shape
    return views.reshaped(xp.moveaxis(rows, 0, axis), resized(tuple(shape), axis, length * shape[axis]))


@scan_op.def_vjp
def _vjp(
    given: Mask, *operands: Tensor, body: Program, consts: int, carries: int, length: int, reverse: bool
) -> tuple[Sequence[Tensor], Pull]:
    carry = slice(consts, consts + carries)
    active = bodies.settled(tuple(given), carry, lambda mask: vjp_programs(body, mask).live)
    split = vjp_programs(body, active)
    atoms = (*split.forward.inputs, *split.forward.outputs)
    results, residuals = _saving(
        rewired(split.forward, outputs=split.forward.outputs[: len(body.outputs)]),
        [atoms[i] for i in split.saved],
        cut(operands, consts, carries),
        length=length,
        reverse=reverse,
    )
    rows, shared = partition(*residuals)

    def filled(cotangents: Tangents, specs: Sequence[Spec], mask: Mask) -> list[Tensor]:
        return [or_zeros(ct, spec) for ct, spec in partition(zip(cotangents, specs), mask).marked]

    def pull(cotangents: Tangents) -> Tangents:
        """The backward loop carries the sums for the constants, and the cotangent of each active carry."""
        sums = _ConstantSums(split, body.input_specs[:consts], length)
        seeds = [ct if live else None for ct, live in zip(cotangents, split.live)][carries:]

        def step(*values: Tensor) -> list[Tensor]:
            totals, state, saved, incoming = cut(values, len(first), len(last), len(rows))
            cts = [*merge(state, active[carry]), *merge(incoming, present(seeds))]
            inputs = [*merge(saved, residuals.stacked, shared), *filled(cts, body.output_specs, split.live)]
            totals, pieces, others = sums.step(totals, inputs)
            earlier = filled(others[:carries], body.input_specs[carry], active[carry])
            return [*totals, *earlier, *without_none(others[carries:]), *pieces]

        with following([*residuals.values, *cotangents]):
            first, last = sums.first(), filled(cotangents[:carries], body.input_specs[carry], active[carry])
            init, xs = [*first, *last], [*rows, *without_none(seeds)]
            staged = stage_function(step, [*(x.spec for x in init), *map(row_spec, xs)])
            pulled = loop(*staged, init, xs, length=length, reverse=not reverse)
            reached = (*active[carry], *split.found[carry.stop :])
            totals, others, stacks = cut(pulled, len(first), sum(reached))
            return [*sums.last(totals, stacks), *merge(others, reached)]

    return results, pull


@scan_op.def_transpose()
def _transpose(cotangents: Tangents, *operands: Spec | Tensor, **params: Any) -> Tangents:
    body, carry = params["body"], slice(params["consts"], params["consts"] + params["carries"])
    given = tuple(isinstance(x, Spec) for x in operands)
    transpose_program(
        body, bodies.settled(given, carry, lambda mask: jvp_program(body, mask)[1])
    )  # or raises
    return bodies.transposed(scan_op, cotangents, operands, params)
