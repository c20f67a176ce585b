"""Contractions that apply small operators to one large state, one after another, become a `gate_chain`.

The chain keeps their order, and takes in the contractions that give the operators' gradients.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.layout import reordered
from pullback.compiler.target import GateLimits, Target
from pullback.core.dtypes import is_inexact
from pullback.core.program import Atom, Equation, Program, Var
from pullback.core.spec import Shape, dense_strides
from pullback.ops import views
from pullback.ops.contract import contract_op
from pullback.ops.gates import Kind, Stage, Tile, Wire, choose_tile, gate_chain
from pullback.ops.gemm import extent

_REACH = 64  # equations between two links of a chain. What needs the first waits for the second
_MAX_WIRES = 2  # of a stage, once neighbouring axes are merged


class _Link(NamedTuple):
    """One way to see a contraction as a stage."""

    stage: Stage
    state: Atom
    operand: Atom
    result: Var


def _has_small_side(equation: Equation, limits: GateLimits) -> bool:
    """Whether a contraction has the sizes of a stage: two states, and one small tensor."""
    small, first, second = sorted(atom.spec.size for atom in (*equation.inputs, *equation.outputs))
    fits = small <= limits.max_side**2 and first == second and first in limits.states
    return fits and is_inexact(equation.outputs[0].spec.dtype)


def _links(equation: Equation, limits: GateLimits) -> list[_Link]:
    if equation.op is not contract_op or not _has_small_side(equation, limits):
        return []
    atoms, conj, found = (*equation.inputs, *equation.outputs), equation.params["conj"], []
    terms = [
        {k: (size, stride) for k, size, stride in zip(term, shape, dense_strides(shape)) if size != 1}
        for term, shape in zip(equation.params["labels"], (atom.spec.shape for atom in atoms))
    ]
    for i in range(2):
        for kind, large, small in (Kind.APPLY, 2, 1 - i), (Kind.OVERLAP, 1 - i, 2):
            if list(terms[i].values()) != list(terms[large].values()):
                continue
            pairs = [(t, s) for t, s in zip(terms[large], terms[i]) if t != s]
            if not pairs or sorted(terms[small]) != sorted(k for pair in pairs for k in pair):
                continue
            wires = _merged(
                [Wire(*terms[i][s], terms[small][t][1], terms[small][s][1]) for t, s in pairs[::-1]]
            )
            stage = Stage(kind, wires, (conj[i], conj[1 - i]))
            if stage.size <= limits.max_side and len(wires) <= _MAX_WIRES:
                found.append(_Link(stage, atoms[i], atoms[1 - i], equation.outputs[0]))
    return found


def _merged(wires: Sequence[Wire]) -> tuple[Wire, ...]:
    merged: list[Wire] = []
    for wire in wires:
        if merged and wire[1:] == tuple(merged[-1].size * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * wire.size)
        else:
            merged.append(wire)
    return tuple(merged)


def _in_place(program: Program, limits: GateLimits) -> Program:
    """With each operator's new axes in the places of those that it sums over. `tensordot` moves them."""
    others = (e for e in program.equations if e.op is not contract_op and e.op is not views.transpose)
    fixed, orders = set(program.outputs).union(*(e.inputs for e in others)), dict[Atom, Shape]()
    for equation in program.equations:
        op, inputs, outputs, params = equation
        if op is not contract_op or outputs[0] in fixed or not _has_small_side(equation, limits):
            continue
        i = int(inputs[1].spec.size > inputs[0].spec.size)
        state, gate, out = (params["labels"][k] for k in (i, 1 - i, 2))
        summed, new = [k for k in gate if k not in out], [k for k in gate if k not in state]
        if len(summed) == len(new) == len(gate) / 2 and outputs[0].spec.size == inputs[i].spec.size:
            becomes, term = (
                dict(zip(summed, new)),
                [state[k] for k in orders.get(inputs[i], range(len(state)))],
            )
            orders[outputs[0]] = tuple([out.index(becomes.get(k, k)) for k in term])
    return reordered(program, orders)


class _Joiner:
    def __init__(self, program: Program, limits: GateLimits) -> None:
        self.limits, self.pending = limits, list(program.equations[::-1])
        self.links = {id(equation): _links(equation, limits) for equation in program.equations}
        self.bases: dict[Atom, Atom] = {}  # of reshaped values
        self.uses = Counter[Atom]()  # of each value, in any shape
        for op, inputs, outputs, _ in program.equations:
            if op is views.reshape:
                self.bases[outputs[0]] = self.base(inputs[0])
            else:
                self.uses.update(map(self.base, inputs))
        self.uses.update(map(self.base, program.outputs))

    def base(self, atom: Atom) -> Atom:
        return self.bases.get(atom, atom)

    def tile(self, chain: Sequence[_Link]) -> Tile | None:
        limits, state = self.limits, chain[0].state.spec
        wires = (wire for link in chain for wire in link.stage.wires)
        run, wanted = (
            limits.run_bytes // state.dtype.itemsize,
            max(limits.min_tile, state.size // limits.tiles),
        )
        tile = choose_tile(wires, state.size, run, wanted, limits.max_tile)
        return tile if tile and 2 * extent(tile.inside) > limits.min_tile else None

    def follow(self, first: _Link) -> tuple[list[_Link], list[Equation], list[Equation], int]:
        """The chain from `first`, what may go ahead of it, what must wait, and the count of all those."""
        chain, ahead, waiting, made = [first], list[Equation](), list[Equation](), set[Atom]([first.result])
        state, taken = first.result if first.stage.kind is Kind.APPLY else self.base(first.state), (0, 0, 0)
        for count, equation in enumerate(reversed(self.pending), 1):
            links = self.links[id(equation)]
            link = next((k for k in links if self.base(k.state) is state and k.operand not in made), None)
            if link and len(chain) < self.limits.max_stages and self.tile([*chain, link]):
                chain.append(link)
                state = link.result if link.stage.kind is Kind.APPLY else state
                taken = len(ahead), len(waiting), count
            elif link or count > taken[2] + _REACH or equation.op.has_effects(equation.params):
                break
            elif made.isdisjoint(equation.inputs):
                ahead.append(equation)
                continue
            else:
                waiting.append(equation)
            made.update(equation.outputs)
        return chain, ahead[: taken[0]], waiting[: taken[1]], taken[2]

    def joined(self, chain: Sequence[_Link]) -> Equation:
        inner = Counter(self.base(link.state) for link in chain)
        stages, results = [], []
        for stage, _, _, result in chain:
            stages.append(stage)
            if stage.kind is Kind.OVERLAP or self.uses[result] > inner[result]:
                stages += [Stage(Kind.KEEP)] * (stage.kind is Kind.APPLY)
                results.append(result)
        params = {
            "stages": tuple(stages),
            "tile": self.tile(chain),
            "results": tuple(y.spec for y in results),
        }
        return Equation(
            gate_chain, (chain[0].state, *(link.operand for link in chain)), tuple(results), params
        )

    def equations(self) -> list[Equation]:
        equations: list[Equation] = []
        while self.pending:
            first = self.pending.pop()
            options = [self.follow(link) for link in self.links[id(first)]]
            chain, ahead, waiting, count = max(options, key=lambda o: len(o[0]), default=([], [], [], 0))
            if len(chain) < 2:
                equations.append(first)
            else:
                equations += *ahead, self.joined(chain)
                self.pending[-count:] = waiting[::-1]
        return equations


def join_gates(program: Program, target: Target) -> Program:
    """An equal program that passes over each large state fewer times."""
    limits, products = target.gates, (e for e in program.equations if e.op is contract_op)
    if not limits or sum(_has_small_side(equation, limits) for equation in products) < 2:
        return program
    equations = _Joiner(joined := _in_place(program, limits), limits).equations()
    if not any(equation.op is gate_chain for equation in equations):
        return program
    return Program(joined.inputs, joined.constants, equations, joined.outputs).pruned()
