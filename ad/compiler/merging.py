"""Moving a kernel up into the one that writes its operand.

The fuser walks backwards, so a value with two readers joins the earlier one, and the later stays a kernel of
its own. If that reads each element just where it is computed, and waits for nothing else, the two are one.
So they are if it only copies a small slice, as a probe in a simulation does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from pullback.compiler.addressing import ZERO, Affine, Index, along, flat
from pullback.compiler.assembly import Part
from pullback.compiler.group import Group
from pullback.compiler.storage import reshape_roots
from pullback.core.program import Atom, Equation, Var
from pullback.ops import views

Step = Group | Equation
Renaming = Mapping[int, int]  # from the dimensions of one kernel to those of another
_NEAR = 4  # steps that a kernel may move up. Its results live that much longer, as a checkpoint's must not
_SMALL_SLICE = 16  # times smaller than its value; for a larger one, a kernel of its own stores faster


def _reads(group: Group) -> Iterator[tuple[Atom, Index | None]]:
    """What a kernel takes from memory, and where."""
    computed = {(member.equation.outputs[0], member.at) for member in group.members}
    operands = [operand for member in group.members for operand in member.operands]
    return (read for read in (*operands, *(r.source for r in group.results)) if read not in computed)


def _renamed(index: Index, dims: Renaming) -> Index:
    return tuple(Affine(a.offset, tuple(sorted((dims[d], c) for d, c in a.terms))) for a in index)


def _renaming(reader: Group, index: Index, writer: Group, at: Index) -> Renaming | None:
    """Under which the reader's `index` of a value runs like the writer's, if both cover their kernels."""
    dims = {a.terms[0][0]: b.terms[0][0] for a, b in zip(index, at) if len(a.terms) == len(b.terms) == 1}
    complete = sorted(dims) == list(reader.dims) and sorted(dims.values()) == list(writer.dims)
    return dims if complete and all(reader.sizes[d] == writer.sizes[dims[d]] for d in dims) else None


def _absorb(writer: Group, reader: Group, reads: Sequence[tuple[Atom, Index | None]]) -> bool:
    """Give the reader's work to the writer, whose results it `reads`, if that is possible."""
    written: dict[Atom, Index] = {r.var: r.at for r in writer.results if not (r.reducer or r.pick)}
    pairs = [(index, written[atom]) for atom, index in reads if index is not None and atom in written]
    if len(pairs) < len(reads):
        return False
    dims = next(filter(None, (_renaming(reader, index, writer, at) for index, at in pairs)), None)
    if dims is None or any(_renamed(index, dims) != at for index, at in pairs):
        return False
    columns = None if reader.columns is None else tuple(dims[dim] for dim in reader.columns)
    # Sums of columns are laid out in the order of the dimensions.
    if columns is not None and (writer.columns not in (None, columns) or list(columns) != sorted(columns)):
        return False
    if not writer.has_room_for(reader):
        return False

    for member in reversed(reader.members):
        operands = [(atom, index and _renamed(index, dims)) for atom, index in member.operands]
        writer.members.insert(0, member._replace(at=_renamed(member.at, dims), operands=operands))
    for result in reversed(reader.results):
        (atom, index), over = result.source, frozenset(dims[dim] for dim in result.over)
        source = atom, _renamed(index, dims)
        writer.results.insert(0, result._replace(at=_renamed(result.at, dims), over=over, source=source))
    writer.columns = writer.columns if columns is None else columns
    writer.wanted |= reader.wanted - written.keys()
    writer.weight += reader.weight
    writer.ops += reader.ops
    writer.reductions += reader.reductions
    writer.held += reader.held
    writer.strided |= reader.strided
    return True


def _pick(writer: Group, reader: Group, reads: Sequence[tuple[Atom, Index | None]]) -> bool:
    """Let the writer store the slice that is all that the reader makes, if that is so."""
    (atom, index), (result, *others) = reads[0], reader.results
    whole = [r for r in writer.results if r.var is atom and len(r.over) == len(writer.sizes)]
    moves = all(member.equation.op in (views.slice_, views.reshape) for member in reader.members)
    if (
        index is None
        or others
        or result.reducer
        or not (whole and moves)
        or whole[0].reducer
        or whole[0].pick
    ):
        return False
    if not (writer.target.gathers_freely and writer.has_room(0)):
        return False
    terms = [term for axis in index for term in axis.terms]
    in_order = [dim for dim, _ in terms] == list(reader.dims) and all(len(axis.terms) <= 1 for axis in index)
    if not in_order or _SMALL_SLICE * result.var.spec.size > atom.spec.size:
        return False
    shape = tuple(reader.sizes[axis.terms[0][0]] if axis.terms else 1 for axis in index)
    if flat(result.at, result.var.spec.shape) != flat(along(shape, reader.dims), shape):
        return False
    steps = tuple(axis.terms[0][1] if axis.terms else 1 for axis in index)
    part = Part(Var(atom.spec.with_shape(shape)), tuple(axis.offset for axis in index), steps)
    writer.results.insert(0, whole[0]._replace(var=result.var, at=(ZERO,) * len(result.at), pick=part))
    return True


def merged(steps: Sequence[Step], aliases: Sequence[Equation], outputs: Collection[Atom]) -> list[Step]:
    """The steps, in order, with each kernel inside the last one that it waits for, where that can be."""
    roots = reshape_roots(aliases)

    def root(atom: Atom) -> Atom:
        return roots.get(atom, atom)

    kept: list[Step] = []
    writers: dict[Atom, int] = {}
    uses = Counter(map(root, outputs))
    for step in steps:
        if isinstance(step, Equation):
            uses.update(map(root, step.inputs))
            writers.update(dict.fromkeys(step.outputs, len(kept)))
            kept.append(step)
            continue
        reads = [(atom, index, writers.get(root(atom), -1)) for atom, index in _reads(step)]
        place = max((at for _, _, at in reads), default=-1)
        writer = kept[place] if place >= 0 else None
        latest = [(atom, index) for atom, index, at in reads if at == place]
        near = writer if isinstance(writer, Group) and len(kept) - place <= _NEAR else None
        if near and (_absorb(near, step, latest) or _pick(near, step, latest)):
            reads = [read for read in reads if read[2] != place]
        else:
            place = len(kept)
            kept.append(step)
        uses.update(root(atom) for atom, _, _ in reads)
        writers.update(dict.fromkeys((result.var for result in step.results), place))
    for step in kept:
        if isinstance(step, Group):  # what only the absorbed kernels read need not be stored
            step.results = [result for result in step.results if uses[result.var]] or step.results
    return kept
