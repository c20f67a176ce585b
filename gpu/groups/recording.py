"""Listing the launches of a step, by running it on an engine that only takes notes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.gpu.engine import CudaEngine
from pullback.gpu.kernels.launch import Launch
from pullback.gpu.step import Step

_FACTS = "architecture", "index", "info", "multiprocessors", "name", "shared_memory"


class _Unlisted(Exception):
    """A step does more than launch kernels."""


class Recorder:
    """Stands for an engine in one plan. Nothing is compiled, and nothing reaches the device."""

    def __init__(self, engine: CudaEngine) -> None:
        self._engine, self._only_launches = engine, True
        self._launches: list[Launch] | None = None  # a list while the step runs

    def __getattr__(self, name: str) -> Any:
        if name not in _FACTS:
            self._only_launches = False
            if self._launches is not None:
                raise _Unlisted
        return getattr(self._engine, name)

    def bind(self, launch: Launch) -> Callable[..., None]:
        def record(*given: object) -> None:
            assert self._launches is not None
            values = iter(given)
            args = tuple(next(values) if arg is ... else arg for arg in launch.args)
            self._launches.append(launch._replace(args=args))

        return record

    def kernel_step(self, launch: Launch, label: str | None = None) -> Step:
        return Step(self.bind(launch), label or launch.name, concurrent=True)

    def launches(self, step: Step, arguments: Sequence[object]) -> list[Launch]:
        """What the planned step launches, or nothing if it may do more than that."""
        if not (self._only_launches and step.concurrent and step.capturable):
            return []
        self._launches = []
        try:
            step.run(*arguments)
        except _Unlisted:
            return []
        return self._launches
