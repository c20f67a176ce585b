"""From a group of ops to one `fused` op."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from pullback.compiler.addressing import Address, Affine, flat
from pullback.compiler.graph import Graph, Value
from pullback.compiler.group import Group, Result
from pullback.compiler.region import Access, Node, Region, Sink, Space, fused
from pullback.core.dtypes import int64
from pullback.core.program import Atom, Equation, Literal, Var
from pullback.core.state import setting
from pullback.ops import views
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction

# Other literals are arguments of the kernel, so that the mean over a new length compiles nothing.
_COMPILED_IN = (0, 0.5, 1, 2, np.inf)


class _Lowering:
    def __init__(self, group: Group, by_value: set[Var]) -> None:
        self.graph, self.by_value = Graph(group.backend), by_value
        self.values: dict[tuple[Atom, Address | None], Value] = {}
        self.operands: dict[Hashable, tuple[int, Atom]] = {}
        self.accesses: dict[tuple[Atom | None, Affine], int] = {}
        with setting("trace", self.graph):
            for equation, address, addresses in reversed(group.steps):
                self.values[equation.outputs[0], address] = self.compute(equation, address, addresses)

    def operand(self, atom: Atom) -> int:
        key = atom.key if isinstance(atom, Literal) else atom
        return self.operands.setdefault(key, (len(self.operands), atom))[0]

    def access(self, atom: Atom | None, position: Affine) -> int:
        return self.accesses.setdefault((atom, position), len(self.accesses))

    def value(self, atom: Atom, address: Address | None) -> Value:
        if (atom, address) in self.values:
            return self.values[atom, address]
        dtype = atom.spec.dtype
        if isinstance(atom, Literal) and all(
            abs(part.item()) in _COMPILED_IN for part in (atom.value.real, atom.value.imag)
        ):
            return self.graph.lift(atom.tensor)
        number = self.operand(atom)
        if isinstance(atom, Literal) or atom in self.by_value:
            return self.graph.read("scalar", dtype, number)
        assert address is not None
        return self.graph.read("load", dtype, self.access(atom, flat(address, atom.spec.shape)))

    def compute(self, equation: Equation, address: Address, addresses: Sequence[Address | None]) -> Value:
        op, graph, dtype = equation.op, self.graph, equation.outputs[0].spec.dtype
        if op is views.iota:
            return Value(graph, [graph.node("index", int64, (), self.access(None, address[0]))])
        if op is views.lookup:
            position = self.value(equation.inputs[1], addresses[1])
            return graph.read("lookup", dtype, self.operand(equation.inputs[0]), position.parts)
        operands = list(map(self.value, equation.inputs, addresses))
        if isinstance(op, Reduction):
            return Value(
                graph, [graph.node("reduce", graph.nodes[p].dtype, [p], op.name) for p in operands[0].parts]
            )
        return graph.process(op, operands, equation.params) if isinstance(op, Elementwise) else operands[0]


def _merged(dims: Sequence[int], sizes: Sequence[int], strides: Sequence[dict[int, int]]) -> dict[int, int]:
    """The sizes of runs of dimensions that every access steps through evenly, by each run's last one."""
    runs: dict[int, int] = {}
    for before, dim in zip([-1, *dims], dims):
        even = before >= 0 and all(s.get(before, 0) == s.get(dim, 0) * sizes[dim] for s in strides)
        runs[dim] = sizes[dim] * (runs.pop(before) if even else 1)
    return runs


def _sink(result: Result, nodes: Sequence[int], access: int, everywhere: bool) -> Sink:
    if not result.reducer:
        return Sink("store" if everywhere else "row_store", tuple(nodes), access)
    if result.var.spec.size > 1:
        return Sink("columns", tuple(nodes), access, result.reducer)
    return Sink("total" if everywhere else "row_total", tuple(nodes), access, result.reducer)


def lower(group: Group, by_value: set[Var]) -> Equation:
    """The equation that computes the group's results."""
    lowering = _Lowering(group, by_value)
    results = group.results[::-1]
    parts = [lowering.value(*result.source).parts for result in results]
    targets = [lowering.access(r.var, flat(r.address, r.var.spec.shape)) for r in results]
    inputs, outputs = [atom for _, atom in lowering.operands.values()], [result.var for result in results]
    buffers: dict[Atom | None, int] = {None: -1} | {atom: i for i, atom in enumerate([*inputs, *outputs])}

    strides = [dict(position.terms) for _, position in lowering.accesses]
    if group.columns is None:
        rows = _merged(group.dims, group.sizes, strides)
        columns = dict([rows.popitem()] if rows else [])
    else:
        rows, columns = (
            _merged(dims, group.sizes, strides) for dims in (group.others(group.columns), group.columns)
        )
    accesses = tuple(
        Access(
            buffers[atom],
            position.offset,
            *(tuple(s.get(dim, 0) for dim in dims) for dims in (rows, columns)),
        )
        for (atom, position), s in zip(lowering.accesses, strides)
    )

    # Expansions leave nodes that nothing reads, such as the imaginary half of a real part.
    graph = lowering.graph.nodes
    needed = {part for pair in parts for part in pair}
    for number in range(len(graph) - 1, -1, -1):
        needed.update(graph[number].args if number in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    nodes: list[Node] = []
    for kind, dtype, args, detail, _ in map(graph.__getitem__, numbers):
        args = tuple(numbers[arg] for arg in args)
        if kind in ("load", "index"):
            per_row = not any(accesses[detail[0] if kind == "load" else detail].columns)
        else:
            per_row = kind == "reduce" or all(nodes[arg].per_row for arg in args)
        nodes.append(Node(kind, dtype, args, detail, per_row))

    sinks = tuple(
        _sink(result, [numbers[part] for part in pair], target, len(result.over) == len(group.sizes))
        for result, pair, target in zip(results, parts, targets)
    )
    region = Region(tuple(nodes), sinks, tuple(atom.spec.dtype for atom in (*inputs, *outputs)))
    space = Space(tuple(rows.values()), tuple(columns.values()), accesses, tuple(lowering.graph.failures))
    params = {"region": region, "space": space, "results": tuple(var.spec for var in outputs)}
    return Equation(fused, tuple(inputs), tuple(outputs), params)
