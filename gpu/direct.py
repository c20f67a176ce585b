"""Running a lowered program without graphs, by launching its steps one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from pullback.gpu.lowering import Lowered
from pullback.gpu.pool import Buffer

Body = Callable[..., Sequence[Buffer]]


_MAX_UNROLLED = 32


def direct(lowered: Lowered) -> Body:
    """A function from input buffers to output buffers that launches the steps one by one."""
    if len(lowered.calls) <= _MAX_UNROLLED:
        return _unrolled(lowered)
    collect = lowered.collector(lowered.result_slots)

    def body(*inputs: Any) -> Sequence[Buffer]:
        table, results, _workspace = allocate(lowered, inputs)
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
        scope[f"allocate{slot}"], scope[f"size{slot}"] = pool.allocator(size), size
        lines.append(f"v{slot} = allocate{slot}(size{slot})")
        terms.append(f"v{slot}.ptr")
    if lowered.offsets:
        scope["arena_size"] = lowered.arena_size
        lines.append("held = workspace(arena_size); arena = held.ptr")
    for slot, offset in enumerate(lowered.offsets, len(terms)):
        scope[f"offset{slot}"] = offset
        terms.append(f"arena + offset{slot}")
    for slot, value in enumerate(lowered.fixed, len(terms)):
        scope[f"fixed{slot}"], scope[f"v{slot}"] = value, lowered.constants.get(slot)
        terms.append(f"fixed{slot}")
    for index, (step, reads, writes) in enumerate(lowered.calls):
        scope[f"run{index}"] = step.run
        lines.append(f"run{index}({', '.join(terms[slot] for slot in reads + writes)})")
    outputs = [f"upload(v{slot})" if slot in lowered.scalars else f"v{slot}" for slot in lowered.outputs]
    lines.append(f"return [{', '.join(outputs)}]")
    exec(_code("\n    ".join(lines)), scope)
    return scope.pop("body")  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _code(source: str) -> CodeType:
    """The source holds no size, so a new shape does not wait for Python's compiler."""
    return compile(source, "<pullback CUDA program>", "exec")


def allocate(lowered: Lowered, inputs: Sequence[Any]) -> tuple[list[Any], list[Buffer], Buffer]:
    """The table of one run, and the results and the workspace that it points into."""
    pool = lowered.engine.pool
    results = [pool.allocate(size) for size in lowered.result_sizes]
    workspace = pool.workspace(lowered.arena_size)
    operands = [x if slot in lowered.scalars else x.ptr for slot, x in enumerate([*inputs, *results])]
    return lowered.table(operands, workspace.ptr), results, workspace
