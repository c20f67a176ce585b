"""Choosing which ops share a kernel.

The pass walks the program backwards. An op joins the earliest kernel that reads it, if every reader
there wants the same elements of it; else it becomes a result, of a kernel with its shape or a new one.
A new step goes before all that exist, so the order is always valid. Views are repeated in each reader, as
are large values that cost less to compute again than to store.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pullback.compiler import addressing
from pullback.compiler.addressing import Index, along, covering, strays
from pullback.compiler.assembly import ASSEMBLERS, parts_of
from pullback.compiler.graph import weight
from pullback.compiler.group import Group, Member, Result
from pullback.compiler.lower import lower
from pullback.compiler.merging import merged
from pullback.compiler.recompute import recipes, rounds_alike
from pullback.compiler.statistics import VIEWS, second_passes, statistics
from pullback.compiler.target import Target
from pullback.core.dtypes import is_inexact
from pullback.core.program import Atom, Equation, Program, Var
from pullback.core.registry import registry
from pullback.core.spec import Shape
from pullback.ops import assemble, scalar, views
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard_op
from pullback.ops.reduce import Reduction, reduce_prod

_IN_ORDER = (views.reshape, views.broadcast, views.slice_)  # they keep neighbours near each other
_FREE = (scalar.negative, scalar.conj, scalar.real, scalar.imag)  # they take no instruction of their own
_WINDOW = 8  # how many steps ahead a result looks for a kernel to share
_PART_NODES = 4  # that pick one part of a concatenation
_AXIS_NODES = 4  # that find an index along one axis from a flat position
_MAX_READS = 9  # of a concatenation that is not stored: a 3 by 3 stencil
_MAX_STRAYING = 1.25  # points of a large kernel for each element of a value that it computes past its ends
_MAX_REPEATS = 8  # rows for each of which a large kernel may compute one value again
_SHORT_COLUMN = 32  # terms that one thread adds up faster than a second kernel starts


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


class _Fuser:
    def __init__(self, program: Program, target: Target) -> None:
        self.target, self.statistics = target, statistics(program)
        self.second_passes = second_passes(program)
        self.recipes = recipes(program, target)
        self.made_by: dict[Atom, Equation] = {e.outputs[0]: e for e in program.equations if e.op in _IN_ORDER}
        self.pointwise_values = {e.outputs[0] for e in program.equations if isinstance(e.op, Elementwise)}
        self.steps: list[Group | Equation] = []  # last first
        self.aliases: dict[Var, Equation] = {}
        self.reads: dict[Var, dict[tuple[Group, Index], None]] = {}  # which kernels want which elements
        self.stored: dict[Var, int] = {}  # the order of the earliest step that needs the whole buffer

    def read(self, group: Group, atom: Atom, index: Index | None) -> None:
        if index is None:
            self.store(atom, group.order)
        elif isinstance(atom, Var):
            self.reads.setdefault(atom, {})[group, index] = None
        if isinstance(atom, Var):
            group.wanted.add(atom)

    def store(self, atom: Atom, order: int) -> None:
        if isinstance(atom, Var):
            self.stored[atom] = max(order, self.stored.get(atom, -1))

    def add(self, group: Group, equation: Equation, index: Index, operands: Sequence[Index | None]) -> None:
        self.join(group, Member(equation, index, list(zip(equation.inputs, operands))))

    def join(self, group: Group, member: Member) -> None:
        group.members.append(member)
        group.ops += member.equation.op not in VIEWS
        group.wanted.discard(member.equation.outputs[0])
        for atom, index in member.operands:
            self.read(group, atom, index)

    def visit(self, equation: Equation) -> None:
        op, var = equation.op, equation.outputs[0]
        if op in VIEWS or op is views.iota:
            self.view(equation)
        elif isinstance(op, Reduction) and not (op is reduce_prod and is_inexact(var.spec.dtype)):
            self.reduction(op, equation)
        elif op is views.lookup:
            self.pointwise(equation, 1)
        elif op in ASSEMBLERS:
            self.assembly(equation)
        elif isinstance(op, Elementwise) and (nodes := weight(equation, self.target.kind)) is not None:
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

    def reader(self, var: Var, may_stray: bool = False) -> tuple[Group, Index, bool] | None:
        """The kernel that may compute `var` in passing, the index there, and whether others need it too."""
        order, reads = self.deadline(var), self.reads.get(var, {})
        first = [read for read in reads if read[0].order == order]
        if len(first) != 1 or self.stored.get(var) == order:
            return None
        (group, index), shared = first[0], var in self.stored or len(reads) > 1
        if strays(index, var.spec.shape, group.sizes):
            cheap = group.count(group.dims) <= max(self.target.small, _MAX_STRAYING * var.spec.size)
            if shared or not (may_stray and cheap):
                return None
        return group, index, shared

    def keep(self, group: Group, var: Var, index: Index) -> bool:
        """Make `var` a result of `group` too, if the index allows."""
        dims = covering(index, var.spec.shape, group.sizes)
        if dims is None or not group.may_run_over(dims):
            return False
        group.results.append(Result(var, index, frozenset(dims), (var, index)))
        return True

    def hosts(self, var: Var, sizes: list[int], nodes: int, rows_too: bool) -> Iterator[tuple[Group, range]]:
        """Kernels that run early enough to make `var`, with their dimensions that have `sizes`."""
        for step in self.steps[max(self.deadline(var) + 1, len(self.steps) - _WINDOW) :][::-1]:
            if isinstance(step, Group) and step.has_room(nodes) and step.sizes[: len(sizes)] == sizes:
                dims = range(len(sizes))
                if step.sizes == sizes or (rows_too and step.may_run_over(dims)):
                    yield step, dims
        self.steps.append(group := Group(len(self.steps), sizes, self.target))
        yield group, group.dims

    def as_result(self, var: Var, nodes: int) -> tuple[Group, Index]:
        group, dims = next(self.hosts(var, _squeezed(var.spec.shape), nodes, rows_too=True))
        index = along(var.spec.shape, dims)
        group.results.append(Result(var, index, frozenset(dims), (var, index)))
        return group, index

    def view(self, equation: Equation) -> None:
        op, var = equation.op, equation.outputs[0]
        left: dict[tuple[Group, Index], None] = {}
        for group, index in self.reads.pop(var, ()):
            operands = [addressing.through_view(equation, index) for _ in equation.inputs]
            if None in operands:
                left[group, index] = None
            else:
                self.add(group, equation, index, operands)
        if var not in self.stored and (not left or self.looked_up(equation, list(left))):
            return
        self.reads[var] = left
        if op is views.reshape:
            self.aliases[var] = equation
            self.store(equation.inputs[0], self.deadline(var))
        elif op is views.transpose and var.spec.size >= self.target.min_transposed:
            self.alone(equation)
        else:
            group, index = self.as_result(var, 0)
            self.add(
                group, equation, index, [addressing.through_view(equation, index) for _ in equation.inputs]
            )

    def looked_up(self, reshape: Equation, reads: Sequence[tuple[Group, Index]]) -> bool:
        """Serve the reads of a reshape that merges the axes of a view, as `repeat` does, without a copy."""
        (x,), (var,) = reshape.inputs, reshape.outputs
        source, window = addressing.window_on(x, self.made_by)
        nodes = _AXIS_NODES * len(window.shape)
        copies = window.position != addressing.window_on(x, {})[1].position
        # A small part of a value may be cheaper to compute than the whole is to store.
        if not (self.target.gathers_freely and copies and 1 < source.spec.size <= 2 * var.spec.size):
            return False
        if not all(group.has_room(nodes) for group, _ in reads):
            return False
        for group, index in reads:
            group.weight += nodes
            self.join(group, Member(reshape, index, [(source, None)], window))
        return True

    def pointwise(self, equation: Equation, nodes: int) -> None:
        (var,) = equation.outputs
        homes = self.repeaters(var)
        if not homes:
            homes = self.scalar_repeaters(equation, nodes)
            if var in self.stored or self.reads.get(var) or not homes:
                homes.append(self.in_passing(equation, nodes) or self.as_result(var, nodes))
        for group, index in homes:
            group.weight += nodes
            if equation.op is views.lookup:
                self.add(group, equation, index, [None, index])
            else:
                operands = [(x, addressing.broadcast_operand(index, x.spec.shape)) for x in equation.inputs]
                self.join(group, Member(equation, index, operands, repeated=len(homes) > 1))

    def assembly(self, equation: Equation) -> None:
        (var,), parts = equation.outputs, parts_of(equation)
        nodes, size = _PART_NODES * len(parts), var.spec.size
        has_plan = bool(registry.cell(equation.op, self.target.kind).plan)
        # Its own plan skips the gaps of a strided part, and writes a small part in place.
        sparse = not all(part.is_dense for part in parts)
        in_place = equation.op is assemble.update_slice and size > 2 * parts[-1].atom.spec.size
        copies = has_plan and size >= self.target.min_assembled
        if len(parts) > self.target.max_parts or (copies and (sparse or in_place)):
            return self.alone(equation)
        reads = list(self.reads.get(var, ()))
        # Like a view, it is repeated where it is read at several places, as a padded array is in a stencil.
        repeats = 1 < len(reads) <= _MAX_READS and var not in self.stored
        if not (repeats and all(group.has_room(nodes * len(reads)) for group, _ in reads)):
            home = self.in_passing(equation, nodes)
            # Its own plan would first have each part of a `roll` copied out.
            sliced = self.target.gathers_freely and all(map(self.is_slice, equation.inputs))
            if copies and not (home or sliced or self.is_mostly_computed(var, parts[-1].atom)):
                return self.alone(equation)
            reads = [home or self.as_result(var, nodes)]
        for group, index in reads:
            group.weight += nodes
            self.join(group, Member(equation, index, [(part.atom, part.within(index)) for part in parts]))

    def is_mostly_computed(self, var: Var, part: Atom) -> bool:
        """Whether a large kernel would make nearly all of `var` only to have it copied: a grid's interior."""
        is_private = part in self.pointwise_values and part not in self.stored and part not in self.reads
        return is_private and self.target.small < var.spec.size <= _MAX_STRAYING * part.spec.size

    def is_slice(self, atom: Atom) -> bool:
        return atom in self.made_by and self.made_by[atom].op is views.slice_

    def in_passing(self, equation: Equation, nodes: int) -> tuple[Group, Index] | None:
        """The kernel that reads a pointwise value, with its index there, if that may compute it too."""
        var = equation.outputs[0]
        if found := self.reader(var, may_stray=equation.op is not guard_op):
            group, index, shared = found
            free = var in self.statistics or equation.op in _FREE
            suits = group.has_room(nodes) and (free or not _repeats_much(group, var, index))
            if suits and (not shared or self.keep(group, var, index)):
                return group, index
        return None

    def repeaters(self, var: Var) -> list[tuple[Group, Index]]:
        """Every read of `var`, if computing it at each moves fewer bytes than storing it would."""
        reads, recipe = list(self.reads.get(var, ())), self.recipes.get(var)
        if not recipe or len(reads) < 2 or var in self.stored:
            return []
        # The cache passes a smaller value on. Only a stencil gains, if it then loads nothing more.
        stencil = len({group for group, _ in reads}) == 1
        if (stencil and len(recipe.sources) > 1) or not (stencil or var.spec.size >= self.target.large):
            return []

        def extra_bytes(group: Group) -> int:
            others = (self.recipes[x].sources if x in self.recipes else [x] for x in group.wanted - {var})
            return sum(x.spec.nbytes for x in recipe.sources.difference(*others))

        later = sorted((group for group, _ in reads), key=lambda group: group.order)[:-1]
        fits = all(g.has_room(recipe.nodes) and not _repeats_much(g, var, at) for g, at in reads)
        return reads if fits and sum(map(extra_bytes, later)) < len(reads) * var.spec.nbytes else []

    def scalar_repeaters(self, equation: Equation, nodes: int) -> list[tuple[Group, Index]]:
        """The wide kernels that read a cheap scalar. Each computes it, to save a launch."""
        var, reads = equation.outputs[0], self.reads.get(equation.outputs[0], {})
        if var.spec.size > 1 or nodes >= self.target.max_recomputed_nodes or not rounds_alike(equation):
            return []
        found = [(group, index) for group, index in reads if group.sizes and group.has_room(nodes)]
        for read in found:
            del reads[read]
        return found

    def reduction(self, op: Reduction, equation: Equation) -> None:
        (x,), (var,), axes = equation.inputs, equation.outputs, equation.params["axes"]
        reduced = [axis in axes for axis, size in enumerate(x.spec.shape) if size != 1]
        sizes, strided = _squeezed(x.spec.shape), reduced != sorted(reduced)
        if self.reduce_in_reader(equation, [size for size, r in zip(sizes, reduced) if r], strided):
            return
        inner = tuple(dim for dim, r in enumerate(reduced) if r)
        outer = tuple(dim for dim, r in enumerate(reduced) if not r)
        width = x.spec.size // var.spec.size
        by_rows = outer and not strided and self.target.suits_rows(var.spec.size, width, strided)
        group, dims = next(
            (group, dims)
            for group, dims in self.hosts(var, sizes, 1, rows_too=not outer)
            if not outer
            or (group.reduce_rows(inner, False) if by_rows else group.reduce_columns(outer, var.spec.nbytes))
        )
        index, source = along(var.spec.shape, outer), along(x.spec.shape, dims)
        if by_rows:
            group.results.append(Result(var, index, frozenset(outer), (var, index)))
            self.add(group, equation, index, [source])
        else:
            group.results.append(Result(var, index, frozenset(dims), (x, source), op))
            self.read(group, x, source)

    def reduce_in_reader(self, equation: Equation, sizes: list[int], strided: bool) -> bool:
        """Compute a reduction once per row of the kernel that reads it, if that kernel's rows fit."""
        (x,), (var,), params = equation.inputs, equation.outputs, equation.params
        found = self.reader(var)
        if not found or not found[0].has_room(1):
            return False
        group, index, shared = found
        rows = covering(index, var.spec.shape, group.sizes)
        if rows is None:
            return False
        columns, width = group.others(rows), x.spec.size // var.spec.size
        if not columns and group.columns is None:
            # So far the kernel only works on the reduced value, so it can gain columns. A large sum over
            # leading axes is left out, since it may yet share a pass with other readers of its operand.
            large_sum = strided and x.spec.size > self.target.small and width > _SHORT_COLUMN
            large_sum = large_sum and not (
                var in self.second_passes and width <= self.target.strided_rows.max_width
            )
            if large_sum or not self.target.suits_rows(var.spec.size, width, strided):
                return False
            columns = tuple(range(len(group.sizes), len(group.sizes) + len(sizes)))
            group.sizes += sizes
        if [group.sizes[dim] for dim in columns] != sizes or not group.reduce_rows(columns, strided):
            return False
        if shared:
            group.results.append(Result(var, index, frozenset(rows), (var, index)))
        inner = iter(along(tuple(x.spec.shape[axis] for axis in params["axes"]), columns))
        outer = (a for axis, a in enumerate(index) if not (params["keepdims"] and axis in params["axes"]))
        source = tuple(next(inner if axis in params["axes"] else outer) for axis in range(x.spec.ndim))
        self.add(group, equation, index, [source])
        return True


def _repeats_much(group: Group, var: Var, index: Index) -> bool:
    """Whether a large kernel would compute floats again for each of many rows."""
    dims = {dim for axis in index for dim, _ in axis.terms}
    if not is_inexact(var.spec.dtype) or len(group.sizes) - 1 not in dims:
        return False
    repeats = group.count(group.others(list(dims)))
    return group.count(group.dims) >= group.target.min_repeating and repeats >= _MAX_REPEATS


def fuse(program: Program, target: Target, scalars: frozenset[int]) -> Program:
    """The program with all that can be fused as `fused` ops. Inputs at `scalars` are passed by value."""
    by_value = {program.inputs[i]: Var(program.inputs[i].spec) for i in scalars}
    # As a view of its argument, a scalar gets a buffer only if some step needs one.
    fills = [Equation(views.broadcast, (host,), (var,), {"shape": ()}) for var, host in by_value.items()]
    fuser = _Fuser(program, target)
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

    for step in merged(fuser.steps[::-1], [*fuser.aliases.values()][::-1], program.outputs):
        equation = lower(step, set(by_value.values())) if isinstance(step, Group) else step
        emit_aliases(equation.inputs)
        equations.append(equation)
    emit_aliases(program.outputs)
    return Program(
        [by_value.get(var, var) for var in program.inputs], program.constants, equations, program.outputs
    )
