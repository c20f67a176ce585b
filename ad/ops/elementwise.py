"""Declaring an elementwise op: one entry gives inference, derivatives, batching and code for each backend."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.dtypes import INEXACT, Array, DType, as_dtype, complex_of
from pullback.core.engine import BackendKind
from pullback.core.primitive import Cell, F, Primitive, Rule
from pullback.core.spec import Spec, broadcast_shapes, spec_of
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError
from pullback.ops import core, views

Lowering: TypeAlias = str | Rule  # a template in the backend's language, or an expansion into other ops
Code: TypeAlias = Lowering | Mapping[str, Lowering] | None


class Elementwise(Primitive):
    """An op on each element of operands that broadcast as NumPy's do. See `elementwise`."""

    takes_any_size = True

    def __init__(
        self, name: str, dtypes: Sequence[DType], numpy: Rule, code: dict[BackendKind, Code]
    ) -> None:
        super().__init__(name, dtypes=dtypes)
        self.numpy, self.code = numpy, code
        self.complex: Rule | None = None
        self.complex_numpy: Rule | None = None  # in place of `numpy`, for complex operands
        self.operand_dtypes: Mapping[int, DType] = {}
        self.result: Callable[..., DType] | None = None
        self.infer_rule, self.batch_rule = self._infer, self._batch

    def dtype_of(self, operands: Sequence[Spec | Tensor]) -> DType:
        """The dtype that the op computes in."""
        if not self.operand_dtypes:
            return operands[0].dtype
        return next(x.dtype for i, x in enumerate(operands) if i not in self.operand_dtypes)

    def lowering(self, backend: BackendKind, dtype: DType) -> Lowering | None:
        """How a fused kernel of `backend` computes this op."""
        code = self.complex if dt.is_complex(dtype) else self.code.get(backend)
        if isinstance(code, Mapping):
            code = next(
                (c for key, c in code.items() if dtype.name == key or dtype.kind in key.split()), None
            )
        return code or self.decomposition

    def def_complex(self, rule: F) -> F:
        """`rule(*operands, **params)` is the expansion for complex operands."""
        self.complex = rule
        return rule

    def lifted(self, *operands: Tensor | builtins.complex) -> Tensor:
        """The op on tensors and Python numbers, which take the dtype of the tensors."""
        tensors = (
            x for i, x in enumerate(operands) if isinstance(x, Tensor) and i not in self.operand_dtypes
        )
        dtype = next(tensors).dtype
        return self(*(x if isinstance(x, Tensor) else views.literal(x, dtype) for x in operands))

    def builtin_cell(self, backend: BackendKind) -> Cell:
        generated = all(self.lowering(backend, dtype) for dtype in self.dtypes)
        return Cell(self._plan if backend is BackendKind.CPU else None, generated=generated)

    def _plan(self, *operands: Spec, **params: object) -> Rule:
        numpy = (dt.is_complex(self.dtype_of(operands)) and self.complex_numpy) or self.numpy
        return (lambda *arrays: numpy(*arrays, **params)) if params else numpy

    def _infer(self, *operands: Spec, **params: object) -> Spec:
        dtype = self.dtype_of(operands)
        if dtype not in self.dtypes:
            raise DTypeError(f"{self.name} is defined for {', '.join(map(str, self.dtypes))}; got {dtype}")
        for i, x in enumerate(operands):
            if x.dtype is not self.operand_dtypes.get(i, dtype):
                given = ", ".join(map(str, operands))
                raise DTypeError(f"{self.name}: the dtypes of {given} do not match; convert them with astype")
        shape = broadcast_shapes(self.name, *[x.shape for x in operands])
        return spec_of(shape, as_dtype(self.result(dtype, **params)) if self.result else dtype)

    def _batch(self, batched: Sequence[bool], *operands: Tensor, **params: object) -> Tensor:
        rank = max(x.ndim - b for x, b in zip(operands, batched))
        return self(*(views.pad_rank(x, rank) if b else x for x, b in zip(operands, batched)), **params)


def elementwise(
    name: str,
    *,
    dtypes: Sequence[DType],
    numpy: Rule,
    partials: Sequence[Rule | None] | None = None,
    jvp: Rule | None = None,
    cuda: Code = None,
    cpu: Code = None,
    expand: Rule | None = None,
    complex: Rule | None = None,
    result: Callable[..., DType] | None = None,
    operand_dtypes: Mapping[int, DType] | None = None,
) -> Elementwise:
    """Declare an op that acts on each element, and that fuses with its neighbours.

    `partials` has, per operand, `partial(y, *operands, **params)` where `y` is the result, or None
    where the derivative is zero. `jvp` is a whole rule in its place. `numpy` computes the op on the CPU.

    `cuda` and `cpu` say how a fused kernel computes it: a template, in which `{0}` is the first
    operand and `{T}` its type, or an expansion into other elementwise ops. A mapping chooses by dtype
    name or kinds, as in `{"float32": ..., "i u": ...}`. `complex` is the expansion for complex operands,
    and `expand` the one for every case that is left.

    All operands share a dtype, except those whose dtype `operand_dtypes` fixes by position. The result
    has it too, unless `result(dtype, **params)` gives another.
    """
    op = Elementwise(name, dtypes, numpy, {BackendKind.CPU: cpu, BackendKind.CUDA: cuda})
    op.decomposition, op.complex, op.result, op.operand_dtypes = expand, complex, result, operand_dtypes or {}
    op.jvp_rule = jvp if partials is None else _chain_rule(partials)
    return op


def _chain_rule(partials: Sequence[Rule | None]) -> Rule:
    def jvp(
        tangents: Sequence[Tensor | None], y: Tensor, *operands: Tensor, **params: object
    ) -> Tensor | None:
        terms = (
            _scaled(tangent, partial(y, *operands, **params))
            for tangent, partial in zip(tangents, partials, strict=True)
            if tangent is not None and partial is not None
        )
        return add_tangents(*terms)

    return jvp


def _numpy_zmul(a: Array, b: Array) -> Any:
    y = a * b
    return np.where((y != y) & ((a == 0) | (b == 0)), 0, y) if np.count_nonzero(y != y) else y


def product_jvp(t: Sequence[Tensor | None], y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return add_tangents(*(zmul(tangent, x) for tangent, x in zip(t, (b, a)) if tangent is not None))


# The product in which zero times anything, even infinity or NaN, is zero.
_ZMUL = "zmul({0}, {1})"
zmul = core.add(
    elementwise("zmul", dtypes=INEXACT, numpy=_numpy_zmul, jvp=product_jvp, cuda=_ZMUL, cpu=_ZMUL)
)


def _scaled(tangent: Tensor, partial: Tensor | complex) -> Tensor:
    """The product, in a complex dtype if either is complex, and in the precision of the tangent."""
    if type(partial) is int and partial == 1:
        return tangent
    if np.iscomplexobj(partial):
        tangent = tangent.astype(complex_of(tangent.dtype))
    return zmul.lifted(tangent, partial.astype(tangent.dtype) if isinstance(partial, Tensor) else partial)


def add_tangents(*terms: Tensor | None) -> Tensor | None:
    """The sum of the tangents that are present, or None if none is."""
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else total + term
    return total
