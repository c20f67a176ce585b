"""Running a lowered program on buffers: allocating its results, and choosing how to launch it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from pullback.core.engine import Executable
from pullback.gpu.driver import cupy
from pullback.gpu.lowering import Lowered, named
from pullback.gpu.pool import Buffer
from pullback.gpu.replay import Replay, Segment, segments

T = TypeVar("T")
Body = Callable[..., Sequence[Buffer]]

_MAX_UNROLLED = 32


def direct(lowered: Lowered) -> Body:
    """A function from input buffers to output buffers that launches the steps one by one."""
    if len(lowered.calls) <= _MAX_UNROLLED:
        return _unrolled(lowered)
    collect = _collector(lowered, lowered.result_slots)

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
    if lowered.arena_size:
        lines.append(f"held = workspace({lowered.arena_size}); arena = held.ptr")
    terms += [f"arena + {offset}" if lowered.arena_size else "0" for offset in lowered.offsets]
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


def _replayed(lowered: Lowered, replay: Replay) -> Body:
    collect = _collector(lowered, replay.result_slots)
    return lambda *inputs: collect(inputs, replay.run(inputs))


def _after_uploads(body: Callable[..., T], lowered: Lowered, uploads: frozenset[int], *inputs: Any) -> T:
    return body(*[lowered.engine.upload(x) if slot in uploads else x for slot, x in enumerate(inputs)])


def _allocate(lowered: Lowered, inputs: Sequence[Any]) -> tuple[list[Any], list[Buffer], Buffer]:
    """The table of one run, and the results and the workspace that it points into."""
    pool = lowered.engine.pool
    results = [pool.allocate(size) for size in lowered.result_sizes]
    workspace = pool.workspace(max(lowered.arena_size, 1))
    operands = [x if slot in lowered.scalars else x.ptr for slot, x in enumerate([*inputs, *results])]
    return lowered.table(operands, workspace.ptr), results, workspace


def _collector(lowered: Lowered, result_slots: Sequence[int]) -> Body:
    """A function that picks the outputs from the inputs, the results in this order, and the constants."""
    slots = [*range(len(lowered.input_specs)), *result_slots, *lowered.constants]
    position = {slot: index for index, slot in enumerate(slots)}
    picks, constants = [position[slot] for slot in lowered.outputs], list(lowered.constants.values())
    returned_scalars = lowered.scalars.intersection(lowered.outputs)

    def collect(inputs: Sequence[Any], results: Sequence[Buffer]) -> list[Buffer]:
        buffers = [*inputs, *results, *constants]
        for slot in returned_scalars:
            buffers[slot] = lowered.engine.upload(buffers[slot])
        return list(map(buffers.__getitem__, picks))

    return collect


class CudaExecutable(Executable):
    """A prepared program. `uploads` are the inputs that come as host arrays but are read from memory."""

    def __init__(self, lowered: Lowered, uploads: frozenset[int]) -> None:
        self._lowered, self._uploads = lowered, uploads
        self._segments = segments(lowered)
        self._replay = Replay(lowered) if any(segment.graph for segment in self._segments) else None
        launch = direct(lowered) if self._replay is None else _replayed(lowered, self._replay)
        if uploads:
            launch = partial(_after_uploads, launch, lowered, self._uploads)
        pace = lowered.engine.pace

        def body(*inputs: Any) -> Sequence[Buffer]:
            outputs = launch(*inputs)
            pace()
            return outputs

        self._run = lowered.engine.guarded(body)

    def run(self, *inputs: Any) -> Sequence[Buffer]:
        return self._run(*inputs)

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

        seconds = _after_uploads(lowered.engine.guarded(timed), lowered, self._uploads, *inputs)
        return [(call.step.label, taken) for call, taken in zip(lowered.calls, seconds)]


def _describe(segment: Segment) -> list[str]:
    return [
        "graph:" if segment.graph else "launched directly:",
        *(f"  {c.step.label}" for c in segment.calls),
    ]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
