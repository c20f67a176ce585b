"""A fused region: what one generated kernel computes, on any backend.

A region is a graph of real scalars over an iteration space of rows and columns. Each of the two may
have several dimensions, or none. The graph holds no size, stride or program literal, so one compiled
kernel serves many shapes: those are in the `Space` and the operands. Complex values are pairs of nodes.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from pullback.core.dtypes import DType
from pullback.core.failure import Failure
from pullback.core.primitive import MultiPrimitive
from pullback.core.spec import Shape
from pullback.ops import core
from pullback.ops.reduce import Reduction

Kind = Literal["load", "index", "lookup", "scalar", "const", "map", "reduce", "guard"]


class Node(NamedTuple):
    """One real scalar per point of the space, or per row. `args` are earlier nodes.

    | kind   | args           | detail          | value                                                   |
    |--------|----------------|-----------------|---------------------------------------------------------|
    | load   |                | (access, part)  | the element at the access; part 1 is the imaginary one  |
    | index  |                | access          | the position of the access, as int64                    |
    | lookup | position       | (operand, part) | the element at a flat position, clamped into range      |
    | scalar |                | (operand, part) | an operand that is passed by value                      |
    | const  |                | bytes           | a fixed value                                           |
    | map    | operands       | (op, template)  | the op's template for this backend                      |
    | reduce | value          | op              | that reduction, over the row's columns                  |
    | guard  | x, bad, detail | (slot, poisons) | x; if bad, `Space.failures[slot]` is recorded, and the  |
    |        |                |                 | value is NaN (0 if not a float) when `poisons` is set   |

    A lookup at an unsigned position may give any value where that is out of range.

    A node is `per_row` if it is the same in every column. `reduce` may be given such a node, and then
    counts it once per column. Maxima and minima propagate NaN.
    """

    kind: Kind
    dtype: DType
    args: tuple[int, ...]
    detail: Any
    per_row: bool


class Sink(NamedTuple):
    """One result, written at `access`. `nodes` are its parts: one, or two if it is complex.

    "store" writes each point, and "row_store" each row. "columns" reduces over the rows, for each
    column. "total" reduces over all points, and "row_total" over the rows, once each. A "pick" has two more
    nodes in front, a test and a position: it writes there, at the points that pass.
    """

    kind: Literal["store", "row_store", "columns", "total", "row_total", "pick"]
    nodes: tuple[int, ...]
    access: int
    reducer: Reduction | None = None

    @property
    def is_per_row(self) -> bool:
        return self.kind in ("row_store", "row_total")


class Region(NamedTuple):
    """The graph. `buffers` has the dtype of each operand and then each result."""

    nodes: tuple[Node, ...]
    sinks: tuple[Sink, ...]
    buffers: tuple[DType, ...]

    def summary(self) -> str:
        """The ops that it computes."""
        names = [node.detail[0].name for node in self.nodes if node.kind == "map"]
        names += [f"row {node.detail}" for node in self.nodes if node.kind == "reduce"]
        names += [f"{sink.kind} {sink.reducer}" for sink in self.sinks if sink.reducer]
        return ", ".join(dict.fromkeys(names)) or "copy"


class Access(NamedTuple):
    """A position in a dense buffer, in elements: `offset`, plus the point's indices times the strides.

    `buffer` counts operands and then results; it is -1 for an `index` node. If the position `strays`
    outside the buffer, a load must not follow it there, and may give any value.
    """

    buffer: int
    offset: int
    rows: Shape
    columns: Shape
    strays: bool = False


class Space(NamedTuple):
    """What a region needs at run time. No size is 0 or 1, and neighbouring dimensions are merged."""

    rows: Shape
    columns: Shape
    accesses: tuple[Access, ...]
    failures: tuple[Failure, ...]
    overwrites: tuple[tuple[int, int], ...] = ()  # numbers of a result and an operand that may be one buffer
    looped: bool = False  # whether a loop runs it at every step, which repays compiling it for these sizes
    backwards: bool = False  # whether it had best start at its last point
    passing: tuple[int, ...] = ()  # the buffers that the cache need not keep


# fused(*operands, region, space, results). An operand that a `scalar` node reads is a host scalar.
fused = core.add(MultiPrimitive("fused"))
fused.def_infer(lambda *operands, region, space, results: results)
