"""Running a lowered program on buffers: allocating its results, and choosing how to launch it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.engine import Executable
from pullback.gpu.driver import cupy
from pullback.gpu.lowering import Lowered, named
from pullback.gpu.pool import Buffer
from pullback.gpu.replay import Replay, Segment, segments

Body = Callable[..., Sequence[Buffer]]

_MAX_UNROLLED = 32
# Past this many operands, or this many runs without a graph, staging costs less than it saves.
_MAX_UNSTAGED, _MAX_MISSES = 24, 24


def direct(lowered: Lowered) -> Body:
    """A function from input buffers to output buffers that launches the steps one by one."""
    if len(lowered.calls) <= _MAX_UNROLLED:
        return _unrolled(lowered)
    collect = lowered.collector(lowered.result_slots)

    def body(*inputs: Any) -> Sequence[Buffer]:
        table, results, _workspace = _allocate(lowered, inputs)
        lowered.launch(table)
        return collect(inputs, results)

    return body


def _unrolled(lowered: Lowered) -> Body:
    """`direct` as straight-line Python: for one op, a table would cost half as much as the launch."""
    pool, inputs = lowered.engine.pool, range(len(lowered.input_specs))
    scope: dict[str, Any] = {"workspace": pool.workspace, "upload": lowered.engine.upload}
    lines = [f"def body({', '.join(f'v{slot}' for slot in inputs)}):"]
    terms = [f"v{slot}" if slot in lowered.scalars else f"v{slot}.ptr" for slot in inputs]
    for slot, size in zip(lowered.result_slots, lowered.result_sizes):
        scope[f"allocate{slot}"] = pool.allocator(size)
        lines.append(f"v{slot} = allocate{slot}({size})")
        terms.append(f"v{slot}.ptr")
    if lowered.offsets:
        lines.append(f"held = workspace({lowered.arena_size}); arena = held.ptr")
    terms += [f"arena + {offset}" for offset in lowered.offsets]
    for slot, value in enumerate(lowered.fixed, len(terms)):
        scope[f"fixed{slot}"], scope[f"v{slot}"] = value, lowered.constants.get(slot)
        terms.append(f"fixed{slot}")
    for index, (step, reads, writes) in enumerate(lowered.calls):
        scope[f"run{index}"] = step.run
        lines.append(f"run{index}({', '.join(terms[slot] for slot in reads + writes)})")
    outputs = [f"upload(v{slot})" if slot in lowered.scalars else f"v{slot}" for slot in lowered.outputs]
    lines.append(f"return [{', '.join(outputs)}]")
    exec(compile("\n    ".join(lines), "<pullback CUDA program>", "exec"), scope)
    return scope.pop("body")  # type: ignore[no-any-return]


def _allocate(lowered: Lowered, inputs: Sequence[Any]) -> tuple[list[Any], list[Buffer], Buffer]:
    """The table of one run, and the results and the workspace that it points into."""
    pool = lowered.engine.pool
    results = [pool.allocate(size) for size in lowered.result_sizes]
    workspace = pool.workspace(lowered.arena_size)
    operands = [x if slot in lowered.scalars else x.ptr for slot, x in enumerate([*inputs, *results])]
    return lowered.table(operands, workspace.ptr), results, workspace


class CudaExecutable(Executable):
    """A prepared program. The inputs in `scalars` come as host arrays."""

    def __init__(self, lowered: Lowered, scalars: frozenset[int]) -> None:
        self._lowered, self._scalars, self._segments = lowered, scalars, segments(lowered)
        self._replay: Replay | None = None
        if any(segment.graph for segment in self._segments):
            self._replay = Replay(lowered, staging=lowered.result_slots.stop > _MAX_UNSTAGED)
        else:
            self._direct = direct(lowered)
        self._run = lowered.engine.guarded(self._launch)

    def run(self, *inputs: Any) -> Sequence[Buffer]:
        return self._run(self._placed(inputs) if self._scalars else inputs)

    def _launch(self, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        replay = self._replay
        if replay and replay.misses > _MAX_MISSES and not replay.staging:
            replay = self._replay = Replay(self._lowered, staging=True)
        outputs = replay.run(inputs) if replay else self._direct(*inputs)
        self._lowered.engine.pace()
        return outputs

    def _placed(self, inputs: Sequence[Any]) -> list[Buffer]:
        return [self._lowered.engine.upload(x) if i in self._scalars else x for i, x in enumerate(inputs)]

    def explain(self) -> str:
        lowered = self._lowered
        graphs = sum(segment.graph for segment in self._segments)
        lines = [f"{lowered.engine}: {_count(len(lowered.calls), 'step')}, {_count(graphs, 'graph segment')}"]
        for segment in self._segments:
            lines += _describe(segment)
        arena = self._replay.arena_size if self._replay else lowered.arena_size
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
        lowered, cuda = self._lowered, cupy().cuda

        def timed(*placed: Any) -> list[float]:
            table, _results, _workspace = _allocate(lowered, placed)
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
