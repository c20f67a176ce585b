"""Quick forms of a kernel's arithmetic.

A product in which zero absorbs NaN spends most of its time on that test, and a backward pass is made of
such products. The plain one differs only by giving NaN. So a stretch of arithmetic is computed plainly, and
again with care in the rare case that a NaN came of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pullback.compiler.loops.form import Assign, Block, If, Read, Statement, blocks, nodes_read, walk
from pullback.compiler.loops.tidy import with_blocks
from pullback.compiler.loops.writer import Writer
from pullback.compiler.region import Node
from pullback.core.dtypes import DType, bool_
from pullback.ops import scalar
from pullback.ops.elementwise import Elementwise

PLAIN = {scalar.zmul: scalar.multiply, scalar.zdiv: scalar.divide}
_KEEPS_NAN = {scalar.add, scalar.subtract, scalar.multiply, scalar.negative, *PLAIN}
_LEAST = 4  # such products in a stretch, from which one test costs less than theirs
_SHARED = 1.5  # products for each test that is left
_SPARSE = 12  # nodes for each of them, past which their tests are not worth compiling a stretch twice


def telling(nodes: Sequence[Node], stretch: Sequence[int]) -> list[int]:
    """Few of these maps, of which one is NaN if any plain product is."""
    last: dict[int, bool] = {}
    for number in stretch:
        op, sources = nodes[number].detail[0], [arg for arg in nodes[number].args if arg in last]
        if op in PLAIN or (sources and op in _KEEPS_NAN):
            last |= dict.fromkeys(sources, False) | {number: True}
    return [number for number, is_last in last.items() if is_last]


class _Splitter:
    def __init__(self, w: Writer, body: Block) -> None:
        self.w, self.nodes = w, w.nodes
        self.reads = Counter(node for statement in walk(body) for node in nodes_read(statement, w.nodes))

    def block(self, block: Block) -> Block:
        """A stretch is what follows from those products, up to the first statement that has to read it."""
        done: list[Statement] = []
        stretch: dict[int, None] = {}
        for statement in block:
            reads = not stretch.keys().isdisjoint(nodes_read(statement, self.nodes))
            if isinstance(statement, int) and (node := self.nodes[statement]).kind == "map":
                if reads or node.detail[0] in PLAIN:
                    stretch[statement] = None
                    continue
            elif reads or blocks(statement):
                done += self.split([*stretch])
                stretch = {}
            done.append(with_blocks(statement, self.block))
        return (*done, *self.split([*stretch]))

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def mapped(self, op: Elementwise, dtype: DType, *args: int) -> Node:
        template = op.lowering(self.w.backend, self.nodes[args[0]].dtype)
        return Node("map", dtype, args, (op, template), False)

    def copied(self, stretch: Sequence[int], plain: bool) -> dict[int, int]:
        copies: dict[int, int] = {}
        for number in stretch:
            node = self.nodes[number]
            args, op = tuple(copies.get(arg, arg) for arg in node.args), PLAIN.get(node.detail[0])
            copies[number] = self.add(
                self.mapped(op, node.dtype, *args) if op and plain else node._replace(args=args)
            )
        return copies

    def split(self, stretch: Sequence[int]) -> Sequence[Statement]:
        products = sum(self.nodes[number].detail[0] in PLAIN for number in stretch)
        tested = telling(self.nodes, stretch)
        if products < max(_LEAST, len(stretch) / _SPARSE, _SHARED * len(tested)):
            return stretch
        inside = Counter(arg for number in stretch for arg in self.nodes[number].args)
        cells = {n: self.w.cells(self.nodes[n].dtype)[0] for n in stretch if self.reads[n] > inside[n]}
        plain, careful = self.copied(stretch, True), self.copied(stretch, False)
        tests = [self.add(self.mapped(scalar.not_equal, bool_, plain[n], plain[n])) for n in tested]
        doubt = tests[0]
        for test in tests[1:]:
            tests.append(doubt := self.add(self.mapped(scalar.bitwise_or, bool_, doubt, test)))
        for number, cell in cells.items():
            self.nodes[number] = Node("scalar", cell.dtype, (), Read(cell), False)

        def computing(copies: dict[int, int]) -> Block:
            return (*copies.values(), *(Assign(cell, copies[number]) for number, cell in cells.items()))

        return (*computing(plain), *tests, If(doubt, computing(careful), (), rare=True), *cells)


def with_quick_forms(w: Writer, body: Block) -> Block:
    """An equal body. The writer's nodes change, so it can write no more."""
    return _Splitter(w, body).block(body)
