"""Programs: straight-line, device-free lists of ops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback.core.caching import exact_key, held_bytes
from pullback.core.dtypes import Array, as_dtype
from pullback.core.locks import cached_property
from pullback.core.primitive import AnyOp, Params
from pullback.core.spec import Spec
from pullback.core.state import following
from pullback.core.tensor import Tensor
from pullback.errors import TracerError


class Var:
    """A value that a program takes or computes."""

    __slots__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


class Literal:
    """A scalar that is written into a program. `value` is a 0-d array."""

    __slots__ = ("key", "spec", "value")

    def __init__(self, value: Array, spec: Spec) -> None:
        self.value, self.spec, self.key = value, spec, (spec, value.tobytes())

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self.spec, self.key = state[1]["spec"], state[1]["key"]
        self.value = state[1]["value"].view(self.spec.dtype)

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.value, self.spec, None)


Atom: TypeAlias = Var | Literal


class Equation(NamedTuple):
    op: AnyOp
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    params: Params


class Program:
    """Equations from inputs and host constants to outputs. Programs that compute alike are equal."""

    def __init__(
        self,
        inputs: Sequence[Var],
        constants: Mapping[Var, Array],
        equations: Sequence[Equation],
        outputs: Sequence[Atom],
    ) -> None:
        self.inputs, self.constants = tuple(inputs), constants
        self.equations, self.outputs = tuple(equations), tuple(outputs)

    @classmethod
    def of_op(cls, op: AnyOp, operands: Sequence[Spec], results: Sequence[Spec], params: Params) -> Program:
        """The program of one equation."""
        inputs, outputs = tuple(map(Var, operands)), tuple(map(Var, results))
        return cls(inputs, {}, [Equation(op, inputs, outputs, params)], outputs)

    @property
    def input_specs(self) -> tuple[Spec, ...]:
        return tuple(var.spec for var in self.inputs)

    @property
    def output_specs(self) -> tuple[Spec, ...]:
        return tuple(atom.spec for atom in self.outputs)

    def evaluate(self, *inputs: Tensor, apply: Callable[..., Sequence[Tensor]] | None = None) -> list[Tensor]:
        """Apply the equations one by one, under whatever traces are active.

        `apply(equation, operands)`, if given, stands in for calling each op.
        """
        values = self._known.copy()
        values.update(zip(self.inputs, inputs, strict=True))
        read = values.__getitem__
        with following(inputs):
            for equation, dead in zip(self.equations, self.last_uses):
                op, atoms, outputs, params = equation
                if apply:
                    values.update(zip(outputs, apply(equation, list(map(read, atoms)))))
                elif op.multiple:
                    values.update(zip(outputs, op(*map(read, atoms), **params)))
                else:
                    values[outputs[0]] = op(*map(read, atoms), **params)
                for var in dead:
                    del values[var]
        return list(map(read, self.outputs))

    @cached_property
    def _known(self) -> dict[Atom, Tensor]:
        """The values of its constants and literals."""
        atoms = itertools.chain(self.outputs, *[equation.inputs for equation in self.equations])
        known: dict[Atom, Tensor] = {atom: atom.tensor for atom in atoms if type(atom) is Literal}
        return known | {var: Tensor(array, var.spec, None) for var, array in self.constants.items()}

    @cached_property
    def last_uses(self) -> list[list[Var]]:
        """For each equation, the variables that nothing after it needs."""
        needed, dead = set(self.outputs), list[list[Var]]()
        for _, inputs, outputs, _ in reversed(self.equations):
            dead.append(last := [])
            for atom in (*inputs, *outputs):
                if atom not in needed and type(atom) is Var:
                    needed.add(atom)
                    last.append(atom)
        return dead[::-1]

    def pruned(self, keep: Sequence[bool] | None = None) -> Program:
        """Without the equations that no output or effect needs. `keep`, if given, selects the outputs."""
        outputs = self.outputs if keep is None else [a for a, k in zip(self.outputs, keep, strict=True) if k]
        needed, equations = set(outputs), []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outputs) or equation.op.has_effects(equation.params):
                equations.append(equation)
                needed.update(equation.inputs)
        constants = {var: array for var, array in self.constants.items() if var in needed}
        return Program(self.inputs, constants, equations[::-1], outputs)

    def closed_over(self, captured: Sequence[Tensor]) -> Program:
        """With the first inputs made constants. They are plain tensors that some op's rule captured."""
        constants = dict(self.constants)
        for var, x in zip(self.inputs, captured):
            if x._trace.level or x.engine is None:
                raise TracerError(
                    "a rule inside jit, scan, cond or checkpoint used a traced tensor from outside; pass "
                    "that tensor as an argument of the function that has the rule"
                )
            constants[var] = x.engine.download(x.data, x.spec)
        return Program(self.inputs[len(captured) :], constants, self.equations, self.outputs)

    @cached_property
    def nbytes(self) -> int:
        """The size of the constants that it keeps alive, with those of the programs in it."""
        own = sum(var.spec.nbytes for var in self.constants)
        return own + held_bytes([tuple(e.params.values()) for e in self.equations if e.params])

    @cached_property
    def has_effects(self) -> bool:
        return any(equation.op.has_effects(equation.params) for equation in self.equations)

    def used_inputs(self) -> list[bool]:
        """For each input, whether an equation or an output reads it."""
        read = set(self.outputs).union(*(equation.inputs for equation in self.equations))
        return [var in read for var in self.inputs]

    def free_variables(self) -> list[Var]:
        """Those that it reads and does not define, if it is a part of another program."""
        own = set(self.variables())
        read = dict.fromkeys([*(atom for e in self.equations for atom in e.inputs), *self.outputs])
        return [atom for atom in read if isinstance(atom, Var) and atom not in own]

    def variables(self) -> Iterator[Var]:
        """Every variable, in order of definition."""
        yield from self.inputs
        yield from self.constants
        for equation in self.equations:
            yield from equation.outputs

    @cached_property
    def _key(self) -> Hashable:
        import hashlib

        numbers = {var: number for number, var in enumerate(self.variables())}

        def named(atoms: Sequence[Atom]) -> Hashable:
            return tuple([atom.key if isinstance(atom, Literal) else numbers[atom] for atom in atoms])

        digests = [hashlib.sha256(np.ascontiguousarray(a).data).digest() for a in self.constants.values()]
        equations = [(e.op, named(e.inputs), exact_key(e.params)) for e in self.equations]
        specs = [var.spec for var in (*self.inputs, *self.constants)]
        return tuple(specs), tuple(digests), tuple(equations), named(self.outputs)

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.inputs, dict(self.constants), self.equations, self.outputs)

    def to_dot(self) -> str:
        """The data flow, in Graphviz's language."""
        import json

        sources: dict[Atom, str] = {}
        lines = ["digraph program {", "node [shape=box, fontname=monospace];"]

        def add(label: str, operands: Sequence[Atom], results: Sequence[Var], shape: str = "box") -> None:
            node = f"n{len(lines)}"
            label += "".join(f"\n{atom.value}" for atom in operands if isinstance(atom, Literal))
            label += "".join(f"\n{var.spec}" for var in results)
            lines.append(f"{node} [label={json.dumps(label, ensure_ascii=False)}, shape={shape}];")
            lines.extend(f"{sources[atom]} -> {node};" for atom in operands if isinstance(atom, Var))
            sources.update(dict.fromkeys(results, node))

        for i, var in enumerate(self.inputs):
            add(f"input {i}", (), [var], "ellipse")
        for var in self.constants:
            add("constant", (), [var], "ellipse")
        for equation in self.equations:
            add(equation.op.name, equation.inputs, equation.outputs)
        for i, atom in enumerate(self.outputs):
            add(f"output {i}", [atom], (), "ellipse")
        return "\n  ".join(lines) + "\n}"

    def __repr__(self) -> str:
        numbers = {var: number for number, var in enumerate(self.variables())}

        def name(atom: Atom) -> str:
            return str(atom.value) if isinstance(atom, Literal) else f"v{numbers[atom]}"

        def typed(variables: Sequence[Var]) -> str:
            return ", ".join(f"{name(var)}: {var.spec}" for var in variables)

        lines = [f"{typed([var])} = constant" for var in self.constants]
        for op, inputs, outputs, params in self.equations:
            arguments = [*map(name, inputs), *(f"{key}={_show(value)}" for key, value in params.items())]
            lines.append(f"{typed(outputs)} = {op.name}({', '.join(arguments)})")
        lines.append(f"return {', '.join(map(name, self.outputs))}")
        return "\n".join([f"program({typed(self.inputs)}):", *lines]).replace("\n", "\n  ")


def peak_bytes(program: Program) -> int:
    """The most memory that the results of its equations hold at once."""
    live = peak = 0
    given = {*program.inputs, *program.constants}
    for equation, dead in zip(program.equations, program.last_uses):
        live += sum(var.spec.nbytes for var in equation.outputs)
        peak = max(peak, live)
        live -= sum(var.spec.nbytes for var in dead if var not in given)
    return peak


def _unpickled(
    inputs: Sequence[Var],
    constants: Mapping[Var, Array],
    equations: Sequence[Equation],
    outputs: Sequence[Atom],
) -> Program:
    """Dtypes compare by identity, which a pickle does not keep."""
    for equation in equations:
        equation.params.update(
            {k: as_dtype(v) for k, v in equation.params.items() if isinstance(v, np.dtype)}
        )
    constants = {var: array.view(var.spec.dtype) for var, array in constants.items()}
    return Program(inputs, constants, equations, outputs)


def _show(value: object) -> str:
    return str(value) if isinstance(value, np.dtype) else getattr(value, "__name__", None) or repr(value)
