"""Products that cost less as parts of larger kernels, since their time is that of their memory traffic."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.compiler.splicing import spliced, staged
from pullback.compiler.target import Target
from pullback.compiler.thin import index_by_index, thin_label
from pullback.core.dtypes import Array, int64, is_inexact
from pullback.core.program import Atom, Equation, Program, Var
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.ops import assemble, scalar, views
from pullback.ops.contract import contract_op, multiplied_and_summed
from pullback.ops.elementwise import Elementwise
from pullback.ops.gemm import by_role, extent, offsets, strided_axes
from pullback.ops.gram import ALONG_COLUMNS, ALONG_ROWS, gram_product

_MAX_BETWEEN = 64  # elementwise ops between two products that may share a kernel
_ALONE = 4  # times the size at which two products gain by fusing, one does by itself
_MIN_ROWS = 64  # of a matrix, beside which a few more rows of sums or of indices cost little
_MIN_WIDTH = 4  # of its rows, since shorter ones do not fill a vector
_MIN_SAVING = 4  # the size of outer products over that of their factors, which pays for looking those up


class _Matvec(NamedTuple):
    """A product of a dense matrix with a vector."""

    matrix: Atom
    vector: Atom
    shape: tuple[int, int]
    along_rows: bool  # whether each row gives one element of the result
    conj_matrix: bool
    conj_vector: bool


def _sizes(equation: Equation) -> dict[int, int]:
    (a, b), labels = equation.inputs, equation.params["labels"]
    return dict(zip(labels[0] + labels[1], a.spec.shape + b.spec.shape))


def _as_matvec(equation: Equation, least: int) -> _Matvec | None:
    if equation.op is not contract_op or not is_inexact(equation.outputs[0].spec.dtype):
        return None
    i = int(equation.inputs[1].spec.size > equation.inputs[0].spec.size)
    if equation.inputs[i].spec.size < least:
        return None
    batch, rows, columns, inner = by_role(strided_axes(equation.params["labels"], _sizes(equation)))
    if batch or len(inner) != 1 or len(kept := rows + columns) != 1 or not kept[0].strides[i]:
        return None
    along_rows, conj = inner[0].strides[i] == 1, equation.params["conj"]
    shape = (kept[0].size, inner[0].size) if along_rows else (inner[0].size, kept[0].size)
    return _Matvec(equation.inputs[i], equation.inputs[1 - i], shape, along_rows, conj[i], conj[1 - i])


class _Products:
    def __init__(self, program: Program, target: Target) -> None:
        self.target, self.constants = target, dict(program.constants)
        self.makers: dict[Atom, Equation] = {
            y: equation for equation in program.equations for y in equation.outputs
        }
        self.uses = Counter(
            [*program.outputs, *(x for equation in program.equations for x in equation.inputs)]
        )
        whole = (e.inputs for e in program.equations if not isinstance(e.op, Elementwise))
        self.stored = set(program.outputs).union(*whole)  # likely, since more than elementwise ops read them
        self.replaced: dict[int, list[Equation]] = {}

    def replace(self, equation: Equation, f: Callable[..., Tensor], operands: Sequence[Atom]) -> None:
        result = equation.outputs[0].spec
        piece = staged(lambda *xs: [views.reshaped(f(*xs), result.shape)], operands, self.target)
        self.replaced[id(equation)] = spliced(piece, operands, equation.outputs)

    def base(self, atom: Atom, alone: bool = False) -> Atom:
        """The value that `atom` is a reshape of. If `alone`, only past values that nothing else reads."""
        while (made := self.makers.get(atom)) and made.op is views.reshape:
            if alone and self.uses[atom] > 1:
                break
            atom = made.inputs[0]
        return atom

    def share_matrix(self, second: Equation) -> None:
        """Lets `f(matrix @ vector) @ matrix` read each row once, if `f` works element by element."""
        down = _as_matvec(second, self.target.min_shared_matrix)
        if not down or down.along_rows or down.shape[0] < _MIN_ROWS or down.shape[1] < _MIN_WIDTH:
            return
        if not (found := self.first_product(down)):
            return
        (first, along), (rows, width) = found, down.shape
        row_bytes = width * down.matrix.spec.dtype.itemsize
        # The fuser holds a column's sum in two parts.
        fits = 2 * row_bytes <= self.target.max_held_bytes and self.target.suits_rows(rows, width, False)
        if fits and rows * width >= self.target.min_fused_matrix:
            for equation, product in (first, along), (second, down):
                self.replace(equation, functools.partial(_matvec, product), product[:2])
        elif row_bytes <= self.target.max_gram_bytes and not (along.conj_vector or down.conj_vector):
            weights = self.weights(down.vector, first.outputs[0])
            if weights is not None and self.uses[first.outputs[0]] == 1:
                conj = along.conj_matrix, down.conj_matrix

                def whole(matrix: Tensor, vector: Tensor, *weights: Tensor) -> Tensor:
                    spread = (views.broadcasted(views.reshaped(w, [w.size]), [rows]) for w in weights)
                    vector = views.reshaped(vector, [width])
                    return gram_product(views.reshaped(matrix, down.shape), vector, *spread, conj=conj)

                self.replace(second, whole, [down.matrix, along.vector, *weights])

    def first_product(self, down: _Matvec) -> tuple[Equation, _Matvec] | None:
        """The product with the same matrix from which the vector of `down` follows, element by element."""
        queue = [down.vector]
        for atom in queue:
            made = self.makers.get(self.base(atom))
            if not made or atom.spec.size != down.shape[0]:
                continue
            if isinstance(made.op, Elementwise) and len(queue) < _MAX_BETWEEN:
                queue += [x for x in made.inputs if x not in queue]
            elif (along := _as_matvec(made, 0)) and along.along_rows:
                same = self.base(along.matrix) is self.base(down.matrix)
                if same and along.shape == down.shape:
                    return made, along
        return None

    def weights(self, scaled: Atom, middle: Atom) -> list[Atom] | None:
        """What `middle` is multiplied by to give `scaled`, if nothing else reads the values between them."""
        scaled = self.base(scaled, alone=True)
        made = self.makers.get(scaled)
        if scaled is middle:
            return []
        if made and made.op is scalar.multiply and self.uses[scaled] == 1:
            for factor, other in made.inputs, made.inputs[::-1]:
                if self.base(factor, alone=True) is middle and other.spec.size in (1, middle.spec.size):
                    return [other]
        return None

    def open_sum(self, equation: Equation) -> None:
        """Leaves to the fuser a large product that is a weighted sum along rows, or along columns."""
        if equation.op is not contract_op or id(equation) in self.replaced:
            return
        first = equation.inputs[0].spec.size >= equation.inputs[1].spec.size
        largest = equation.inputs[not first]
        if largest.spec.size < _ALONE * self.target.min_fused_matrix or not is_inexact(largest.spec.dtype):
            return
        made = self.makers.get(self.base(largest))
        if made and isinstance(made.op, Elementwise) and self.uses[made.outputs[0]] > 1:
            return  # it is stored anyway, and its kernel may need other rows than this sum does
        axes = strided_axes(equation.params["labels"], _sizes(equation))
        axes.sort(key=lambda axis: axis.strides[not first])
        summed = [i for i, axis in enumerate(axes) if not axis.strides[2]]
        strides = [[axis.strides[i] for axis in axes if axis.strides[i]] for i in range(3)]
        in_order = extent(axes) == largest.spec.size and all(steps == sorted(steps) for steps in strides)
        if in_order and (summed == [0] or (summed == [1] and len(axes) == 2)):
            self.replace(
                equation, functools.partial(multiplied_and_summed, **equation.params), equation.inputs
            )

    def open_thin(self, equation: Equation) -> None:
        """Leaves a thin product to the elementwise kernel that makes its large matrix, or that reads it."""
        if equation.op is not contract_op or id(equation) in self.replaced:
            return
        if found := thin_label(equation, self.target.min_fused_matrix):
            label, large = found
            matrix = (*equation.inputs, *equation.outputs)[large]
            made = self.makers.get(matrix)
            beside_kernel = made is not None and isinstance(made.op, Elementwise)
            if beside_kernel or (made is equation and matrix not in self.stored):
                self.replace(
                    equation,
                    functools.partial(index_by_index, label=label, **equation.params),
                    equation.inputs,
                )

    def outer_product(self, part: Atom) -> Equation | None:
        """What makes `part`, if each of its rows is an outer product that nothing else reads."""
        made = self.makers.get(product := self.base(part, alone=True))
        if not made or made.op is not contract_op or self.uses[product] > 1 or any(made.params["conj"]):
            return None
        left, right, out = made.params["labels"]
        by_rows = left[:1] == right[:1] == out[:1] and product.spec.shape[:1] == part.spec.shape[:1]
        return made if by_rows and {*left, *right} == set(out) else None

    def spare_outer_products(self, joining: Equation) -> None:
        """Lets rows that join outer products, as gradients under `vmap` do, be computed where they are read.

        The factors are joined instead, and each column looks up its two.
        """
        result = joining.outputs[0].spec
        if result.ndim != 2 or joining.params["axis"] != 1 or result.size < self.target.large:
            return
        rows, products = result.shape[0], [self.outer_product(part) for part in joining.inputs]
        factors = [
            x for part, made in zip(joining.inputs, products) for x in (made.inputs if made else [part])
        ]
        if rows < _MIN_ROWS or sum(x.spec.size for x in factors) * _MIN_SAVING > result.size:
            return
        starts = itertools.accumulate((x.spec.size // rows for x in factors), initial=0)
        tables = []
        for part, made in zip(joining.inputs, products):
            if made:
                tables.append([next(starts) + _places(made, i) for i in range(2)])
            else:
                tables.append([next(starts) + np.arange(part.spec.shape[1])] * 2)
        first, second = np.concatenate(tables, axis=1)
        columns = {Var(Spec(first.shape, int64)): table.astype(int64) for table in (first, second)}
        self.constants |= columns
        self.replace(joining, functools.partial(_looked_up, rows), [*columns, *factors])


def _matvec(product: _Matvec, matrix: Tensor, vector: Tensor) -> Tensor:
    labels = ALONG_ROWS if product.along_rows else ALONG_COLUMNS
    operands = views.reshaped(matrix, product.shape), views.reshaped(vector, [vector.size])
    return multiplied_and_summed(*operands, labels=labels, conj=(product.conj_matrix, product.conj_vector))


def _places(outer: Equation, operand: int) -> Array:
    """For each element of a row of an outer product, where its factor is in that row of one operand."""
    labels, sizes = outer.params["labels"], _sizes(outer)
    axes = strided_axes([term[1:] for term in labels], sizes)
    return offsets(sorted(axes, key=lambda axis: axis.strides[2]), operand)


def _looked_up(rows: int, first: Tensor, second: Tensor, *factors: Tensor) -> Tensor:
    joined = assemble.concatenate(*(views.reshaped(x, (rows, x.size // rows)) for x in factors), axis=1)
    starts = views.reshaped(views.iota(size=rows), (rows, 1)) * joined.shape[1]
    a, b = (views.lookup(joined, starts + columns) for columns in (first, second))
    return scalar.where(first == second, a, a * b + views.literal(0, a.dtype))  # a sum starts from 0


def open_products(program: Program, target: Target) -> Program:
    """An equal program in which the fuser, or a `gram_product`, takes such products."""
    if not any(equation.op is contract_op for equation in program.equations):
        return program
    products = _Products(program, target)
    for equation in program.equations:
        products.share_matrix(equation)
        if equation.op is assemble.concatenate and target.gathers_freely:
            products.spare_outer_products(equation)
    for equation in program.equations:
        products.open_sum(equation)
        products.open_thin(equation)
    if not products.replaced:
        return program
    equations = [new for old in program.equations for new in products.replaced.get(id(old), [old])]
    return Program(program.inputs, products.constants, equations, program.outputs).pruned()
