"""A prepared program on CUDA: the choice between graphs and direct launches, and its reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.core.engine import Executable
from pullback.gpu.direct import allocate, direct
from pullback.gpu.driver import cupy
from pullback.gpu.lowering import Lowered, named
from pullback.gpu.pool import Buffer
from pullback.gpu.replay import Replay, Segment, segments

# Past this many operands, or this many runs without a graph, staging costs less than it saves.
_MAX_UNSTAGED, _MAX_MISSES = 24, 24
_LONG = 256  # launches, beside which staging costs nothing, and recording a second graph much


class _Ready:
    """A program's steps, and what runs them: graphs, or direct launches."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self.segments = lowered, segments(lowered)
        self.replay: Replay | None = None
        if any(segment.graph for segment in self.segments):
            long = sum(call.step.launches for call in lowered.calls) >= _LONG
            self.replay = Replay(lowered, staging=long or lowered.result_slots.stop > _MAX_UNSTAGED)
        else:
            self.direct = direct(lowered)


class CudaExecutable(Executable):
    """A prepared program. The inputs in `scalars` come as host arrays."""

    def __init__(self, lowered: Lowered, scalars: frozenset[int]) -> None:
        engine, program = lowered.engine, lowered.program
        self._engine, self._scalars = engine, scalars
        self._ready = engine.resident(_Ready(lowered), lambda: _Ready(Lowered(engine, program, frozenset())))
        self._run = engine.guarded(self._launch)

    def run(self, *inputs: Any) -> Sequence[Buffer]:
        return self._run(self._placed(inputs) if self._scalars else inputs)

    def _launch(self, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        ready = self._ready.get()
        replay = ready.replay
        if replay and replay.misses > _MAX_MISSES and not replay.staging:
            replay = ready.replay = Replay(ready.lowered, staging=True)
        outputs = replay.run(inputs) if replay else ready.direct(*inputs)
        self._engine.pace()
        return outputs

    def _placed(self, inputs: Sequence[Any]) -> list[Buffer]:
        return [self._engine.upload(x) if i in self._scalars else x for i, x in enumerate(inputs)]

    def explain(self) -> str:
        ready = self._engine.guarded(self._ready.get)()
        lowered = ready.lowered
        graphs = sum(segment.graph for segment in ready.segments)
        lines = [f"{lowered.engine}: {_count(len(lowered.calls), 'step')}, {_count(graphs, 'graph segment')}"]
        for segment in ready.segments:
            lines += _describe(segment)
        arena = ready.replay.arena_size if ready.replay else lowered.arena_size
        parts = {
            "outputs": sum(lowered.result_sizes),
            "temporaries": arena,
            "constants": lowered.constant_bytes,
        }
        shares = ", ".join(f"{name} {size:,}" for name, size in parts.items())
        return "\n".join(
            [*lines, f"peak memory: {sum(parts.values()):,} bytes besides the inputs ({shares})"]
        )

    def profile(self, *inputs: Any) -> list[tuple[str, float]]:
        lowered, cuda = self._engine.guarded(self._ready.get)().lowered, cupy().cuda

        def timed(*placed: Any) -> list[float]:
            table, _results, _workspace = allocate(lowered, placed)
            lowered.launch(table)  # so that compiling and loading are not timed
            events = [(cuda.Event(), cuda.Event()) for _ in lowered.calls]
            for (step, reads, writes), (start, stop) in zip(lowered.calls, events):
                run, arguments = named(step), [table[slot] for slot in reads + writes]
                cuda.runtime.eventRecord(start.ptr, lowered.engine.stream)
                run(*arguments)
                cuda.runtime.eventRecord(stop.ptr, lowered.engine.stream)
            lowered.engine.synchronize()
            return [cuda.get_elapsed_time(start, stop) / 1e3 for start, stop in events]

        seconds = lowered.engine.guarded(timed)(*self._placed(inputs))
        return [(call.step.label, taken) for call, taken in zip(lowered.calls, seconds)]


def _describe(segment: Segment) -> list[str]:
    return [
        "graph:" if segment.graph else "launched directly:",
        *(f"  {c.step.label}" for c in segment.calls),
    ]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
