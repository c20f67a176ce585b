"""The CUDA engine: a device that prepares and runs programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.compiler.carries import updating_in_place, with_own_buffers
from pullback.compiler.collector import uncollected
from pullback.compiler.schedule import into_kernels, schedule
from pullback.core.engine import Apply, Executable, Resize, Signature
from pullback.core.locks import ForkSafeLock, cached_property
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.gpu.device import CudaDevice
from pullback.gpu.direct import direct
from pullback.gpu.eager.planner import EagerPlanner
from pullback.gpu.executable import CudaExecutable
from pullback.gpu.lowering import Lowered
from pullback.gpu.pool import Buffer
from pullback.gpu.step import Step
from pullback.gpu.target import TARGET


class CudaEngine(CudaDevice):
    """A stream on one GPU, with its memory pool, vendor handles and kernels. Threads may share it.

    `"cuda:N"` names a shared engine. `CudaEngine.open` makes another, whose tensors do not mix with those.
    """

    def plan(self, program: Program, scalars: frozenset[int]) -> Callable[..., Sequence[Buffer]]:
        return self.guarded(direct(self.lower(program, scalars)))

    @cached_property
    def _eager(self) -> EagerPlanner:
        return EagerPlanner(self)

    def eager_plan(self, signature: Signature) -> Apply | None:
        return self._eager.plan(signature)

    def any_size(self, signature: Signature) -> Resize | None:
        return self._eager.any_size(signature)

    def reshape(self, x: Tensor, spec: Spec) -> Tensor:
        return self._eager.reshape(x, spec)

    def select(self, x: Tensor, index: object) -> Tensor | None:
        return self._eager.select(x, index)

    def compile(self, program: Program, scalars: frozenset[int] = frozenset()) -> Executable:
        # A graph would freeze a scalar that is passed by value, so these are uploaded at each run.
        return self.guarded(CudaExecutable)(self.lower(program), scalars)

    def step(self, program: Program) -> Step:
        """A whole program as one step. Its outputs must not overlap its inputs."""
        return self.lower(program).as_step()

    def lower(
        self, program: Program, scalars: frozenset[int] = frozenset(), state: slice = slice(0), rows: int = 0
    ) -> Lowered:
        """A program as steps. In a loop's body, `state` picks the carries, which it may then overwrite.

        Its last `rows` outputs are stacked, and so are written even if some buffer holds them already.
        """
        with uncollected(program):
            program = with_own_buffers(schedule(program, TARGET, fusing=False), rows)
            program = into_kernels(program, TARGET, scalars)
            if carries := program.inputs[state]:
                program = updating_in_place(program, carries)
            return self.guarded(Lowered)(self, program, scalars, carries)


_shared: dict[int, CudaEngine] = {}
_opening = ForkSafeLock()


def open_device(index: int) -> CudaEngine:
    """The engine that `"cuda:N"` names. If it has been closed, another takes its place."""
    with _opening:
        if index not in _shared or _shared[index].queue.closed:
            _shared[index] = CudaEngine.open(index)
        return _shared[index]
