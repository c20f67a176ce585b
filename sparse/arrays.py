"""The sparse array classes."""

from __future__ import annotations

import contextlib
import math
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    DType,
    as_axis,
    following,
    is_complex,
    is_inexact,
    is_staging,
    operand,
    real_of,
)
from pullback.sparse import pairs, patterns
from pullback.sparse.ops import TRANSPOSED, Layout, product
from pullback.sparse.parsing import Parts, as_matrix_shape, is_scipy, is_traced, parsed
from pullback.sparse.segments import segment_sum


def issparse(x: object) -> bool:
    """Whether `x` is one of pullback's sparse arrays."""
    return isinstance(x, sparray)


def is_any_sparse(x: object) -> bool:
    return isinstance(x, sparray) or is_scipy(x)


def as_sparse(x: Any) -> sparray:
    """A traced dense matrix keeps its zeros, which may have derivatives."""
    if is_traced(x) and x.ndim == 2:
        return csr_array((x.reshape(-1), tuple(np.indices(x.shape).reshape(2, -1))), shape=x.shape)
    return x if isinstance(x, sparray) else csr_array(x)


class sparray:
    """A sparse matrix. Make a `csr_array`, a `csc_array` or a `coo_array`, from any of:

    - a dense matrix, another sparse array, or one of SciPy's;
    - `(data, (rows, columns))`, where duplicates add up;
    - `(data, indices, indptr)`, for the compressed formats;
    - a shape, for zeros.

    It is immutable. As a pytree, its leaves are `data` and the two arrays of its pattern.
    """

    format: ClassVar[Layout]
    ndim = 2
    tree_pattern = 1, 2  # the leaves that a derivative keeps, so that it is a sparse array too
    __array_ufunc__ = None  # so that NumPy's operators leave the work to ours
    data: Tensor
    shape: tuple[int, int]
    _rows: Tensor
    _columns: Tensor

    def __init__(
        self, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, *, device: Any = None
    ) -> None:
        name = type(self).__name__
        if type(self) is sparray:
            raise pb.DTypeError("sparray is only a base class; make a csr_array, csc_array or coo_array")
        shape = None if shape is None else as_matrix_shape(name, shape)
        with following(pb.tree.leaves(arg1)) if device is None else pb.default_device(device):
            if not isinstance(arg1, sparray):
                layout, *parts = parsed(name, self.format, arg1, shape, dtype)
                arg1 = _CLASSES[layout]._of(*parts)  # type: ignore[arg-type]
            made = arg1.asformat(self.format)
        if shape not in (None, made.shape):
            raise pb.ShapeError(f"{name}: shape={shape} does not match the matrix's {made.shape}")
        made = made if dtype is None else made.astype(dtype)
        vars(self).update(vars(made if device is None else made.to_device(device)))

    @classmethod
    def _of(cls, data: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Self:
        made = object.__new__(cls)
        made.data, made._rows, made._columns, made.shape = data, rows, columns, shape
        return made

    def tree_flatten(self) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int]]:
        return (self.data, self._rows, self._columns), self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, int], leaves: Any) -> Self:
        data, rows, columns = leaves
        return cls._of(data, rows, columns, shape)

    def _parts(self) -> Parts:
        return Parts(self.format, self.data, self._rows, self._columns, self.shape)

    # What it is

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def device(self) -> Any:
        return self.data.device

    @property
    def nnz(self) -> int:
        """The length of `data`."""
        return self.data.size

    def __repr__(self) -> str:
        if not isinstance(self.data, Tensor):
            return f"{type(self).__name__}({self.data!r}, shape={self.shape})"
        return f"<{type(self).__name__} of shape {self.shape}, with {self.nnz} {self.dtype} entries>"

    def __array__(self, *_: object, **__: object) -> Any:
        raise pb.DTypeError(f"a {type(self).__name__} is not dense; use todense(), or to_scipy()")

    def __getitem__(self, _: object) -> NoReturn:
        raise pb.DTypeError(
            f"a {type(self).__name__} cannot be indexed; use todense(), diagonal() or a product"
        )

    # Conversions

    def with_data(self, data: Any) -> Self:
        """The same pattern with other entries. This is the way to make it a function of `data`."""
        with following([self._rows]):
            values = pb.asarray(data)
        if values.shape != self.data.shape:
            raise pb.ShapeError(f"with_data: the pattern has {self.nnz} entries; got {values.spec}")
        return self._of(values, self._rows, self._columns, self.shape)

    def astype(self, dtype: Any) -> Self:
        return self.with_data(self.data.astype(dtype))

    def to_device(self, device: Any) -> Self:
        return self.tree_unflatten(self.shape, [x.to_device(device) for x in self.tree_flatten()[0]])

    def tocoo(self) -> coo_array:
        if isinstance(self, coo_array):
            return self
        if self.format == "csc":
            return self.T.tocoo().T  # type: ignore[return-value]
        with following([self._rows]):
            data = pb.where(pb.arange(self.nnz) < self._rows[-1], self.data, pb.zeros_like(self.data))
            return coo_array._of(data, patterns.expanded(self._rows, self.nnz), self._columns, self.shape)

    def tocsr(self) -> csr_array:
        if isinstance(self, csr_array):
            return self
        entries = self.tocoo()
        with following([self._rows]):
            by_rows = patterns.compressed(entries.data, entries.row, entries.col, *self.shape)
        return csr_array._of(*by_rows, self.shape)

    def tocsc(self) -> csc_array:
        return self.T.tocsr().T  # type: ignore[return-value]

    def asformat(self, format: str | None) -> sparray:
        if format not in (None, *TRANSPOSED):
            raise pb.ArgumentError(f"the sparse format must be 'csr', 'csc' or 'coo'; got {format!r}")
        return getattr(self, f"to{format or self.format}")()  # type: ignore[no-any-return]

    def todense(self) -> Tensor:
        entries = self.tocoo()
        with following([self._rows]):
            zeros = pb.zeros(self.shape, dtype=self.dtype)
            return zeros.at[entries.row, entries.col].add(entries.data) if self.nnz else zeros

    toarray = todense

    def to_scipy(self) -> Any:
        """A copy on the host, as SciPy's array of the same format."""
        import scipy.sparse

        data, rows, columns = (np.array(x.detach().to_device("cpu")) for x in self.tree_flatten()[0])
        parts = {"csr": (columns, rows), "csc": (rows, columns), "coo": ((rows, columns),)}[self.format]
        return getattr(scipy.sparse, type(self).__name__)((data, *parts), shape=self.shape)

    # Views and reductions

    @property
    def T(self) -> sparray:
        return _CLASSES[TRANSPOSED[self.format]]._of(self.data, self._columns, self._rows, self.shape[::-1])

    mT = T

    @property
    def mH(self) -> sparray:
        return self.T.conj()

    def transpose(self) -> sparray:
        return self.T

    def conj(self) -> Self:
        return self.with_data(self.data.conj())

    conjugate = conj

    @property
    def real(self) -> Self:
        return self.with_data(self.data.real)

    @property
    def imag(self) -> Self:
        return self.with_data(self.data.imag)

    def diagonal(self, k: int = 0) -> Tensor:
        entries, length = self.tocoo(), max(min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0)), 0)
        with following([self._rows]):
            if not (length and self.nnz):
                return pb.zeros(length, dtype=self.dtype)
            on = entries.col - entries.row == k
            places = pb.minimum(entries.col if k < 0 else entries.row, length - 1)
            return segment_sum(pb.where(on, entries.data, pb.zeros_like(entries.data)), places, length)

    def trace(self, offset: int = 0) -> Tensor:
        return pb.sum(self.diagonal(offset))

    def sum(self, axis: int | None = None) -> Tensor:
        if axis is None:
            return pb.sum(self.tocoo().data)
        matrix = self if as_axis("sum", axis, 2) else self.T
        with following([self._rows]):
            return matrix._times(
                pb.ones(matrix.shape[1], dtype=self.dtype if is_inexact(self.dtype) else pb.int64)
            )

    # Arithmetic

    def _times(self, x: Tensor) -> Tensor:
        if not x.ndim or x.shape[0 if x.ndim == 1 else -2] != self.shape[1]:
            raise pb.ShapeError(f"sparse product: a matrix of shape {self.shape} cannot multiply {x.spec}")
        dtype, height = pb.result_type(self.dtype, x.dtype), self.shape[0]
        if x.ndim == 1:
            return self._times(x.reshape(x.size, 1)).reshape(height)
        if x.ndim > 2:
            wide = pb.moveaxis(x, -2, 0)
            flat = self._times(wide.reshape(self.shape[1], math.prod(wide.shape[1:])))
            return pb.moveaxis(flat.reshape(height, *wide.shape[1:]), 0, -2)
        if not (self.nnz and x.size):
            return pb.zeros((height, x.shape[1]), dtype=dtype)
        if not is_inexact(dtype):
            entries = self.tocoo()
            terms = entries.data[:, None] * x[entries.col]
            return segment_sum(terms, entries.row, height)
        if is_complex(dtype) and not is_complex(self.dtype):  # cheaper than making the entries complex
            parts = pb.stack([x.real, x.imag], axis=-1).astype(real_of(dtype))
            both = self._times(parts.reshape(self.shape[1], -1)).reshape(height, x.shape[1], 2)
            return pb.complex(both[..., 0], both[..., 1])
        data, x = self.data.astype(dtype), x.astype(dtype)
        return product(data, self._rows, self._columns, x, layout=self.format, height=height)

    def _times_sparse(self, other: sparray) -> sparray:
        if self.shape[1] != other.shape[0]:
            raise pb.ShapeError(f"sparse product: the shapes {self.shape} and {other.shape} do not fit")
        shape, terms = (self.shape[0], other.shape[1]), None
        if not (self.nnz and other.nnz):
            return csr_array(shape, dtype=pb.result_type(self.dtype, other.dtype))
        if is_staging():
            with contextlib.suppress(pb.TracerError):
                terms = pairs.terms_on_host(self._parts(), other._parts())
        data, rows, columns = terms or pairs.terms_on_device(
            self.tocoo()._parts(), other.tocoo().tocsr()._parts()
        )
        return csr_array((data, (rows, columns)), shape=shape)

    def __matmul__(self, other: Any) -> Any:
        if hasattr(other, "matvec"):
            return NotImplemented
        with following([self.data, self._rows, other]):
            return (
                self._times_sparse(as_sparse(other)) if is_any_sparse(other) else self._times(operand(other))
            )

    dot = __matmul__

    def __rmatmul__(self, other: Any) -> Any:
        with following([self.data, self._rows, other]):
            if is_any_sparse(other):
                return as_sparse(other) @ self
            x = operand(other)
            return self.T._times(x) if x.ndim < 2 else self.T._times(x.mT).mT

    def _same_shape(self, name: str, other: sparray) -> None:
        if other.shape != self.shape:
            raise pb.ShapeError(f"sparse {name}: the shapes {self.shape} and {other.shape} must be equal")

    def __add__(self, other: Any) -> Any:
        if hasattr(other, "matvec"):
            return NotImplemented
        with following([self.data, self._rows, other]):
            if not is_any_sparse(other):
                if isinstance(other, int | float) and other == 0:  # with which `sum` starts
                    return self
                if not operand(other).ndim:
                    raise pb.DTypeError(
                        "adding a number to a sparse array would fill it; use todense() first"
                    )
                return self.todense() + other
            other = as_sparse(other)
            self._same_shape("sum", other)
            if type(other) is type(self) and other._rows is self._rows and other._columns is self._columns:
                return self.with_data(self.data + other.data)
            a, b = self.tocoo(), other.tocoo()
            data, rows, columns = (pb.concat(pair) for pair in zip(a.tree_flatten()[0], b.tree_flatten()[0]))
            return coo_array._of(data, rows, columns, self.shape).tocsr()

    __radd__ = __add__

    def __neg__(self) -> Self:
        return self.with_data(-self.data)

    def __sub__(self, other: Any) -> Any:
        return self + (-other if not isinstance(other, list) else -operand(other))

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _sampled(self, name: str, other: Any) -> Tensor:
        """The values of `other` at this array's entries."""
        if is_any_sparse(other):
            other = as_sparse(other)
            self._same_shape(name, other)
            mine, theirs = self.tocoo(), other.tocoo().tocsr().tocoo()
            if not theirs.nnz:
                return pb.zeros(self.nnz, dtype=theirs.dtype)
            wanted, places = (m.row.astype(pb.int64) * self.shape[1] + m.col for m in (mine, theirs))
            order = pb.argsort(places)  # unused entries are zeros, and stay behind their equals
            found = order[pb.minimum(pb.searchsorted(places[order], wanted), theirs.nnz - 1)]
            return pb.where(places[found] == wanted, theirs.data[found], pb.zeros((), dtype=theirs.dtype))
        x = operand(other)
        if not x.ndim:
            return x
        if x.ndim > 2 or any(size not in (1, own) for size, own in zip(x.shape[::-1], self.shape[::-1])):
            raise pb.ShapeError(f"sparse {name}: {x.spec} does not broadcast to the shape {self.shape}")
        entries, x = self.tocoo(), pb.atleast_2d(x)
        return operand(x[entries.row if x.shape[0] != 1 else 0, entries.col if x.shape[1] != 1 else 0])

    def multiply(self, other: Any) -> Self:
        """The product entry by entry, with a number, a dense array that broadcasts, or a sparse array."""
        with following([self.data, self._rows, other]):
            return self.with_data(
                self.data * (other if np.isscalar(other) else self._sampled("multiply", other))
            )

    __mul__ = __rmul__ = multiply

    def __truediv__(self, other: Any) -> Self:
        if is_any_sparse(other):
            raise pb.DTypeError("dividing by a sparse array divides by its zeros; use todense() first")
        with following([self.data, self._rows, other]):
            return self.with_data(
                self.data / (other if np.isscalar(other) else self._sampled("divide", other))
            )


@pb.tree.register
class csr_array(sparray):
    """Compressed rows: row `i` has `data[indptr[i]:indptr[i + 1]]`, in the columns at those `indices`."""

    format = "csr"

    @property
    def indptr(self) -> Tensor:
        return self._rows

    @property
    def indices(self) -> Tensor:
        return self._columns


@pb.tree.register
class csc_array(sparray):
    """Compressed columns, which is what the transpose of a `csr_array` has."""

    format = "csc"

    @property
    def indptr(self) -> Tensor:
        return self._columns

    @property
    def indices(self) -> Tensor:
        return self._rows


@pb.tree.register
class coo_array(sparray):
    """Entries `data` at `row` and `col`, in any order. Duplicates add up."""

    format = "coo"

    @property
    def row(self) -> Tensor:
        return self._rows

    @property
    def col(self) -> Tensor:
        return self._columns

    @property
    def coords(self) -> tuple[Tensor, Tensor]:
        return self._rows, self._columns


_CLASSES: dict[Layout, type[sparray]] = {"csr": csr_array, "csc": csc_array, "coo": coo_array}
