"""The C++ for each node of a region.

Zero-absorbing products, and float32 division, square root and logarithm, spend most of their instructions on
special values. In a large kernel they have a quick form, which either agrees with the careful one to
rounding or gives NaN. A vector is computed the quick way, and again carefully if a NaN turned up.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from pullback.compiler.region import Node
from pullback.core import dtypes as dt
from pullback.gpu.emit.text import Text
from pullback.gpu.kernels.launch import STATUS, ctype
from pullback.gpu.target import TARGET
from pullback.ops import scalar

_QUICK = {
    (scalar.zmul, dt.float32): "{0} * {1}",
    (scalar.zmul, dt.float64): "{0} * {1}",
    (scalar.zdiv, dt.float64): "{0} / {1}",
    (scalar.zdiv, dt.float32): "quick_zdiv({0}, {1}, doubt)",
    (scalar.divide, dt.float32): "quick_divide({0}, {1}, doubt)",
    (scalar.sqrt, dt.float32): "quick_sqrt({0})",
    (scalar.log, dt.float32): "quick_log({0}, doubt)",
}
_CAREFUL = {(scalar.log, dt.float32): "log32({0})"}  # in place of the op's own template
_KEEPS_NAN = {scalar.add, scalar.subtract, scalar.multiply, scalar.divide, scalar.negative}
_KEEPS_NAN |= {scalar.zmul, scalar.zdiv, scalar.sqrt}
_FROM_BITS = {dt.float32: "__int_as_float({:#x})", dt.float64: "__longlong_as_double({:#x}ull)"}
_QUICK_FROM = 1 << 18  # elements; a smaller kernel is not worth the longer compilation


def constant(node: Node) -> str:
    bits = int.from_bytes(node.detail, "little")
    return _FROM_BITS[node.dtype].format(bits) if dt.is_float(node.dtype) else f"{bits}ull"


def formatted(template: str, args: Sequence[str], dtype: dt.DType, result: dt.DType) -> str:
    """An op's template, applied to operands of `dtype`."""
    unsigned = ctype(dt.uint64 if dtype.itemsize > 4 else dt.uint32)
    return template.format(*args, T=ctype(dtype), U=unsigned, R=ctype(result))


def unfused(template: str, dtype: dt.DType, readers: int) -> str:
    """Fusing a product into one of its readers alone would make `x - max(x)` differ from 0 at the maximum."""
    return TARGET.rounded_products[dtype] if template == "{0} * {1}" and readers > 1 else template


def guarded(node: Node, args: Sequence[str], status: str, failure: str) -> str:
    """The value of a guard, which reports to the parameters of those names."""
    poison = f"pb::not_a_number<{ctype(node.dtype)}>()" if dt.is_float(node.dtype) else "0"
    report = f"pb_fail({status}, {failure}, {args[2]})"
    return f"{args[1]} ? ({report}, {poison if node.detail[1] else args[0]}) : {args[0]}"


class ValueWriter(Text):
    kept: frozenset[int] = frozenset()  # nodes that are held from one pass to a later one, in arrays

    @cached_property
    def functions(self) -> list[str]:
        return []

    @cached_property
    def uses(self) -> Counter[int]:
        in_sinks = (part for sink in self.sinks for part in sink.nodes)
        return Counter(arg for node in self.nodes for arg in node.args) + Counter(in_sinks)

    def name(self, number: int) -> str:
        return f"v{number}[e]" if number in self.kept else f"v{number}"

    def declared(self, number: int) -> str:
        return f"{ctype(self.nodes[number].dtype)} v{number}"

    def mapped(self, number: int, args: Sequence[str], quick: bool = False) -> str:
        node = self.nodes[number]
        (op, template), dtype = node.detail, self.nodes[node.args[-1]].dtype
        if op is scalar.divide and dtype is dt.float64 and self.nodes[node.args[1]].kind == "scalar":
            template = "divide_by_scalar({0}, {1})"
        template = (_QUICK if quick else _CAREFUL).get((op, dtype), template)
        return formatted(unfused(template, dtype, self.uses[number]), args, dtype, node.dtype)

    def expression(self, number: int) -> str:
        node = self.nodes[number]
        args = [self.name(arg) for arg in node.args]
        if node.kind == "const":
            return constant(node)
        if node.kind == "index":
            return self.position(node.detail, " + j")
        if node.kind == "map":
            return self.mapped(number, args)
        if node.kind == "guard":
            slot = node.detail[0]
            failure = self.parameter(f"failure{slot}", self.space.failures[slot], "int")
            return guarded(node, args, self.parameter("status", STATUS, "void*"), failure)
        source, part = node.detail
        buffer = self.space.accesses[source].buffer if node.kind == "load" else source
        if node.kind == "load":
            value = self.element(source) if node.per_row else f"load{source}[k].v[j]"
        elif node.kind == "lookup":
            last = self.parameter(f"last{buffer}", self.sizes[buffer] - 1)
            if self.nodes[node.args[0]].dtype is dt.uint64:
                value = f"b{buffer}[clamped(U({args[0]}), U({last}))]"
            else:
                value = f"b{buffer}[I(max(0ll, min({args[0]}, pb::i64({last}))))]"
        else:
            value = f"b{buffer}"
        return f"{value}.{('re', 'im')[part]}" if dt.is_complex(self.buffers[buffer]) else value

    def define(self, numbers: Iterable[int], value: Callable[[int], str] | None = None) -> None:
        for number in numbers:
            target = self.name(number) if number in self.kept else f"const {self.declared(number)}"
            self.line(f"{target} = {(value or self.expression)(number)};")

    def prepare_vector(self, numbers: Sequence[int], roots: Iterable[int]) -> Callable[[], None]:
        """Write what must precede a loop over a vector's lanes; return what defines `numbers` inside it."""
        maps = [n for n in numbers if self.nodes[n].kind == "map"]
        leaves = [n for n in numbers if self.nodes[n].kind != "map"]
        quick = [n for n in maps if (self.nodes[n].detail[0], self.nodes[n].dtype) in _QUICK]
        large = math.prod(self.space.rows + self.space.columns) >= _QUICK_FROM
        if not (large and quick) or any(self.nodes[n].args for n in leaves):
            return lambda: self.define(numbers)

        outside = sorted({arg for n in maps for arg in self.nodes[n].args} - {*maps})
        constants = [n for n in outside if self.nodes[n].kind == "const"]
        inputs = [n for n in outside if n not in constants]
        outputs = sorted({*roots, *self.kept} & {*maps})
        watched: set[int] = set()  # nodes whose NaN reaches a test
        tests = []
        for n in reversed(maps):
            if n in quick and n not in watched:
                tests.append(f"doubt |= v{n} != v{n};")
            if (n in quick or n in watched) and self.nodes[n].detail[0] in _KEEPS_NAN:
                watched.update(self.nodes[n].args)

        tag = len(self.functions)
        text = [f"struct Values{tag} {{ {' '.join(f'{self.declared(n)};' for n in outputs)} }};"]
        for is_quick, head in (
            (True, "__forceinline__ Values{0} quick{0}"),
            (False, "__noinline__ Values{0} careful{0}"),
        ):
            declared = [*map(self.declared, inputs), *["bool& doubt"] * is_quick]
            text.append(f"{head.format(tag)}({', '.join(declared)}) {{")
            text += [f"  const {self.declared(n)} = {constant(self.nodes[n])};" for n in constants]
            for n in maps:
                value = self.mapped(n, [f"v{arg}" for arg in self.nodes[n].args], is_quick)
                text.append(f"  const {self.declared(n)} = {value};")
            text += [f"  {test}" for test in tests if is_quick]
            text += [f"  return {{{', '.join(f'v{n}' for n in outputs)}}};", "}"]
        self.functions.append("\n".join(text))

        args = ", ".join(map(self.name, inputs))
        self.line(f"Values{tag} values[{self.tiling.vector}];")
        self.line("bool doubt = false;")
        with self.each_lane():
            self.define(leaves)
            self.line(f"values[j] = quick{tag}({args}, doubt);")
        with self.block("if (doubt)"), self.each_lane():
            self.define(leaves)
            self.line(f"values[j] = careful{tag}({args});")
        return lambda: self.define(
            leaves + outputs, lambda n: f"values[j].v{n}" if n in outputs else self.expression(n)
        )
