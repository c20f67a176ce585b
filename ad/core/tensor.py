"""The array type, and the tracers that stand in for it under a transform."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any, ClassVar, Concatenate, Self, TypeAlias

import numpy as np

from pullback.core.dtypes import Array, DType, DTypeLike, is_integer
from pullback.core.failure import Failure, user_line
from pullback.core.memory import BackendKind, Data, Memory
from pullback.core.spec import Shape, Spec
from pullback.core.trace import Trace as Trace
from pullback.errors import DerivativeWarning, DeviceError, DTypeError, ShapeError, TracerError

DLPACK_DEVICES = {BackendKind.CPU: 1, BackendKind.CUDA: 2}
Unary: TypeAlias = "Callable[[Tensor], Tensor]"
Binary: TypeAlias = "Callable[[Tensor, Any], Tensor]"
Method: TypeAlias = "Callable[Concatenate[Tensor, ...], Tensor]"
_INDEXING = "numpy.asarray, or an index into a NumPy array (write pb.asarray(table)[i]),"
_COUNTING = "a size, or an index into a list or a NumPy array (write pb.asarray(table)[i]),"


class Tensor:
    """An immutable array on one device. Make one with `pullback.asarray`."""

    # `engine` is None for host values that go anywhere: Python scalars, and a program's constants.
    __slots__ = ("__weakref__", "data", "engine", "spec")
    __array_priority__ = 100
    _as_leaf: ClassVar[Unary]  # of the tape of `requires_grad`
    _trace: Trace  # the transform that takes the ops on this tensor
    weak = False  # stands for a Python number, and promotes like one
    form: Any = None  # what is known of how a tracer was computed: see `ops/roots.py` and `arrays/numbers.py`

    def __init__(self, data: Data, spec: Spec, engine: Memory | None) -> None:
        self.data, self.spec, self.engine = data, spec, engine

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def itemsize(self) -> int:
        return self.spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def derivative_order(self) -> int:
        """How many transforms are differentiating this tensor."""
        return 0

    def weakened(self, weak: bool = True) -> Tensor:
        """This tensor, promoting as a Python number does, or with `weak=False` as its dtype does."""
        return self if weak is self.weak else (_Weak if weak else Tensor)(self.data, self.spec, self.engine)

    # Reading values

    def concrete(self, use: str) -> Tensor:
        """The plain tensor under any tracers. `use` says, for an error, what needs it."""
        return self

    def _read(self, use: str) -> Array:
        x = self.concrete(use)
        return x.engine.download(x.data, x.spec) if x.engine else x.data

    def _scalar(self, use: str) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"{use} needs a tensor with one element; got {self.spec}. Reduce or index it first"
            )
        return self._read(use).item()

    def _number(self, use: str) -> Any:
        value = self._scalar(use)
        self._warn_if_dropped(use)
        return value

    def _warn_if_dropped(self, use: str) -> None:
        if self.derivative_order:
            message = (
                f"{use} drops the derivative of this tensor; `math` and assignment into a NumPy array do so "
                "too. Use pullback's functions and x.at[i].set, or x.item() or x.detach() for the value alone"
            )
            Failure(DerivativeWarning, message).report(0)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Array:
        if self.engine and self.engine.kind is not BackendKind.CPU:
            raise DeviceError(f"numpy.asarray: the tensor is on {self.engine}; use x.to_device('cpu') first")
        view = self._read("numpy.asarray").view()
        view.flags.writeable = False
        return np.asarray(view, dtype, copy=copy)

    def item(self) -> Any:
        return self._scalar("item()")

    def tolist(self) -> Any:
        values = self._read("tolist()").tolist()
        self._warn_if_dropped("tolist()")
        return values

    def __bool__(self) -> bool:
        return bool(self._scalar("bool()"))

    def __int__(self) -> int:
        return int(self._scalar("int()"))

    def __float__(self) -> float:
        return float(self._number("float()"))

    def __complex__(self) -> complex:
        return complex(self._number("complex()"))

    def __index__(self) -> int:
        if self.ndim or not is_integer(self.dtype):
            raise DTypeError(f"only a 0-d integer tensor can stand for an int; got {self.spec}")
        return int(self._scalar(_COUNTING))

    def __format__(self, format_spec: str) -> str:
        return format(self._scalar("format()"), format_spec) if format_spec else str(self)

    def __repr__(self) -> str:
        try:
            values = np.array2string(self._read("repr"), separator=", ", prefix="Tensor(")
        except TracerError:
            return f"Tensor(traced, shape={self.shape}, dtype={self.dtype})"
        shape = "" if self.size else f", shape={self.shape}"
        taped = ", requires_grad=True" if self.requires_grad else ""
        return f"Tensor({values}{shape}, dtype={self.dtype}, device='{self.device}'{taped})"

    # Other libraries

    def __dlpack_device__(self) -> tuple[int, int]:
        kind = self.engine.kind if self.engine else BackendKind.CPU
        return DLPACK_DEVICES[kind], getattr(self.engine, "index", 0)

    def __copy__(self) -> Tensor:
        return self

    # The eager tape

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def _is_leaf(self) -> bool:
        return False

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for a tensor made with `requires_grad=True`. Assign None to reset."""
        return None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            raise TracerError("grad: only a tensor made with asarray(x, requires_grad=True) holds a gradient")

    def backward(self, gradient: Any = None) -> None:
        """Add this tensor's gradient to `.grad` of the `requires_grad` tensors that it came from."""
        raise TracerError(
            "backward: this tensor does not depend on one made with asarray(x, requires_grad=True), or is "
            "inside a transform; there, use pb.grad"
        )

    def block_until_ready(self) -> Self:
        """This tensor, once its device has finished all queued work."""
        if self.engine:
            self.engine.synchronize()
        return self

    # As a container

    __hash__ = None  # type: ignore[assignment]

    def __setitem__(self, index: object, value: object) -> None:
        raise DTypeError("tensors are immutable; write x = x.at[index].set(value) for x[index] = value")

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("len: a 0-d tensor has no length; use .item() for its value")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __divmod__(self, other: object) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    # `pullback.arrays.methods` gives the rest

    __add__: ClassVar[Binary]
    __radd__: ClassVar[Binary]
    __sub__: ClassVar[Binary]
    __rsub__: ClassVar[Binary]
    __mul__: ClassVar[Binary]
    __rmul__: ClassVar[Binary]
    __truediv__: ClassVar[Binary]
    __rtruediv__: ClassVar[Binary]
    __floordiv__: ClassVar[Binary]
    __rfloordiv__: ClassVar[Binary]
    __mod__: ClassVar[Binary]
    __rmod__: ClassVar[Binary]
    __pow__: ClassVar[Binary]
    __rpow__: ClassVar[Binary]
    __matmul__: ClassVar[Binary]
    __rmatmul__: ClassVar[Binary]
    __and__: ClassVar[Binary]
    __rand__: ClassVar[Binary]
    __or__: ClassVar[Binary]
    __ror__: ClassVar[Binary]
    __xor__: ClassVar[Binary]
    __rxor__: ClassVar[Binary]
    __lshift__: ClassVar[Binary]
    __rlshift__: ClassVar[Binary]
    __rshift__: ClassVar[Binary]
    __rrshift__: ClassVar[Binary]
    __lt__: ClassVar[Binary]
    __le__: ClassVar[Binary]
    __gt__: ClassVar[Binary]
    __ge__: ClassVar[Binary]
    __getitem__: ClassVar[Binary]
    __eq__: ClassVar[Binary]  # type: ignore[assignment]
    __ne__: ClassVar[Binary]  # type: ignore[assignment]
    __neg__: ClassVar[Unary]
    __pos__: ClassVar[Unary]
    __abs__: ClassVar[Unary]
    __invert__: ClassVar[Unary]
    detach: ClassVar[Unary]
    __array_namespace__: ClassVar[Callable[..., Any]]
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __dlpack__: ClassVar[Callable[..., Any]]
    nonzero: ClassVar[Callable[..., Any]]
    at: Any
    device: Memory
    T: Tensor
    mT: Tensor
    mH: Tensor
    real: Tensor
    imag: Tensor
    __round__: ClassVar[Method]
    all: ClassVar[Method]
    any: ClassVar[Method]
    argmax: ClassVar[Method]
    argmin: ClassVar[Method]
    argsort: ClassVar[Method]
    astype: ClassVar[Method]
    clip: ClassVar[Method]
    conj: ClassVar[Method]
    conjugate: ClassVar[Method]
    copy: ClassVar[Method]
    cumprod: ClassVar[Method]
    cumsum: ClassVar[Method]
    diagonal: ClassVar[Method]
    dot: ClassVar[Method]
    flatten: ClassVar[Method]
    max: ClassVar[Method]
    mean: ClassVar[Method]
    min: ClassVar[Method]
    prod: ClassVar[Method]
    ptp: ClassVar[Method]
    ravel: ClassVar[Method]
    repeat: ClassVar[Method]
    reshape: ClassVar[Method]
    round: ClassVar[Method]
    searchsorted: ClassVar[Method]
    sort: ClassVar[Method]
    squeeze: ClassVar[Method]
    std: ClassVar[Method]
    sum: ClassVar[Method]
    swapaxes: ClassVar[Method]
    take: ClassVar[Method]
    to_device: ClassVar[Method]
    trace: ClassVar[Method]
    transpose: ClassVar[Method]
    var: ClassVar[Method]


class _Weak(Tensor):
    __slots__ = ()
    weak = True


@functools.lru_cache(64)
def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


class Tracer(Tensor):
    """A tensor that a transform is watching. Subclasses set `_trace`, `spec`, `engine` and `weak`."""

    __slots__ = ("__dict__", "_trace", "weak")

    def concrete(self, use: str) -> Tensor:
        raise NotImplementedError

    def weakened(self, weak: bool = True) -> Tensor:
        if weak is self.weak:
            return self
        twin = self._twin()
        twin.weak = weak
        return twin

    def with_form(self, form: object) -> Tensor:
        twin = self._twin()
        twin.form = form
        return twin

    def _twin(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        for slot in _slots(type(self)):  # type: ignore[arg-type]
            try:
                slot.__set__(twin, slot.__get__(self))
            except AttributeError:  # it was never set
                continue
        return twin

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Array:
        self.concrete(_INDEXING if is_integer(self.dtype) else "numpy.asarray")
        raise TracerError(
            f"{user_line()}: converting this tensor to a NumPy array would drop its derivative; use the "
            "pullback function of the same name, or x.detach() to get the values alone"
        )
