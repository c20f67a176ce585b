"""The operators and methods of `Tensor`, which only declares their types."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.arrays import (
    conversion,
    cumulative,
    datatypes,
    elementwise as ew,
    formulas,
    indexing,
    manipulation,
    matrices,
    moments,
    padding,
    products,
    protocols,
    reductions,
    searching,
    sorting,
)
from pullback.arrays.numbers import as_python
from pullback.arrays.promotion import is_number
from pullback.arrays.shortcuts import Binary, Unary, of_one, of_two, planned, planned_pair
from pullback.core.devices import Device, resolve
from pullback.core.dtypes import DTypeLike
from pullback.core.primitive import Primitive
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError
from pullback.ops import scalar

_OPERANDS = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple)


def _unary(function: Unary) -> Unary:
    return lambda self: as_python(function, self) if self.weak else function(self)


def _binary(function: Binary, op: Primitive | None = None, reflected: bool = False) -> Binary:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        a, b = (other, self) if reflected else (self, other)
        return as_python(function, a, b) if self.weak and is_number(other) else function(a, b)

    return of_two(op, method, reflected) if op else method


def _both(function: Binary, op: Primitive | None = None) -> tuple[Binary, Binary]:
    return _binary(function, op), _binary(function, op, reflected=True)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    plain, name = inspect.unwrap(function), function.__name__

    def method(self: Tensor, /, *args: Any, out: None = None, **kwargs: Any) -> Any:
        if out is not None:  # `numpy.sum(x)` and its like call the method, and pass this
            raise DTypeError(f"{name}: tensors are immutable, so there is no out=; use the result")
        return plain(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`pullback.{name}` of this tensor."
    return method if plain is function else planned(method)


_reshape, _transpose = inspect.unwrap(manipulation.reshape), inspect.unwrap(manipulation.transpose)


class _Methods:
    __add__, __radd__ = _both(ew.add, scalar.add)
    __sub__, __rsub__ = _both(ew.subtract, scalar.subtract)
    __mul__, __rmul__ = _both(ew.multiply, scalar.multiply)
    __truediv__, __rtruediv__ = _both(ew.divide, scalar.divide)
    __floordiv__, __rfloordiv__ = _both(ew.floor_divide, scalar.floor_divide)
    __mod__, __rmod__ = _both(ew.remainder, scalar.remainder)
    __pow__, __rpow__ = _both(ew.pow)
    __matmul__, __rmatmul__ = map(planned_pair, _both(inspect.unwrap(products.matmul)))
    __and__, __rand__ = _both(ew.bitwise_and, scalar.bitwise_and)
    __or__, __ror__ = _both(ew.bitwise_or, scalar.bitwise_or)
    __xor__, __rxor__ = _both(ew.bitwise_xor, scalar.bitwise_xor)
    __lshift__, __rlshift__ = _both(ew.bitwise_left_shift)
    __rshift__, __rrshift__ = _both(ew.bitwise_right_shift)
    __lt__, __gt__ = _both(ew.less, scalar.less)
    __le__, __ge__ = _both(ew.less_equal, scalar.less_equal)
    __eq__ = _binary(ew.equal, scalar.equal)  # type: ignore[assignment]
    __ne__ = _binary(ew.not_equal, scalar.not_equal)  # type: ignore[assignment]
    __neg__ = of_one(scalar.negative, _unary(ew.negative))
    __pos__, __abs__, __invert__ = _unary(ew.positive), _unary(ew.abs), _unary(ew.bitwise_invert)
    __getitem__ = indexing.getitem

    __array_namespace__ = protocols.array_namespace
    __array_ufunc__ = protocols.array_ufunc
    __dlpack__ = protocols.to_dlpack
    __cuda_array_interface__ = property(protocols.cuda_array_interface)
    __reduce__ = protocols.pickled
    __deepcopy__ = protocols.deep_copy

    at = property(indexing.At, doc="Updates that give a new tensor, such as `x.at[i].set(value)` and `.add`.")
    device = property(lambda x: x.engine or resolve(), doc="The engine that holds it.")
    T = property(manipulation.transpose)
    mT = property(manipulation.matrix_transpose)
    mH = property(lambda x: ew.conj(x.mT), doc="The conjugate transpose of each matrix.")
    real = property(lambda x: ew.real(x).weakened(x.weak), doc="The real part.")
    imag = property(lambda x: ew.imag(x).weakened(x.weak), doc="The imaginary part.")
    conj = conjugate = _method(ew.conj)
    flatten = ravel = _method(manipulation.ravel)
    all = _method(reductions.all)
    any = _method(reductions.any)
    argmax = _method(searching.argmax)
    argmin = _method(searching.argmin)
    argsort = _method(sorting.argsort)
    clip = _method(formulas.clip)
    copy = _method(conversion.copy)
    cumprod = _method(cumulative.cumprod)
    cumsum = _method(cumulative.cumsum)
    diagonal = _method(matrices.diagonal)
    dot = _method(products.dot)
    max = _method(reductions.max)
    mean = _method(moments.mean)
    min = _method(reductions.min)
    nonzero = _method(searching.nonzero)
    prod = _method(reductions.prod)
    ptp = _method(reductions.ptp)
    repeat = _method(padding.repeat)
    round = _method(formulas.round)
    searchsorted = _method(searching.searchsorted)
    sort = _method(sorting.sort)
    squeeze = _method(manipulation.squeeze)
    std = _method(moments.std)
    sum = _method(reductions.sum)
    swapaxes = _method(manipulation.swapaxes)
    take = _method(indexing.take)
    trace = _method(matrices.trace)
    var = _method(moments.var)

    def __round__(self: Any, ndigits: int = 0) -> Tensor:
        return formulas.round(self, ndigits).weakened(self.weak)

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        """This tensor on another device. Derivatives flow back through the transfer."""
        return conversion.asarray(self, device=device)

    def detach(self) -> Any:
        """The same values, with no derivative."""
        return ew.stop_gradient(self)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        return datatypes.astype(self, dtype)

    @planned
    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        return _reshape(self, shape[0] if len(shape) == 1 else shape, order)

    @planned
    def transpose(self, *axes: Any) -> Any:
        return _transpose(self, axes[0] if len(axes) == 1 else axes or None)


for _name, _member in vars(_Methods).items():
    if _name not in vars(Tensor) and _name != "__dict__":
        setattr(Tensor, _name, _member)
