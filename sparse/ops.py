"""The primitives: a sparse product, and a direct solve. A pattern is two operands, `rows` and `columns`.

In the layout "coo" each has a number for every entry. In "csr", `rows` has the start of each row instead, and
entries after the last row's end are unused; "csc" is its transpose. Implementations clamp what they read
from a pattern, so a malformed one never takes them out of bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    INEXACT,
    BackendKind,
    Family,
    MultiPrimitive,
    Primitive,
    Spec,
    Unbatched,
    batch_all,
    lazy,
)
from pullback.sparse.patterns import expanded

Layout = Literal["csr", "csc", "coo"]
TRANSPOSED: dict[Layout, Layout] = {"csr": "csc", "csc": "csr", "coo": "coo"}

family = Family("sparse")
# (data[..., nnz], rows, columns, x[..., n, k], layout, height) -> [..., height, k]
product = family.add(Primitive("sparse.product", dtypes=INEXACT))
# (data, rows, columns, b[n, k], layout, prepared) -> (x, singular). The layout is compressed. `prepared`
# promises sorted rows without duplicates, in which the largest entries are about 1.
direct_solve = family.add(MultiPrimitive("sparse.direct_solve", dtypes=INEXACT))


@product.def_infer
def _product_infer(data: Spec, rows: Spec, columns: Spec, x: Spec, *, layout: Layout, height: int) -> Spec:
    count = data.shape[-1]
    wanted = (height + 1 if layout == "csr" else count,), (x.shape[-2] + 1 if layout == "csc" else count,)
    if (rows.shape, columns.shape) != wanted or data.shape[:-1] != x.shape[:-2]:
        raise pb.ShapeError(
            f"sparse product: {layout} data {data} needs a pattern of shapes {wanted}; got {rows} and "
            f"{columns}. Use vmap for a batch of sparse arrays"
        )
    if rows.dtype is not columns.dtype or rows.dtype not in (pb.int32, pb.int64):
        raise pb.DTypeError(f"sparse product: a pattern is int32 or int64; got {rows} and {columns}")
    return x.with_shape((*x.shape[:-2], height, x.shape[-1]))


@product.def_transpose(3)
def _pull_operand(
    ct: Tensor, data: Tensor, rows: Tensor, columns: Tensor, x: Spec, *, layout: Layout, height: int
) -> Tensor:
    return product(data.conj(), columns, rows, ct, layout=TRANSPOSED[layout], height=x.shape[-2])


@product.def_transpose(0)
def _pull_data(
    ct: Tensor, data: Spec, rows: Tensor, columns: Tensor, x: Tensor, *, layout: Layout, height: int
) -> Tensor | None:
    """The outer product of `ct` and `x`, at the pattern's entries alone."""
    if not (ct.size and x.size):
        return None
    count, starts = data.shape[-1], {"csr": rows, "csc": columns, "coo": None}[layout]
    left = pb.take(ct, expanded(rows, count) if layout == "csr" else rows, -2, mode="clip")
    right = pb.take(x, expanded(columns, count) if layout == "csc" else columns, -2, mode="clip")
    sampled = pb.sum(left * right.conj(), axis=-1)
    return sampled if starts is None else pb.where(pb.arange(count) < starts[-1], sampled, 0)


def _in_turn(
    op: Callable[..., Any], batched: Sequence[bool], operands: Sequence[Tensor], **params: Any
) -> Any:
    def step(_: None, examples: Sequence[Tensor | None]) -> tuple[None, Any]:
        return None, op(*(x if one is None else one for x, one in zip(operands, examples)), **params)

    return pb.scan(step, None, [x if mapped else None for x, mapped in zip(operands, batched)])[1]


def _as_more_columns(f: Callable[[Tensor], Tensor], xs: Tensor) -> Tensor:
    """`f`, which treats each column alone, mapped over the first axis."""
    size, *_, width = xs.shape
    y = f(pb.moveaxis(xs, 0, -2).reshape(*xs.shape[1:-1], size * width))
    return pb.moveaxis(y.reshape(*y.shape[:-1], size, width), -2, 0)


@product.def_batch
def _product_batch(batched: Sequence[bool], *operands: Tensor, **params: Any) -> Any:
    data, rows, columns, x = operands
    if batched[1] or batched[2]:
        return _in_turn(product, batched, operands, **params)
    if not batched[0]:
        return _as_more_columns(lambda wide: product(data, rows, columns, wide, **params), x)
    data, x = batch_all((True, batched[3]), (data, x))
    return product(data, rows, columns, x, **params)


direct_solve.def_infer(lambda data, rows, columns, b, **_: (b, Spec((), pb.bool)))


@direct_solve.def_batch
def _solve_batch(batched: Sequence[bool], *operands: Tensor, **params: Any) -> Any:
    if any(batched[:3]):
        return _in_turn(direct_solve, batched, operands, **params)
    flags = []

    def solved(wide: Tensor) -> Tensor:
        x, singular = direct_solve(*operands[:3], wide, **params)
        flags.append(singular)
        return x

    return _as_more_columns(solved, operands[3]), Unbatched(flags[0])


family.implement(product, BackendKind.CPU, lazy("pullback.sparse.cpu:plan_product"))
family.native(product, lazy("pullback.sparse.cpu:product_routine"))
family.implement(product, BackendKind.CUDA, lazy("pullback.sparse.cuda:plan_product"))
family.implement(direct_solve, BackendKind.CPU, lazy("pullback.sparse.superlu:plan_solve"))
family.native(direct_solve, lazy("pullback.sparse.superlu:solve_routine"))
family.decompose(direct_solve, BackendKind.CUDA, lazy("pullback.sparse.cuda_solve:prepare_solve"))
family.implement(direct_solve, BackendKind.CUDA, lazy("pullback.sparse.cuda_solve:plan_solve"))
