"""Chooses the order of the axes of the values between contractions, so that few need permuting.

A contraction reads and writes any order, but not at any speed. Values that only contractions, elementwise
ops and total reductions touch are free to change theirs. The search sees the whole program, so a value's
order suits its uses in the backward pass too.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pullback.compiler.simplify import source
from pullback.compiler.target import Target
from pullback.core.program import Atom, Equation, Program, Var
from pullback.core.spec import Shape
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.contract import contract, contract_op, numbered
from pullback.ops.elementwise import Elementwise
from pullback.ops.gemm import Conj, Labels, gemm_labels
from pullback.ops.guard import guard_op
from pullback.ops.reduce import Reduction

_SMALL = 1 << 14  # elements; permuting fewer costs less than finding out whether to
_RUN = 16  # elements that must be consecutive for memory to move at full speed
_SWEEPS = 4  # over all values; later ones seldom change an order


class _Layout:
    """The order that some values of one shape share: their present axes, outermost first."""

    def __init__(self, atom: Atom, fixed: bool) -> None:
        self.size, self.axes = atom.spec.size, tuple(range(atom.spec.ndim))
        self.free = not fixed and atom.spec.ndim > 1 and self.size >= _SMALL
        self.order: Shape | None = None if self.free else self.axes
        self.uses: list[tuple[_Contraction, int]] = []

    def cost(self, order: Shape) -> float:
        self.order = order
        return sum([contraction.cost() for contraction, _ in self.uses])

    def improve(self) -> bool:
        """Takes the best of the orders that its contractions suggest, and says whether that is a change."""
        before = self.order
        if before and not self.cost(before):
            return False
        suggested = (order for contraction, i in self.uses for order in contraction.suggestions(i))
        self.order = min(dict.fromkeys([before or self.axes, *suggested]), key=self.cost)
        return self.order != before

    def neighbours(self) -> Iterator[_Layout]:
        return (other for contraction, _ in self.uses for other in contraction.layouts if other is not self)


class _Contraction:
    """One equation. A label's role is the position of the tensor that lacks it, or -1 for a batch label."""

    def __init__(self, equation: Equation, layouts: Sequence[_Layout], target: Target) -> None:
        self.labels, self.conj, self.layouts = equation.params["labels"], equation.params["conj"], layouts
        shapes = (atom.spec.shape for atom in (*equation.inputs, *equation.outputs))
        self.sizes = {k: n for term, shape in zip(self.labels, shapes) for k, n in zip(term, shape)}
        self.roles = {k: next((i for i in range(3) if k not in self.labels[i]), -1) for k in self.sizes}
        sides = [math.prod(n for k, n in self.sizes.items() if self.roles[k] == i) for i in range(3)]
        self.matrices = min(sides) > 2
        work, memory = math.prod(self.sizes.values()), sum(layout.size for layout in layouts)
        self.handicap = 0.0 if sides[2] == 1 else math.inf  # of not being a GEMM
        if target.strided_rate:
            self.handicap = max(work / target.strided_rate, memory) - max(work / target.gemm_rate, memory)
        self.may_loop = layouts[2].size >= target.min_looped_product
        self._costs: dict[tuple[Shape | None, ...], float] = {}
        for position, layout in enumerate(layouts):
            layout.uses.append((self, position))

    def _term(self, i: int) -> list[int] | None:
        order = self.layouts[i].order
        return None if order is None else [self.labels[i][axis] for axis in order]

    def cost(self) -> float:
        """The elements that are moved in vain, as far as the orders that are chosen so far decide that."""
        key = tuple([layout.order for layout in self.layouts])
        if key not in self._costs:
            copied, scattered = self._waste()
            self._costs[key] = min(2 * copied, scattered + self.handicap) + (copied + scattered) / 16
        return self._costs[key]

    def _waste(self) -> tuple[float, float]:
        """What a GEMM would have to permute, and what a strided kernel would lose to short runs."""
        weights, roles = [layout.size for layout in self.layouts], self.roles
        terms = {i: [k for k in t if self.sizes[k] > 1] for i in range(3) if (t := self._term(i)) is not None}
        moved, scattered = set[int](), 0.0
        for i, term in terms.items():
            groups = [(role, list(group)) for role, group in itertools.groupby(term, roles.__getitem__)]
            batch_inside = bool(groups) and groups[-1][0] < 0
            if batch_inside or len(groups) > len(dict(groups)):
                moved.add(i)
                if self.matrices:
                    scattered += weights[i] * self._shortfall([] if batch_inside else groups[-1][1])
        for i, j in itertools.combinations(terms, 2):
            first, second = ([k for k in terms[t] if roles[k] in (3 - i - j, -1)] for t in (i, j))
            if first != second:
                common = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first[::-1], second[::-1]))
                scattered += min(weights[i], weights[j]) * self._shortfall([k for k, _ in common])
                first, second = (sorted(term, key=roles.__getitem__) for term in (first, second))
                if first != second and not {i, j} & moved:
                    moved.add(min(i, j, key=weights.__getitem__))
        if moved and len(terms) == 3 and self.may_loop:  # a loop of GEMMs may spare a permutation
            given = tuple(terms[0]), tuple(terms[1]), tuple(terms[2])
            moved = {
                i for i, term in enumerate(gemm_labels(given, self.sizes, self.conj)) if term != given[i]
            }
        return sum([weights[i] for i in moved]), scattered

    def _shortfall(self, run: Sequence[int]) -> float:
        return 3 * max(0, 1 / math.prod([self.sizes[k] for k in run]) - 1 / _RUN)

    def suggestions(self, i: int) -> Iterator[Shape]:
        """Orders for the tensor at position `i` that suit this contraction."""
        layout, axis_of = self.layouts[i], {label: axis for axis, label in enumerate(self.labels[i])}
        own = layout.order or layout.axes
        # Within a group, follow the tensor that shares it, or else keep together what other uses group.
        fallbacks = [own]
        for other, position in layout.uses:
            ranked = sorted(own, key=[other.roles[k] for k in other.labels[position]].__getitem__)
            fallbacks += tuple(ranked), tuple(ranked[::-1])
        role_of, groups, batches = [self.roles[k] for k in self.labels[i]], [], []
        for j in (j for j in range(3) if j != i):
            term, sources = self._term(j), fallbacks
            if term is not None:
                shared = tuple([axis_of[k] for k in term if k in axis_of])
                yield *(axis for axis in own if axis not in shared), *shared
                sources = [shared, own] if self.layouts[j].size * 4 > layout.size else [shared, *fallbacks]
            groups.append(dict.fromkeys(tuple([a for a in s if role_of[a] == 3 - i - j]) for s in sources))
            batches.append(tuple([a for a in sources[0] if role_of[a] < 0]))
        for batch, first, second in itertools.product(dict.fromkeys(batches), *groups):
            yield from (batch + first + second, batch + second + first)


def _search(layouts: Sequence[_Layout]) -> None:
    """Spreads out from the largest value along the heaviest links, then lets each value improve in turn."""
    number = {layout: i for i, layout in enumerate(layouts)}
    queue = [(-layout.size / 4, i) for layout, i in number.items()]
    for layout, i in number.items():
        queue += [(-min(layout.size, other.size), i) for other in layout.neighbours() if not other.free]
    heapq.heapify(queue)
    while queue:
        layout = layouts[heapq.heappop(queue)[1]]
        if layout.order is None:
            layout.improve()
            for other in layout.neighbours():
                if other.order is None:
                    heapq.heappush(queue, (-min(layout.size, other.size), number[other]))
    pending = dict.fromkeys(layouts)
    for _ in range(_SWEEPS):
        changed = [layout for layout in pending if layout.improve()]
        pending = {
            other: None for layout in changed for other in (layout, *layout.neighbours()) if other.free
        }


def _ignores_order(equation: Equation) -> bool:
    """Whether the equation holds if its values that have axes, which share a shape, are permuted alike."""
    op, result = equation.op, equation.outputs[0].spec
    if isinstance(op, Reduction):
        return not result.ndim
    plain = isinstance(op, Elementwise) and op is not guard_op  # a guard reports the first place that fails
    return (plain or op is views.broadcast) and all(
        x.spec.shape in ((), result.shape) for x in equation.inputs
    )


def _layouts(program: Program) -> dict[Atom, _Layout]:
    leader: dict[Atom, Atom] = {}

    def find(atom: Atom) -> Atom:
        while (parent := leader.setdefault(atom, atom)) is not atom:
            leader[atom] = atom = leader[parent]
        return atom

    fixed: list[Atom] = [*program.inputs, *program.constants, *program.outputs]
    for equation in program.equations:
        atoms = (*equation.inputs, *equation.outputs)
        if _ignores_order(equation):
            for first, second in itertools.pairwise(find(atom) for atom in atoms if atom.spec.ndim):
                leader[find(first)] = find(second)
        elif equation.op is contract_op:
            leader.update((atom, find(atom)) for atom in atoms)
        else:
            fixed += atoms
    pinned = set(map(find, fixed))
    roots = {atom: find(atom) for atom in list(leader)}
    shared = {root: _Layout(root, root in pinned) for root in dict.fromkeys(roots.values())}
    return {atom: shared[root] for atom, root in roots.items()}


@contract_op.def_rewrite
def _absorb_views(a: Tensor, b: Tensor, *, labels: Labels, conj: Conj) -> Tensor | None:
    """An operand that is a transpose or a conjugate is read from where that came from."""
    operands, terms, flags = [a, b], list(labels), list(conj)
    for i, x in enumerate(operands):
        if made := source(x, views.transpose):
            terms[i] = tuple(label for _, label in sorted(zip(made[1]["axes"], labels[i])))
        elif made := source(x, scalar.conj):
            flags[i] = not flags[i]
        else:
            continue
        operands[i] = made[0][0]
        return contract(operands[0], operands[1], terms, (flags[0], flags[1]))
    return None


def _absorb_transposes(program: Program) -> Program:
    """With each contraction whose result is only transposed writing the transposed order itself."""
    uses = Counter([*program.outputs, *(atom for equation in program.equations for atom in equation.inputs)])
    equations, position = list(program.equations), dict[Atom, int]()
    for i, (op, inputs, outputs, params) in enumerate(program.equations):
        if op is contract_op and uses[outputs[0]] == 1:
            position[outputs[0]] = i
        elif op is views.transpose and inputs[0] in position:
            made = equations[position[inputs[0]]]
            left, right, out = made.params["labels"]
            labels = left, right, tuple([out[axis] for axis in params["axes"]])
            equations[i] = made._replace(outputs=outputs, params=made.params | {"labels": labels})
    return Program(program.inputs, program.constants, equations, program.outputs).pruned()


def choose_layouts(program: Program, target: Target) -> Program:
    """An equal program with the same inputs and outputs."""
    if len(program.equations) < 2 or not any(equation.op is contract_op for equation in program.equations):
        return program
    program = _absorb_transposes(program)
    layouts = _layouts(program)
    for equation in program.equations:
        if equation.op is contract_op:
            around = [layouts[atom] for atom in (*equation.inputs, *equation.outputs)]
            if any(layout.free for layout in around):
                _Contraction(equation, around, target)
    _search([layout for layout in dict.fromkeys(layouts.values()) if layout.free and layout.uses])

    orders = {
        atom: layout.order for atom, layout in layouts.items() if layout.order not in (None, layout.axes)
    }
    return reordered(program, orders)


def reordered(program: Program, orders: Mapping[Atom, Shape]) -> Program:
    """With the axes of some values in these orders. Ops that ignore the order must see it change alike."""
    renamed = {atom: Var(atom.spec.with_shape(_permuted(atom.spec.shape, o))) for atom, o in orders.items()}
    equations = []
    for op, inputs, outputs, params in program.equations:
        if op is contract_op:
            terms = [_permuted(t, orders.get(atom)) for t, atom in zip(params["labels"], (*inputs, *outputs))]
            params = params | {"labels": numbered(terms)}
        elif op is views.broadcast and outputs[0] in renamed:
            params = params | {"shape": renamed[outputs[0]].spec.shape}
        elif op is views.transpose and inputs[0] in orders:
            axes = tuple(map(orders[inputs[0]].index, params["axes"]))
            unmoved = axes == tuple(sorted(axes))
            op, params = (
                (views.reshape, {"shape": outputs[0].spec.shape}) if unmoved else (op, {"axes": axes})
            )
        operands, results = (renamed.get(x, x) for x in inputs), (renamed.get(y, y) for y in outputs)
        equations.append(Equation(op, tuple(operands), tuple(results), params))
    return Program(program.inputs, program.constants, equations, program.outputs)


def _permuted(values: Shape, order: Shape | None) -> Shape:
    return values if order is None else tuple([values[axis] for axis in order])
