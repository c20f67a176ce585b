"""Where a loop's carries live, so that no turn copies one: they are updated in place, or they rotate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.region import Region, Space, fused
from pullback.compiler.storage import Storage, reshape_roots
from pullback.core.program import Atom, Equation, Program, Var
from pullback.ops import views


class Ring(NamedTuple):
    """Carries that pass `size` buffers round. At the next turn, each has the buffer of the one before it.

    The first takes the last buffer: the last carry's, or a spare one that the body has just filled. So a
    carry that is updated in place is a ring of 1, one that is computed anew a ring of 2, and the pair in
    `(old, now) -> (now, new)` a ring of 3.
    """

    carries: tuple[int, ...]
    size: int


def rings(body: Program, state: Sequence[Var], storage: Storage) -> list[Ring]:
    """The rings of a scheduled body that takes `state`, and gives the next one as its first outputs."""
    number = {var: i for i, var in enumerate(state)}
    ends = [storage.root(atom) for atom in body.outputs[: len(state)]]
    heir = {i: i for i, end in enumerate(ends) if end is state[i]}  # the carry that next has i's buffer
    for i, end in enumerate(ends):
        if end in number:
            heir.setdefault(number[end], i)

    found, inherits, left = [], set(heir.values()), set(range(len(state)))
    for first in sorted(left, key=inherits.__contains__):  # chains from their heads, and then cycles
        members, carry = [], first
        while carry in left:
            left.remove(carry)
            members.append(carry)
            carry = heir.get(carry, first)
        if members:
            found.append(Ring(tuple(members), len(members) + (first not in inherits)))
    return found


def with_own_buffers(program: Program, count: int) -> Program:
    """With a copy for each of the last `count` outputs that is an input or an earlier output. Copies fuse."""
    first = len(program.outputs) - count
    taken: set[Atom] = {*program.inputs, *program.outputs[:first]}
    equations, outputs = list(program.equations), list(program.outputs)
    for i, atom in enumerate(program.outputs[first:], first):
        if atom in taken and atom.spec.size:
            outputs[i] = copy = Var(atom.spec)
            equations.append(Equation(views.broadcast, (atom,), (copy,), {"shape": atom.spec.shape}))
        taken.add(atom)
    return Program(program.inputs, program.constants, equations, outputs)


def updating_in_place(body: Program, state: Sequence[Var]) -> Program:
    """The scheduled body, in which a fused kernel may write a carry's next value over its present one."""
    roots = reshape_roots(body.equations)
    present = {roots.get(atom, atom): var for var, atom in zip(state, body.outputs)}

    def marked(equation: Equation) -> Equation:
        region, space = equation.params["region"], equation.params["space"]
        operands = [roots.get(atom, atom) for atom in equation.inputs]
        pairs = tuple(
            (result, operands.index(present[var]))
            for result, var in enumerate(equation.outputs)
            if present.get(var) in operands
            and _reads_where_it_writes(region, space, operands.index(present[var]), len(operands) + result)
        )
        space = space._replace(overwrites=pairs, looped=True)
        return equation._replace(params=equation.params | {"space": space})

    equations = [marked(equation) if equation.op is fused else equation for equation in body.equations]
    return Program(body.inputs, body.constants, equations, body.outputs)


def _reads_where_it_writes(region: Region, space: Space, source: int, target: int) -> bool:
    """Whether each element of one buffer is read only once, just before that of the other is written."""
    for node in region.nodes:
        # A row may be read again after a reduction, and idle threads repeat others' guards.
        if node.kind in ("reduce", "guard") or (node.kind == "lookup" and node.detail[0] == source):
            return False
    (sink,) = (sink for sink in region.sinks if space.accesses[sink.access].buffer == target)
    written = space.accesses[sink.access]._replace(buffer=source)
    return sink.kind == "store" and all(a == written for a in space.accesses if a.buffer == source)
