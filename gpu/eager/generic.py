"""Eager elementwise ops and whole reductions, by generated kernels that take their size as an argument."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.eager import returning_tensors
from pullback.core.engine import Apply, Signature
from pullback.core.program import Atom, Literal, Program
from pullback.core.spec import Shape, Spec, broadcast_shapes, shared_shape, spec_of
from pullback.core.tensor import Tensor
from pullback.gpu.device import CudaDevice
from pullback.gpu.eager.kernels import (
    CAPACITIES,
    Generic,
    capacity_for,
    generic_kernels,
)
from pullback.gpu.eager.windows import (
    address,
)
from pullback.gpu.pool import Buffer
from pullback.gpu.step import scratch_layout
from pullback.ops.elementwise import Elementwise

Run = Callable[[Sequence[Tensor], int, int], Buffer]  # of the operands, their size, and the result's bytes
Stretch = Callable[[Spec, Shape], Callable[[Tensor], Tensor] | None]

_OVER_A_VECTOR = {"axes": (0,), "keepdims": False}
# Calls on one shape that copy what they broadcast. Then it gets its own kernel, which is slow to plan.
_COPYING_CALLS = 4


class Flattened:
    """An op over its operands as vectors, for every size."""

    def __init__(self, engine: CudaDevice, signature: Signature, stretch: Stretch) -> None:
        self._engine, self._signature, self._stretch = engine, signature, stretch
        self._is_total = not isinstance(signature.op, Elementwise)
        # Which of the operands have as many elements as the op runs over.
        _, operands, (result,), _, scalars = signature
        self._full = [i not in scalars and (x.ndim > 0 or not result.ndim) for i, x in enumerate(operands)]
        self._runs: dict[int, Run | None] = {}
        self._has_broadcast = False

    def resize(self, specs: Sequence[Spec]) -> Apply | None:
        shape = shared_shape(specs)
        return self._broadcasting(specs) if shape is None else self._over(shape)

    def _over(self, shape: Shape) -> Apply | None:
        if not 0 < (size := math.prod(shape)) <= CAPACITIES[-1]:
            return None
        engine, capacity, (result,) = self._engine, capacity_for(size), self._signature.results
        if not (run := self._runs[capacity] if capacity in self._runs else self._run_for(capacity)):
            return None
        spec = result if self._is_total else spec_of(shape, result.dtype)
        return lambda *operands: Tensor(run(operands, size, spec.nbytes), spec, engine)

    def _broadcasting(self, specs: Sequence[Spec]) -> Apply | None:
        """The first shape is compiled at once, since most programs have no other."""
        if not self._has_broadcast:
            self._has_broadcast = True
            return None
        engine, (op, _, (result,), params, scalars) = self._engine, self._signature
        shape = broadcast_shapes(op.name, *[x.shape for x in specs])
        if not (flat := self._over(shape)):
            return None
        results, calls = [spec_of(shape, result.dtype)], itertools.count()
        copies = {
            i: self._stretch(x, shape) for i, x in enumerate(specs) if x.ndim and x.size < results[0].size
        }
        own: Apply | None = None

        def apply(*operands: Tensor) -> Tensor:
            nonlocal own
            if own is None and next(calls) >= _COPYING_CALLS:
                run = engine.plan(Program.of_op(op, specs, results, params), scalars)
                own = returning_tensors(run, op, results, engine)
            if own:
                return own(*operands)  # type: ignore[no-any-return]
            return flat(*[copy(x) if (copy := copies.get(i)) else x for i, x in enumerate(operands)])  # type: ignore[no-any-return]

        return apply if all(copies.values()) else None

    def _run_for(self, capacity: int) -> Run | None:
        engine, (op, operands, (result,), params, scalars) = self._engine, self._signature
        vectors = tuple(Spec((capacity,) * is_full, x.dtype) for x, is_full in zip(operands, self._full))
        flat = Spec(() if self._is_total else (capacity,), result.dtype)
        widest = Signature(op, vectors, (flat,), _OVER_A_VECTOR if self._is_total else params, scalars)
        generic = generic_kernels(widest, capacity, engine.multiprocessors, engine.info.float64_rate)
        return self._runs.setdefault(capacity, generic and engine.guarded(self._bound)(generic, scalars))

    def _bound(self, generic: Generic, scalars: frozenset[int]) -> Run:
        engine, pool, (first, partials, second) = self._engine, self._engine.pool, generic.kernels
        readers = [_reader(atom, generic.inputs, scalars) for atom in generic.reads]
        launch, finish = engine.bind(first), second and engine.bind(second)
        offsets, scratch = scratch_layout(*(p.rows * p.columns * p.dtype.itemsize for p in partials))

        def run(operands: Sequence[Tensor], size: int, nbytes: int) -> Buffer:
            arguments, result = [read(operands) for read in readers], pool.allocate(nbytes)
            if not finish:
                launch(*arguments, result.ptr, size)
                return result
            workspace = pool.workspace(scratch)
            sums = [workspace.ptr + offset for offset in offsets]
            launch(*arguments, result.ptr, *sums, size)
            finish(*[place for partial in sums for place in (result.ptr, partial)])
            return result

        return engine.guarded(run)


def _reader(atom: Atom, inputs: Sequence[Atom], scalars: frozenset[int]) -> Callable[[Sequence[Tensor]], Any]:
    """What gives a kernel's argument: a literal or a host scalar by value, and the rest by address."""
    if isinstance(atom, Literal):
        value = atom.value[()]
        return lambda operands: value
    i = inputs.index(atom)
    return (lambda operands: operands[i].data) if i in scalars else lambda operands: address(operands[i])
