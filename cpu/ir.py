"""Writing LLVM IR as Python: values with operators, pointers with indexing, loops as `with` blocks.

A value is a scalar or a vector, and a scalar that meets a vector is repeated in every lane. Python
numbers take the dtype of what they meet. No instruction carries a fast-math flag.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from pullback.core.dtypes import (
    DType,
    bool_,
    int32,
    int64,
    is_bool,
    is_float,
    is_signed,
    is_unsigned,
    traits,
    uint8,
)

Operand: TypeAlias = "Value | float"


@functools.lru_cache(256)
def type_name(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for `lanes` values of a real dtype."""
    name = traits(dtype).llvm_name
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _suffix(dtype: DType, lanes: int) -> str:
    return f"{f'v{lanes}' * (lanes > 1)}{'f' if is_float(dtype) else 'i'}{8 * dtype.itemsize}"


def _literal(number: Any, dtype: DType) -> str:
    if is_float(dtype):
        return f"0x{struct.pack('>d', dtype.type(number)).hex()}"
    return str(int(number))


def _binary(real: str, signed: str, unsigned: str = "", flip: bool = False) -> Callable[..., Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = self.builder.alike(*((other, self) if flip else (self, other)))
        name = real if is_float(a.dtype) else signed if is_signed(a.dtype) else unsigned or signed
        return self.builder.pure(bool_ if "cmp" in name else a.dtype, a.lanes, f"{name} {a}, {b.text}")

    return method


def _both(real: str, signed: str, unsigned: str = "") -> tuple[Callable[..., Value], Callable[..., Value]]:
    return _binary(real, signed, unsigned), _binary(real, signed, unsigned, flip=True)


class Value:
    """A number, or `lanes` of them. Integers wrap; `//` and `%` truncate, and must not be given zero."""

    __slots__ = ("builder", "dtype", "lanes", "text")

    def __init__(self, builder: Builder, dtype: DType, lanes: int, text: str) -> None:
        self.builder, self.dtype, self.lanes, self.text = builder, dtype, lanes, text

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("generated code has no values yet; use where() or Builder.when()")

    __add__, __radd__ = _both("fadd", "add")
    __sub__, __rsub__ = _both("fsub", "sub")
    __mul__, __rmul__ = _both("fmul", "mul")
    __truediv__, __rtruediv__ = _both("fdiv", "")
    __floordiv__, __mod__ = _binary("", "sdiv", "udiv"), _binary("", "srem", "urem")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__ = _binary("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _binary("fcmp oge", "icmp sge", "icmp uge")
    __eq__ = _binary("fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _binary("fcmp une", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.builder.pure(self.dtype, self.lanes, f"fneg {self}") if is_float(self.dtype) else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if is_float(self.dtype):
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if is_signed(self.dtype) else self

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """LLVM's function `name`, of this value and others of its type: `sqrt`, `fma`, `copysign`..."""
        x, *_ = operands = self.builder.alike(self, *others)
        callee = f"llvm.{name}.{_suffix(x.dtype, x.lanes)}"
        text = self.builder.invocation(callee, type_name(x.dtype, x.lanes), operands)
        return self.builder.pure(x.dtype, x.lanes, text)

    def select(self, a: Operand, b: Operand) -> Value:
        """`a` where this condition holds, else `b`."""
        a, b = self.builder.alike(a, b, lanes=self.lanes)
        return self.builder.pure(a.dtype, a.lanes, f"select {self}, {a}, {b}")

    def astype(self, dtype: DType) -> Value:
        """Converted as NumPy converts. A float that is out of an integer's range gives some integer."""
        source, signed = self.dtype, "s" if is_signed(self.dtype) else "u"
        if dtype == source:
            return self
        if is_bool(dtype):
            return self != 0
        wider = dtype.itemsize > source.itemsize or is_bool(source)
        if is_float(dtype):
            return self._converted(
                f"{signed}itofp" if not is_float(source) else "fpext" if wider else "fptrunc", dtype
            )
        if is_float(source):
            whole = dtype if dtype in (int32, np.uint64) else int64
            converted = self._converted("fptoui" if is_unsigned(whole) else "fptosi", whole)
            return self.builder.pure(whole, self.lanes, f"freeze {converted}").astype(dtype)
        if wider:
            return self._converted("sext" if signed == "s" else "zext", dtype)
        return self._converted("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits, as another dtype of that size."""
        return self._converted("bitcast", dtype)

    def _converted(self, how: str, dtype: DType) -> Value:
        return self.builder.pure(dtype, self.lanes, f"{how} {self} to {type_name(dtype, self.lanes)}")

    def spread(self, lanes: int) -> Value:
        """A scalar in each of `lanes`. A vector stays as it is."""
        if self.lanes >= lanes:
            return self
        if not self.text.startswith("%"):
            return Value(self.builder, self.dtype, lanes, f"splat ({self})")
        wide = type_name(self.dtype, lanes)
        first = self.builder.pure(self.dtype, lanes, f"insertelement {wide} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Iterable[int], other: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        if (picks := list(picks)) == list(range(self.lanes)):
            return self
        order = self.builder.vector(picks, int32)
        if order.lanes == 1:
            return self.builder.pure(self.dtype, 1, f"extractelement {self}, {order}")
        second = self if other is None else other
        return self.builder.pure(self.dtype, order.lanes, f"shufflevector {self}, {second}, {order}")

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """The lanes, combined into one as a tree."""
        x = self
        while half := x.lanes // 2:
            x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
        return x

    def any(self) -> Value:
        """Whether this condition holds in some lane."""
        if self.lanes == 1:
            return self
        bits = self.builder.pure(int64, 1, f"bitcast {self} to i{self.lanes}")
        return self.builder.pure(bool_, 1, f"icmp ne i{self.lanes} {bits.text}, 0")

    def pointer(self, dtype: DType, lanes: int = 1) -> Pointer:
        """This address, as that of an array whose elements are `lanes` values of `dtype`."""
        return Pointer(
            self.builder, dtype, lanes, self.builder.pure(int64, 1, f"inttoptr {self} to ptr").text
        )


class Pointer:
    """An array in memory. Where a method takes `count`, only that many leading lanes touch it."""

    __slots__ = ("_stored", "builder", "dtype", "lanes", "text")

    def __init__(self, builder: Builder, dtype: DType, lanes: int, text: str) -> None:
        self.builder, self.dtype, self.lanes, self.text = builder, dtype, lanes, text
        self._stored = uint8 if is_bool(dtype) else dtype

    def __add__(self, index: Value | int) -> Pointer:
        if isinstance(index, int) and not index:
            return self
        return Pointer(self.builder, self.dtype, self.lanes, self._element(self.builder.value(index)))

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load(self.lanes)

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(self.builder.value(value, self.dtype).spread(self.lanes))

    def _element(self, index: Value) -> str:
        element = type_name(self._stored, self.lanes)
        return self.builder.pure(int64, 1, f"getelementptr {element}, ptr {self.text}, {index}").text

    @property
    def address(self) -> Value:
        return self.builder.pure(int64, 1, f"ptrtoint ptr {self.text} to i64")

    def cast(self, dtype: DType, lanes: int = 1) -> Pointer:
        return Pointer(self.builder, dtype, lanes, self.text)

    def load(self, lanes: int, count: Value | None = None, offsets: Value | None = None) -> Value:
        """`lanes` values: neighbours, or those at a vector of `offsets`. Lanes past `count` are zero."""
        b, wide = self.builder, type_name(self._stored, lanes)
        if count is None and offsets is None:
            text = f"load {wide}, ptr {self.text}, align {self._stored.itemsize}"
        else:
            name, arguments = self._masked("load", "gather", lanes, count, offsets)
            text = b.invocation(name, wide, [*arguments, f"{wide} zeroinitializer"])
        return b.effect(self._stored, lanes, text).astype(self.dtype)

    def store(self, value: Value, count: Value | None = None, offsets: Value | None = None) -> None:
        """The reverse of `load`."""
        b, value = self.builder, value.astype(self._stored)
        if count is None and offsets is None:
            b.line(f"store {value}, ptr {self.text}, align {self._stored.itemsize}")
        else:
            name, arguments = self._masked("store", "scatter", value.lanes, count, offsets)
            b.line(b.invocation(name, "void", [value, *arguments]))

    def _masked(
        self, dense: str, sparse: str, lanes: int, count: Value | None, offsets: Value | None
    ) -> tuple[str, list[object]]:
        rest = [f"i32 {self._stored.itemsize}", self.builder.leading(lanes, count)]
        suffix = _suffix(self._stored, lanes)
        if offsets is None:
            return f"llvm.masked.{dense}.{suffix}.p0", [f"ptr {self.text}", *rest]
        return f"llvm.masked.{sparse}.{suffix}.v{lanes}p0", [
            f"<{lanes} x ptr> {self._element(offsets)}",
            *rest,
        ]

    def prefetch(self) -> None:
        """Start to bring this place into the second-level cache. It need not exist."""
        b = self.builder
        b.line(b.invocation("llvm.prefetch.p0", "void", [f"ptr {self.text}", "i32 0", "i32 2", "i32 1"]))

    def atomic(self, operation: str, value: Value | int = 0) -> Value:
        """The integer here before `operation`: "load", or "xchg", "add", "or" or "min" with `value`."""
        b = self.builder
        if operation == "load":
            return b.effect(int64, 1, f"load atomic i64, ptr {self.text} seq_cst, align 8")
        return b.effect(int64, 1, f"atomicrmw {operation} ptr {self.text}, {b.value(value)} seq_cst")


class Variable:
    """A value that loops and branches may assign."""

    def __init__(self, first: Value) -> None:
        self._cell = first.builder.array(first.dtype, 1, first.lanes)
        self.value = first

    @property
    def value(self) -> Value:
        return self._cell[0]

    @value.setter
    def value(self, new: Operand) -> None:
        self._cell[0] = new


class Builder:
    """One function of int64 parameters that returns an int64. Equal computations are written once."""

    def __init__(self, name: str, arity: int) -> None:
        self.name = name
        self.parameters = [Value(self, int64, 1, f"%p{i}") for i in range(arity)]
        self.declarations: dict[str, str] = {}
        # From LLVM's strength reduction, which takes a fifth of its time. It suits dense, simple addressing.
        self.hides_indices = False
        self.rare = False  # whether what is being written seldom runs
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, Value] = {}
        self._names = 0

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([head, *self._allocations, *self._lines, "ret i64 0\n}"])

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def effect(self, dtype: DType, lanes: int, text: str) -> Value:
        """The result of an instruction that reads or changes memory."""
        value = Value(self, dtype, lanes, f"%{self._fresh()}")
        self._lines.append(f"{value.text} = {text}")
        return value

    def pure(self, dtype: DType, lanes: int, text: str) -> Value:
        """The result of an instruction that depends on its operands alone."""
        if text not in self._known:
            self._known[text] = self.effect(dtype, lanes, text)
        return Value(self, dtype, lanes, self._known[text].text)

    def invocation(self, name: str, returns: str, arguments: Iterable[object]) -> str:
        texts = list(map(str, arguments))
        if name not in self.declarations:
            types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts)
            self.declarations[name] = f"declare {returns} @{name}({', '.join(types)})"
        return f"call {returns} @{name}({', '.join(texts)})"

    def value(self, x: Operand, dtype: DType = int64) -> Value:
        return x if isinstance(x, Value) else Value(self, dtype, 1, _literal(x, dtype))

    def vector(self, numbers: Iterable[float], dtype: DType) -> Value:
        parts = [self.value(number, dtype) for number in numbers]
        return Value(self, dtype, len(parts), f"<{', '.join(map(str, parts))}>") if parts[1:] else parts[0]

    def joined(self, pieces: Sequence[Value]) -> Value:
        """Scalars, or a power of two of equal vectors, as the lanes of one."""
        if len(pieces) == 1:
            return pieces[0]
        if (lanes := pieces[0].lanes * len(pieces)) > len(pieces):
            low, high = self.joined(pieces[: len(pieces) // 2]), self.joined(pieces[len(pieces) // 2 :])
            return low.shuffle(range(lanes), high)
        whole = Value(self, pieces[0].dtype, lanes, "poison")
        for lane, piece in enumerate(pieces):
            whole = self.pure(whole.dtype, lanes, f"insertelement {whole}, {piece}, i32 {lane}")
        return whole

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands, in one dtype and with one number of lanes."""
        dtype = int64
        for x in operands:
            if isinstance(x, Value):
                dtype, lanes = x.dtype, max(lanes, x.lanes)
        return [self.value(x, dtype).spread(lanes) for x in operands]

    def leading(self, lanes: int, count: Value | None) -> Value:
        """The condition that holds in the first `count` lanes, or in all."""
        if count is None:
            return self.value(True, bool_).spread(lanes)
        return self.vector(range(lanes), int32) < count.astype(int32)

    def array(self, dtype: DType, size: Value | int, lanes: int = 1) -> Pointer:
        """Uninitialised memory on the stack. Give a size that is a `Value` only outside loops."""
        name, element = self._fresh(), type_name(uint8 if is_bool(dtype) else dtype, lanes)
        lines = self._allocations if isinstance(size, int) else self._lines
        lines.append(f"%{name} = alloca {element}, {self.value(size)}")
        return Pointer(self, dtype, lanes, f"%{name}")

    def variable(self, first: Operand) -> Variable:
        return Variable(self.value(first))

    def call(self, callee: str | Value, *arguments: Operand, returns: DType = int64) -> Value:
        """Call a C function, by its name or at an address."""
        values = [self.value(x) for x in arguments]
        if isinstance(callee, str):
            return self.effect(returns, 1, self.invocation(callee, type_name(returns), values))
        text = f"call {type_name(returns)} {callee.pointer(uint8).text}({', '.join(map(str, values))})"
        return self.effect(returns, 1, text)

    def address_of(self, function: str) -> Value:
        """The address of a function of the same module."""
        return self.pure(int64, 1, f"ptrtoint ptr @{function} to i64")

    def finish(self, result: Value | int = 0) -> None:
        """Return from the function."""
        self.line(f"ret {self.value(result)}\n{self._fresh()}:")

    @contextmanager
    def _block(self, after: str, then: str) -> Iterator[None]:
        known = dict(self._known)  # what the block computes may not have run after it
        yield
        self._known = known
        self.line(f"br label %{then}\n{after}:")

    @contextmanager
    def when(self, condition: Value, *, rare: bool = False) -> Iterator[None]:
        """A block that runs if a scalar condition holds. If that is `rare`, the rest gets the registers."""
        body, after, was_rare = self._fresh(), self._fresh(), self.rare
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rare
        self.line(f"br {condition}, label %{body}, label %{after}{weights}\n{body}:")
        self.rare |= rare
        with self._block(after, after):
            yield
        self.rare = was_rare

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """A block that repeats. It is given `proceed(condition)`, which leaves it unless that holds."""
        head, after = self._fresh(), self._fresh()

        def proceed(condition: Value) -> None:
            rest = self._fresh()
            self.line(f"br {condition}, label %{rest}, label %{after}\n{rest}:")

        self.line(f"br label %{head}\n{head}:")
        with self._block(after, head):
            yield proceed

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: int = 1, *, once: bool = False
    ) -> Iterator[Value]:
        """A block that runs for each index of a range. `once` promises that the range is not empty."""
        counter = self.variable(start)
        with self.repeat() as proceed:
            index = counter.value
            if not once:
                proceed(index < stop if step > 0 else index > stop)
            yield self.pure(int64, 1, f"freeze {index}") if self.hides_indices else index
            counter.value = index + step
            if once:
                proceed(index + step < stop if step > 0 else index + step > stop)


def module(*functions: Builder) -> str:
    """The text of a module that defines `functions`."""
    defined = {function.name for function in functions}
    declarations = {
        name: text for f in functions for name, text in f.declarations.items() if name not in defined
    }
    return "\n".join([*declarations.values(), *map(str, functions)])
