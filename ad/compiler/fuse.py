"""Choosing which ops share a kernel.

The pass walks the program backwards. An op joins the earliest kernel that reads it, if every reader
there wants the same elements of it; else it becomes a result, of a kernel with its shape or a new one.
A new step goes before all that exist, so the order is always valid. Views are repeated in each reader, as
are large values that cost less to compute again than to store.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pullback.compiler import addressing
from pullback.compiler.addressing import Address, along, covering
from pullback.compiler.graph import weight
from pullback.compiler.group import Group, Result, suits_rows
from pullback.compiler.lower import lower
from pullback.compiler.recompute import LARGE, recipes
from pullback.core.engine import BackendKind
from pullback.core.program import Atom, Equation, Program, Var
from pullback.core.registry import registry
from pullback.core.spec import Shape
from pullback.ops import scalar, views
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction, reduce_prod

_VIEWS = (views.reshape, views.transpose, views.broadcast, views.slice_)
_FREE = (scalar.negative, scalar.conj, scalar.real, scalar.imag)  # they take no instruction of their own
_WINDOW = 8  # how many steps ahead a result looks for a kernel to share
_SMALL = 1 << 14  # elements, below which a launch costs more than the memory traffic


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


class _Fuser:
    def __init__(self, program: Program, backend: BackendKind) -> None:
        self.backend, self.statistics = backend, _statistics(program)
        self.recipes = recipes(program, backend)
        self.steps: list[Group | Equation] = []  # last first
        self.aliases: dict[Var, Equation] = {}
        self.reads: dict[Var, dict[tuple[Group, Address], None]] = {}  # which kernels want which elements
        self.stored: dict[Var, int] = {}  # the order of the earliest step that needs the whole buffer

    def read(self, group: Group, atom: Atom, address: Address | None) -> None:
        if address is None:
            self.store(atom, group.order)
        elif isinstance(atom, Var):
            self.reads.setdefault(atom, {})[group, address] = None
        if isinstance(atom, Var):
            group.wanted.add(atom)

    def store(self, atom: Atom, order: int) -> None:
        if isinstance(atom, Var):
            self.stored[atom] = max(order, self.stored.get(atom, -1))

    def add(
        self, group: Group, equation: Equation, address: Address, operands: Sequence[Address | None]
    ) -> None:
        group.steps.append((equation, address, operands))
        group.wanted.discard(equation.outputs[0])
        for atom, at in zip(equation.inputs, operands):
            self.read(group, atom, at)

    def visit(self, equation: Equation) -> None:
        op, var = equation.op, equation.outputs[0]
        if op in _VIEWS or op is views.iota:
            self.view(equation)
        elif isinstance(op, Reduction) and not (op is reduce_prod and var.spec.dtype.kind == "c"):
            self.reduction(equation)
        elif op is views.lookup:
            self.pointwise(equation, 1)
        elif isinstance(op, Elementwise) and (nodes := weight(equation, self.backend)) is not None:
            self.pointwise(equation, nodes)
        else:
            self.alone(equation)

    def alone(self, equation: Equation) -> None:
        for atom in equation.inputs:
            self.store(atom, len(self.steps))
        self.steps.append(equation)

    def deadline(self, var: Var) -> int:
        """The order of the earliest step that uses `var`."""
        return max([self.stored.get(var, -1), *(group.order for group, _ in self.reads.get(var, ()))])

    def reader(self, var: Var) -> tuple[Group, Address, bool] | None:
        """The kernel that may compute `var` in passing, the address there, and whether others need it too."""
        order, reads = self.deadline(var), self.reads.get(var, {})
        first = [read for read in reads if read[0].order == order]
        if len(first) != 1 or self.stored.get(var) == order:
            return None
        return *first[0], var in self.stored or len(reads) > 1

    def keep(self, group: Group, var: Var, address: Address) -> bool:
        """Make `var` a result of `group` too, if the address allows."""
        dims = covering(address, var.spec.shape, group.sizes)
        if dims is None or not group.may_run_over(dims):
            return False
        group.results.append(Result(var, address, frozenset(dims), (var, address)))
        return True

    def hosts(self, var: Var, sizes: list[int], nodes: int, rows_too: bool) -> Iterator[tuple[Group, range]]:
        """Kernels that run early enough to make `var`, with their dimensions that have `sizes`."""
        for step in self.steps[max(self.deadline(var) + 1, len(self.steps) - _WINDOW) :][::-1]:
            if isinstance(step, Group) and step.has_room(nodes) and step.sizes[: len(sizes)] == sizes:
                dims = range(len(sizes))
                if step.sizes == sizes or (rows_too and step.may_run_over(dims)):
                    yield step, dims
        self.steps.append(group := Group(len(self.steps), sizes, self.backend))
        yield group, group.dims

    def as_result(self, var: Var, nodes: int) -> tuple[Group, Address]:
        group, dims = next(self.hosts(var, _squeezed(var.spec.shape), nodes, rows_too=True))
        address = along(var.spec.shape, dims)
        group.results.append(Result(var, address, frozenset(dims), (var, address)))
        return group, address

    def view(self, equation: Equation) -> None:
        op, var = equation.op, equation.outputs[0]
        left: dict[tuple[Group, Address], None] = {}
        for group, address in self.reads.pop(var, ()):
            operands = [addressing.through_view(equation, address) for _ in equation.inputs]
            if None in operands:
                left[group, address] = None
            else:
                self.add(group, equation, address, operands)
        if not left and var not in self.stored:
            return
        self.reads[var] = left
        if op is views.reshape:
            self.aliases[var] = equation
            self.store(equation.inputs[0], self.deadline(var))
        elif (
            op is views.transpose
            and self.backend is BackendKind.CUDA
            and var.spec.size >= _SMALL
            and (registry.cell(op, self.backend).plan)
        ):
            self.alone(equation)  # a tiled kernel reads and writes whole cache lines
        else:
            group, address = self.as_result(var, 0)
            self.add(
                group,
                equation,
                address,
                [addressing.through_view(equation, address) for _ in equation.inputs],
            )

    def pointwise(self, equation: Equation, nodes: int) -> None:
        (var,), shapes = equation.outputs, [x.spec.shape for x in equation.inputs]
        for group, address in self.repeaters(var) or [self.home(equation, nodes)]:
            group.weight += nodes
            if equation.op is views.lookup:
                self.add(group, equation, address, [None, address])
            else:
                self.add(group, equation, address, [addressing.broadcast_operand(address, s) for s in shapes])

    def home(self, equation: Equation, nodes: int) -> tuple[Group, Address]:
        """The one kernel that computes a pointwise value, and its address there."""
        var = equation.outputs[0]
        if found := self.reader(var):
            group, address, shared = found
            free = var in self.statistics or equation.op in _FREE
            suits = group.has_room(nodes) and (free or not _repeats_much(group, var, address))
            if suits and (not shared or self.keep(group, var, address)):
                return group, address
        return self.as_result(var, nodes)

    def repeaters(self, var: Var) -> list[tuple[Group, Address]]:
        """Every read of `var`, if computing it at each moves fewer bytes than storing it would."""
        reads, recipe = list(self.reads.get(var, ())), self.recipes.get(var)
        if not recipe or len(reads) < 2 or var in self.stored:
            return []

        def extra_bytes(group: Group) -> int:
            others = (self.recipes[x].sources if x in self.recipes else [x] for x in group.wanted - {var})
            return sum(x.spec.nbytes for x in recipe.sources.difference(*others))

        later = sorted((group for group, _ in reads), key=lambda group: group.order)[:-1]
        fits = all(g.has_room(recipe.nodes) and not _repeats_much(g, var, at) for g, at in reads)
        return reads if fits and sum(map(extra_bytes, later)) < len(reads) * var.spec.nbytes else []

    def reduction(self, equation: Equation) -> None:
        (x,), (var,), axes = equation.inputs, equation.outputs, equation.params["axes"]
        reduced = [axis in axes for axis, size in enumerate(x.spec.shape) if size != 1]
        sizes, strided = _squeezed(x.spec.shape), reduced != sorted(reduced)
        if self.reduce_in_reader(equation, [size for size, r in zip(sizes, reduced) if r], strided):
            return
        inner = tuple(dim for dim, r in enumerate(reduced) if r)
        outer = tuple(dim for dim, r in enumerate(reduced) if not r)
        by_rows = (
            outer
            and not strided
            and suits_rows(self.backend, var.spec.size, x.spec.size // var.spec.size, False)
        )
        group, dims = next(
            (group, dims)
            for group, dims in self.hosts(var, sizes, 1, rows_too=not outer)
            if not outer
            or (group.reduce_rows(inner, False) if by_rows else group.reduce_columns(outer, var.spec.nbytes))
        )
        address, source = along(var.spec.shape, outer), along(x.spec.shape, dims)
        if by_rows:
            group.results.append(Result(var, address, frozenset(outer), (var, address)))
            self.add(group, equation, address, [source])
        else:
            group.results.append(Result(var, address, frozenset(dims), (x, source), equation.op.name))
            self.read(group, x, source)

    def reduce_in_reader(self, equation: Equation, sizes: list[int], strided: bool) -> bool:
        """Compute a reduction once per row of the kernel that reads it, if that kernel's rows fit."""
        (x,), (var,), params = equation.inputs, equation.outputs, equation.params
        found = self.reader(var)
        if not found or not found[0].has_room(1):
            return False
        group, address, shared = found
        rows = covering(address, var.spec.shape, group.sizes)
        if rows is None:
            return False
        columns, width = group.others(rows), x.spec.size // var.spec.size
        if not columns and group.columns is None:
            # So far the kernel only works on the reduced value, so it can gain columns. A large sum over
            # leading axes is left out, since it may yet share a pass with other readers of its operand.
            if (strided and x.spec.size > _SMALL and width > 32) or not suits_rows(
                self.backend, var.spec.size, width, strided
            ):
                return False
            columns = tuple(range(len(group.sizes), len(group.sizes) + len(sizes)))
            group.sizes += sizes
        if [group.sizes[dim] for dim in columns] != sizes or not group.reduce_rows(columns, strided):
            return False
        if shared:
            group.results.append(Result(var, address, frozenset(rows), (var, address)))
        inner = iter(along(tuple(x.spec.shape[axis] for axis in params["axes"]), columns))
        outer = (a for axis, a in enumerate(address) if not (params["keepdims"] and axis in params["axes"]))
        source = tuple(next(inner if axis in params["axes"] else outer) for axis in range(x.spec.ndim))
        self.add(group, equation, address, [source])
        return True


def _statistics(program: Program) -> set[Atom]:
    """The results of reductions, and what follows from them element by element: likely one value a row."""
    found: set[Atom] = set()
    for op, inputs, (var, *_), _ in program.equations:
        follows = any(x in found and x.spec.size == var.spec.size for x in inputs)
        if isinstance(op, Reduction) or (follows and (isinstance(op, Elementwise) or op in _VIEWS)):
            found.add(var)
    return found


def _repeats_much(group: Group, var: Var, address: Address) -> bool:
    """Whether a large kernel would compute floats again for each of many rows."""
    dims = {dim for axis in address for dim, _ in axis.terms}
    if var.spec.dtype.kind not in "fc" or len(group.sizes) - 1 not in dims:
        return False
    return group.count(group.dims) >= LARGE and group.count(group.others(list(dims))) >= 8


def fuse(program: Program, backend: BackendKind, scalars: frozenset[int]) -> Program:
    """The program with all that can be fused as `fused` ops. Inputs at `scalars` are passed by value."""
    by_value = {program.inputs[i]: Var(program.inputs[i].spec) for i in scalars}
    # As a view of its argument, a scalar gets a buffer only if some step needs one.
    fills = [Equation(views.broadcast, (host,), (var,), {"shape": ()}) for var, host in by_value.items()]
    fuser = _Fuser(program, backend)
    for atom in program.outputs:
        fuser.store(atom, -1)
    for equation in reversed([*fills, *program.equations]):
        fuser.visit(equation)

    equations: list[Equation] = []

    def emit_aliases(atoms: Sequence[Atom]) -> None:
        for atom in atoms:
            if isinstance(atom, Var) and (alias := fuser.aliases.pop(atom, None)):
                emit_aliases(alias.inputs)
                equations.append(alias)

    for step in reversed(fuser.steps):
        equation = lower(step, set(by_value.values())) if isinstance(step, Group) else step
        emit_aliases(equation.inputs)
        equations.append(equation)
    emit_aliases(program.outputs)
    return Program(
        [by_value.get(var, var) for var in program.inputs], program.constants, equations, program.outputs
    )
