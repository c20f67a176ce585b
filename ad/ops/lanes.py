"""Control flow over a batch. A lane is one example, and it is active where its predicate is true.

The predicate of `cond`, and the test of `while_loop`, may have an entry for each lane, with an axis for each
of nested maps, the outermost first. The op then runs if, or while, any is true. It may skip an inactive
lane, whose results are ignored or unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback.core.dtypes import bool_, int64
from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive
from pullback.core.program import Program
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.control import cond_op, while_op
from pullback.ops.higher_order import closed_program
from pullback.ops.reduce import reduce_max, reduce_min, reduce_sum


def select(lanes: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` in the active lanes, and `b` in the others."""
    return scalar.where(views.reshaped(lanes, lanes.shape + (1,) * (a.ndim - lanes.ndim)), a, b)


# (lanes): whether any lane of the innermost map is active. A loop kernel knows that from its own lane.
any_lane = core.add(Primitive("any_lane", dtypes=[bool_], core_ranks=(1,)))
any_lane.def_decomposition(lambda lanes: reduce_max(lanes, axes=(lanes.ndim - 1,), keepdims=False))


def any_active(predicate: Tensor, kept: int = 0) -> Tensor:
    """The predicate, reduced to its first `kept` axes."""
    while predicate.ndim > kept:
        predicate = any_lane(predicate)
    return predicate


def scalar_test(test: Program) -> Program:
    """A loop's test, made to give one bool."""
    if not test.output_specs[0].ndim:
        return test
    return closed_program(lambda *xs: [any_active(test.evaluate(*xs)[0])], test.input_specs)


# (lanes, x): `x`, with the first active lane's values in the inactive ones, so that those cannot fail alone.
# The lanes are those of the innermost map: the last axis of `lanes`, whose axes are the first ones of `x`.
shelter = core.add(Primitive("shelter"))
shelter.def_infer(lambda lanes, x: x)
shelter.def_batch(lambda batched, *operands: shelter(*views.batch_all(batched, operands)))
shelter.def_jvp(lambda t, y, lanes, x: select(lanes, t[1], views.literal(0, x.dtype)))


@shelter.def_decomposition
def _shelter(lanes: Tensor, x: Tensor) -> Tensor:
    size, axes = lanes.shape[-1], (lanes.ndim - 1,)
    index, beyond = views.iota(size=size), views.literal(size, int64)
    first = index == reduce_min(scalar.where(lanes, index, beyond), axes=axes, keepdims=True)
    alone = select(first, scalar.stop_gradient(x), views.literal(0, x.dtype))
    reduce = reduce_max if x.dtype is bool_ else reduce_sum
    return select(lanes, x, reduce(alone, axes=axes, keepdims=True))


def _cond_on_any(predicate: Tensor, *operands: Tensor, **params: object) -> Sequence[Tensor]:
    return cond_op(any_active(predicate), *operands, **params) if predicate.ndim else NotImplemented


def _while_on_any(*operands: Tensor, test: Program, body: Program) -> Sequence[Tensor]:
    reduced = scalar_test(test)
    return NotImplemented if reduced is test else while_op(*operands, test=reduced, body=body)


for _backend in BackendKind:
    core.decompose(cond_op, _backend, _cond_on_any)
    core.decompose(while_op, _backend, _while_on_any)
