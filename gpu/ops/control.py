"""`while_loop` and `cond` on CUDA: nodes of a graph where that can be, and else driven by the host."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pullback.compiler.branches import lower_branches
from pullback.compiler.carries import rings
from pullback.core.dtypes import bool_
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.gpu import graphs
from pullback.gpu.engine import CudaEngine
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import STATUS, Launch, ceil_div, cuda_source
from pullback.gpu.pool import AddressCache
from pullback.gpu.replay import MAX_GRAPHS, MIN_LAUNCHES
from pullback.gpu.step import Step, scratch_layout
from pullback.gpu.target import TARGET
from pullback.ops.higher_order import closed_program

SOURCE = cuda_source(__file__, "control.cu")
COPIES = 16  # that one launch makes
_HOST_TURNS = 16  # of a loop outside a graph, which take about as long as recording one for it


def copy_grid(sizes: Sequence[int]) -> tuple[int, int]:
    """Blocks of 256 threads that copy buffers of these sizes, 16 bytes to a thread."""
    return min(ceil_div(max(sizes, default=1), 4096), 1024), max(len(sizes), 1)


def pack_pairs(pairs: Sequence[tuple[int, int]]) -> bytes:
    """The addresses of up to `COPIES` copies, as a kernel takes them."""
    return struct.pack(f"{2 * len(pairs)}Q", *(address for pair in pairs for address in pair)).ljust(
        16 * COPIES
    )


@catalogue.entry("control.end_turn", samples=[([24, 1], True), ([], False)])
def end_turn_launch(sizes: Sequence[int], steers: bool) -> Launch:
    """Copies a loop's next carries over its present ones and, if it `steers`, tells the graph to go on."""
    table = np.zeros(COPIES, np.int64)
    table[: len(sizes)] = sizes
    name = f"end_turn<{COPIES}, {str(steers).lower()}>"
    return Launch(SOURCE, name, copy_grid(sizes), 256, (..., table, ..., ..., STATUS), overlaps=True)


@catalogue.entry("control.choose", samples=[()])
def choose_launch() -> Launch:
    """Sets the conditions of a graph's two branches."""
    return Launch(SOURCE, "choose<true>", 1, 1, (..., ..., ...))


class _While:
    """The state is in the loop's results. A turn updates a carry there, or apart and then copies it."""

    def __init__(self, engine: CudaEngine, operands: Sequence[Spec], test: Program, body: Program) -> None:
        self.engine, self.consts = engine, len(operands) - len(body.outputs)

        def stepped(*values: Tensor) -> list[Tensor]:  # one program, so that the test fuses with the body
            carry = body.evaluate(*values)
            return [*carry, *test.evaluate(*values[: self.consts], *carry)]

        state = slice(self.consts, len(operands))
        lowered = engine.lower(closed_program(stepped, operands), state=state)
        self.first, self.step = engine.step(test), lowered.as_step()
        self.capturable = self.first.capturable and self.step.capturable and graphs.has_conditionals()
        self.sizes = [spec.nbytes for spec in body.output_specs]
        found = rings(lowered.program, lowered.program.inputs[state], lowered.storage)
        moved = [i for ring in found if ring.size > 1 for i in ring.carries if self.sizes[i]]
        (self.work, self.flag, *spares), self.scratch = scratch_layout(
            max(self.first.scratch, self.step.scratch), 1, *(self.sizes[i] for i in moved)
        )
        self.spares = dict(zip(moved, spares))
        self.groups = [moved[i : i + COPIES] for i in range(0, len(moved), COPIES)] or [[]]
        self.ends = [self._bind(group) for group in self.groups]
        self.start = self._bind([])
        self._graphs: AddressCache[graphs.Work] = AddressCache(MAX_GRAPHS)

    def _bind(self, group: Sequence[int]) -> Callable[..., None]:
        return self.engine.bind(end_turn_launch([self.sizes[i] for i in group], self.capturable))

    def run(self, *addresses: int) -> None:
        engine, count, scratch = self.engine, self.consts + len(self.sizes), addresses[-1]
        fixed, carry = addresses[: self.consts], addresses[count:-1]
        flag, work = scratch + self.flag, scratch + self.work
        after = [scratch + self.spares[i] if i in self.spares else at for i, at in enumerate(carry)]
        tables = [pack_pairs([(carry[i], after[i]) for i in group]) for group in self.groups]

        def turn(condition: int = 0) -> None:
            self.step.run(*fixed, *carry, *after, flag, work)
            for end, table in zip(self.ends, tables):
                end(table, flag, condition)

        def goes_on() -> bool:
            verdict = bool(engine.read(flag, bool_)[0])
            engine.queue.failures.report()  # after a failure, the test may never come true
            return verdict

        def remaining_turns() -> None:
            if engine.queue.capturing:
                condition = graphs.new_condition(engine.queue)
                self.start(pack_pairs([]), flag, condition)
                graphs.conditional(engine.queue, graphs.Control.WHILE, condition, partial(turn, condition))
                engine.queue.finish()
            else:
                while goes_on():
                    turn()

        for target, source, nbytes in zip(carry, addresses[self.consts :], self.sizes):
            engine.copy(target, source, nbytes)
        self.first.run(*fixed, *carry, flag, work)
        if engine.queue.capturing or not self.capturable:
            return remaining_turns()
        if not self._graphs.find(addresses, engine.pool.ledger):
            for _ in range(_HOST_TURNS):
                if not goes_on():
                    return None
                turn()
            self._graphs.put(addresses, engine.capture(remaining_turns))
        self._graphs[addresses]()
        return None


def plan_while(engine: CudaEngine, *operands: Spec, test: Program, body: Program) -> Step:
    loop = _While(engine, operands, test, body)
    label = f"while_loop {'on the device' if loop.capturable else 'on the host'} ({loop.step.label})"
    launches, in_place = MIN_LAUNCHES + loop.step.launches, dict(enumerate(range(loop.consts, len(operands))))
    return Step(loop.run, label, loop.scratch, loop.capturable, launches, overwrites=in_place)


def plan_cond(engine: CudaEngine, *operands: Spec, branches: tuple[Program, Program]) -> Step:
    found = lower_branches(branches, lambda branch, state: engine.lower(branch, state=state), TARGET)
    assert found is not None
    false, true = steps = [lowered.as_step() for lowered in found.lowered]
    capturable, queue = false.capturable and true.capturable and graphs.has_conditionals(), engine.queue
    choose = engine.bind(choose_launch()) if capturable else None

    def run(predicate: int, *given: int) -> None:
        addresses = found.places(engine.copy, given)
        if not (choose and queue.capturing):
            (true if engine.read(predicate, bool_)[0] else false).run(*addresses)
            return
        conditions = [graphs.new_condition(queue) for _ in steps]
        choose(predicate, *conditions)
        for step, condition in zip(steps, conditions):
            graphs.conditional(queue, graphs.Control.IF, condition, partial(step.run, *addresses))

    label = f"cond {'on the device' if capturable else 'on the host'} ({true.label}) else ({false.label})"
    launches = MIN_LAUNCHES + false.launches + true.launches
    return Step(
        run, label, max(false.scratch, true.scratch), capturable, launches, overwrites=found.overwrites
    )
