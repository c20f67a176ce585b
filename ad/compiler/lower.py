"""From a group of ops to one `fused` op."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from pullback.compiler.addressing import Affine, Index, Window, bounds, combine, flat, strays
from pullback.compiler.assembly import ASSEMBLERS, Part, parts_of
from pullback.compiler.graph import Graph, Value
from pullback.compiler.group import Group, Member, Result
from pullback.compiler.region import Access, Node, Region, Sink, Space, fused
from pullback.core.dtypes import int64, uint64
from pullback.core.program import Atom, Equation, Literal, Var
from pullback.core.spec import Spec, dense_strides
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction

# Other literals are arguments of the kernel, so that the mean over a new length compiles nothing.
_COMPILED_IN = (0, 0.5, 1, 2, np.inf)
_INDEX = Spec((), int64)


class _Lowering:
    def __init__(self, group: Group, by_value: set[Var]) -> None:
        self.graph, self.by_value = Graph(group.target.kind), by_value
        self.sizes, self.target = group.sizes, group.target
        self.loads: dict[tuple[int, ...], tuple[Atom, Affine]] = {}  # by their nodes
        self.values: dict[tuple[Atom, Index | None], Value] = {}
        self.operands: dict[Hashable, tuple[int, Atom]] = {}
        self.accesses: dict[tuple[Atom | None, Affine], int] = {}
        with setting("trace", self.graph):
            for member in reversed(group.members):
                self.values[member.equation.outputs[0], member.at] = self.compute(member)

    def operand(self, atom: Atom) -> int:
        key = atom.key if isinstance(atom, Literal) else atom
        return self.operands.setdefault(key, (len(self.operands), atom))[0]

    def access(self, atom: Atom | None, position: Affine) -> int:
        return self.accesses.setdefault((atom, position), len(self.accesses))

    def value(self, atom: Atom, index: Index | None) -> Value:
        if (atom, index) in self.values:
            return self.values[atom, index]
        dtype = atom.spec.dtype
        if isinstance(atom, Literal) and all(
            abs(part.item()) in _COMPILED_IN for part in (atom.value.real, atom.value.imag)
        ):
            return self.graph.lift(atom.tensor)
        number = self.operand(atom)
        if isinstance(atom, Literal) or atom in self.by_value:
            return self.graph.read("scalar", dtype, number)
        assert index is not None
        position = flat(index, atom.spec.shape)
        value = self.graph.read("load", dtype, self.access(atom, position))
        self.loads[value.parts] = atom, position
        return value

    def position(self, affine: Affine) -> Value:
        return Value(self.graph, [self.graph.node("index", int64, (), self.access(None, affine))])

    def steps(self, distance: Affine, step: int) -> Tensor:
        """How many whole steps fit a distance, if that is not negative."""
        step = abs(step)
        if step.bit_count() == 1:
            return self.position(distance) >> (step.bit_length() - 1)
        return (self.position(distance).astype(uint64) // step).astype(int64)

    def lookup(self, atom: Atom, position: Value) -> Value:
        return self.graph.read("lookup", atom.spec.dtype, self.operand(atom), position.parts)

    def through(self, window: Window, place: Affine) -> Value:
        """The position in its buffer of a window's element, given the element's flat place in the window."""
        inner = dense_strides(window.shape)
        total: Tensor = self.position(Affine(window.position.offset))
        for axis, stride in window.position.terms:
            index = self.steps(place, inner[axis])
            if axis:
                index -= self.steps(place, inner[axis - 1]) * window.shape[axis]
            total += index * stride
        return self.graph.lift(total.astype(uint64))

    def compute(self, member: Member) -> Value:
        op, graph = member.equation.op, self.graph
        if member.window:
            place = flat(member.at, member.equation.outputs[0].spec.shape)
            return self.lookup(member.operands[0][0], self.through(member.window, place))
        if op is views.iota:
            return self.position(member.at[0])
        if op is views.lookup:
            return self.lookup(member.equation.inputs[0], self.value(*member.operands[1]))
        if op in ASSEMBLERS:
            value = self.value(*member.operands[0])
            for part in parts_of(member.equation)[1:]:
                value = self.laid_over(value, part, member.at)
            return value
        operands = [self.value(atom, index) for atom, index in member.operands]
        if isinstance(op, Reduction):
            parts = operands[0].parts
            return Value(graph, [graph.node("reduce", graph.nodes[part].dtype, [part], op) for part in parts])
        rounded = self.target.rounded_products.get(operands[0].dtype)
        if op is scalar.multiply and member.repeated and rounded:
            factors = [x.parts[0] for x in operands]
            return Value(graph, [graph.node("map", operands[0].dtype, factors, (op, rounded))])
        if isinstance(op, Elementwise):
            return graph.process(op, operands, member.equation.params)
        return operands[0]  # of a view, whose index has done its work

    def inside(self, part: Part, index: Index) -> list[Tensor]:
        """The tests that `index` passes where it lies in the part."""
        shape, distances = part.atom.spec.shape, part.distance(index)
        tests: list[Tensor] = []
        for distance, size, step in zip(distances, shape, part.steps):
            (low, high), end = bounds(distance, self.sizes), (size - 1) * abs(step)
            if low < 0:
                tests.append(self.position(distance) >= 0)
            if high > end and not part.covered:
                tests.append(self.position(combine([distance], [1], -end)) <= 0)
            if size > 1 and abs(step) > 1:
                tests.append(self.steps(distance, step) * abs(step) == self.position(distance))
        return tests

    def place(self, part: Part, index: Index) -> Value:
        """The flat position in the part of an `index` that lies in it."""
        shape = part.atom.spec.shape
        total: Tensor = self.position(Affine())
        for distance, size, step, stride in zip(
            part.distance(index), shape, part.steps, dense_strides(shape)
        ):
            if size > 1:
                total += self.steps(distance, step) * self.value(
                    Literal(np.array(stride, int64), _INDEX), None
                )
        return self.graph.lift(total)

    def written(self, result: Result) -> tuple[int, ...]:
        """The nodes of a result's sink."""
        (atom, index), part = result.source, result.pick
        if not part:
            return self.value(atom, index).parts
        with setting("trace", self.graph):
            test = self.graph.lift(functools.reduce(scalar.bitwise_and, self.inside(part, index)))
            return *test.parts, *self.place(part, index).parts, *self.value(atom, index).parts

    def laid_over(self, background: Value, part: Part, index: Index) -> Value:
        """The part's value where `index` lies in it, and else `background`."""
        tests = self.inside(part, index)
        if part.is_dense:
            value = self.value(part.atom, part.within(index))
        else:
            value = self.lookup(part.atom, self.place(part, index))
        return self.either(functools.reduce(scalar.bitwise_and, tests), value, background) if tests else value

    def either(self, test: Tensor, a: Value, b: Value) -> Value:
        """`where`. Two loads from one buffer, as in `roll`, may become one from a position that it picks."""
        shared = self.as_one(test, a, b) if self.target.gathers_freely else None
        return self.graph.lift(scalar.where(test, a, b)) if shared is None else shared

    def as_one(self, test: Tensor, a: Value, b: Value) -> Value | None:
        """That choice, if the two values differ only in where they load from."""
        graph, loads = self.graph, [self.loads.get(value.parts) for value in (a, b)]
        if a.parts == b.parts:
            return a
        if loads[0] and loads[1] and loads[0][0] is loads[1][0]:
            position = scalar.where(test, self.position(loads[0][1]), self.position(loads[1][1]))
            return self.lookup(loads[0][0], graph.lift(position.astype(uint64)))
        first, second = (graph.nodes[value.parts[0]] for value in (a, b))
        if len(a.parts) > 1 or first.kind != "map" or first._replace(args=second.args) != second:
            return None
        differing = [(x, y) for x, y in zip(first.args, second.args) if x != y]
        inner = self.as_one(test, *(Value(graph, [n]) for n in differing[0])) if len(differing) == 1 else None
        if inner is None:
            return None
        args = [x if x == y else inner.parts[0] for x, y in zip(first.args, second.args)]
        return Value(graph, [graph.node("map", first.dtype, args, first.detail)])


def _merged(dims: Sequence[int], sizes: Sequence[int], strides: Sequence[dict[int, int]]) -> dict[int, int]:
    """The sizes of runs of dimensions that every access steps through evenly, by each run's last one."""
    runs: dict[int, int] = {}
    for before, dim in zip([-1, *dims], dims):
        even = before >= 0 and all(s.get(before, 0) == s.get(dim, 0) * sizes[dim] for s in strides)
        runs[dim] = sizes[dim] * (runs.pop(before) if even else 1)
    return runs


def _sink(result: Result, nodes: Sequence[int], access: int, everywhere: bool) -> Sink:
    if result.pick:
        return Sink("pick", tuple(nodes), access)
    if not result.reducer:
        return Sink("store" if everywhere else "row_store", tuple(nodes), access)
    if result.var.spec.size > 1:
        return Sink("columns", tuple(nodes), access, result.reducer)
    return Sink("total" if everywhere else "row_total", tuple(nodes), access, result.reducer)


def lower(group: Group, by_value: set[Var]) -> Equation:
    """The equation that computes the group's results."""
    lowering = _Lowering(group, by_value)
    results = group.results[::-1]
    parts = [lowering.written(result) for result in results]
    targets = [lowering.access(r.var, flat(r.at, r.var.spec.shape)) for r in results]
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

    def access(atom: Atom | None, position: Affine) -> Access:
        steps = dict(position.terms)
        row_steps, column_steps = (tuple(steps.get(dim, 0) for dim in dims) for dims in (rows, columns))
        outside = atom is not None and strays((position,), (atom.spec.size,), group.sizes)
        return Access(buffers[atom], position.offset, row_steps, column_steps, outside)

    accesses = tuple(access(atom, position) for atom, position in lowering.accesses)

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
