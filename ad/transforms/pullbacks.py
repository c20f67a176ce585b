"""The pullback of one op, derived from its jvp rule once per signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.core.caching import BoundedCache
from pullback.core.eager import is_eager
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.staging import stage
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.ops.call import replay
from pullback.transforms.linear import Tangents, is_inexact, push, transpose_program


class Pullback:
    """The jvp rule of an op, staged; and its transposes, one for each set of cotangents that occurs.

    `saved` lists what the pullback reads, as indices into the operands followed by the results.
    `live` says which results have a derivative.
    """

    def __init__(self, op: AnyOp, specs: Sequence[Spec], params: Params, active: Sequence[bool]) -> None:
        results = op.infer(specs, params)
        count = len(specs) + len(results)
        self.live = [False] * len(results)

        def linear(*values: Tensor) -> list[Tensor]:
            if not any(map(is_inexact, results)):
                return []
            given = iter(values[count:])
            tangents = [next(given) if a else None for a in active]
            pushed = push(op, tangents, values[len(specs) : count], values[: len(specs)], params)
            self.live = [t is not None for t in pushed]
            return [t for t in pushed if t is not None]

        with setting("engine", None):
            program, self._captured = stage(
                linear, [*specs, *results, *(s for s, a in zip(specs, active) if a)]
            )
        first, used = len(self._captured), program.used_inputs()
        self.saved = [i for i in range(count) if used[first + i]]
        known = [*program.inputs[:first], *(program.inputs[first + i] for i in self.saved)]
        self._known = [var.spec for var in known]
        inputs = [*known, *program.inputs[first + count :]]
        self._program = Program(inputs, program.constants, program.equations, program.outputs)
        self._transposes: BoundedCache[tuple[bool, ...], Callable[..., Tangents]] = BoundedCache(64)

    def __call__(self, saved: Sequence[Tensor], cotangents: Tangents) -> Tangents:
        """The cotangents of the active operands, from those of the results."""
        if len(cotangents) == 1:
            present: tuple[bool, ...] = (True,)
        else:
            present = tuple(ct is not None for ct, live in zip(cotangents, self.live) if live)
            cotangents = [ct for ct in cotangents if ct is not None]
        run = self._transposes.get(present) or self._transposes.put(present, self._transposed(present))
        return run(*self._captured, *saved, *cotangents)

    def _transposed(self, present: Sequence[bool]) -> Callable[..., Tangents]:
        found: list[bool] = []

        def adjoint(*values: Tensor) -> list[Tensor]:
            given = iter(values[len(self._known) :])
            cotangents = [next(given) if p else None for p in present]
            pulled = transpose_program(self._program, values[: len(self._known)], cotangents)
            found.extend(ct is not None for ct in pulled)
            return [ct for ct in pulled if ct is not None]

        specs = [spec for spec, p in zip(self._program.output_specs, present) if p]
        with setting("engine", None):
            program, captured = stage(adjoint, self._known + specs)
        if all(found) and not captured and all(atom in program.inputs for atom in program.outputs):
            positions = [program.inputs.index(atom) for atom in program.outputs]
            return lambda *values: [values[i] for i in positions]

        def run(*values: Tensor) -> Tangents:
            values = (*captured, *values)
            pulled = iter(replay(*values, program=program) if is_eager(values) else program.evaluate(*values))
            return [next(pulled) if f else None for f in found]

        return run
