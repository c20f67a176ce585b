"""The catalogue of hand-written kernels. It plans launches, and never allocates or launches."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from pullback.core.engine import BackendKind
from pullback.core.registry import registry
from pullback.errors import RegistryError
from pullback.gpu.kernels import nvrtc
from pullback.gpu.kernels.launch import Launch

__all__ = ["check", "entries", "entry"]

Plan = Callable[..., Launch | Sequence[Launch]]
P = TypeVar("P", bound=Plan)


class Entry(NamedTuple):
    """A pure function that picks the launches of a kernel, and sample arguments for it."""

    name: str
    plan: Plan
    samples: Sequence[tuple[Any, ...]]

    def launches(self) -> list[Launch]:
        """The launches of all the samples."""
        planned = [self.plan(*sample) for sample in self.samples]
        return [launch for one in planned for launch in ([one] if isinstance(one, Launch) else one)]


_entries: dict[str, Entry] = {}


def entry(name: str, *, samples: Sequence[tuple[Any, ...]]) -> Callable[[P], P]:
    """Decorates a plan, to list it under `name`. `samples` holds tuples of its arguments."""

    def declare(plan: P) -> P:
        if name in _entries or not samples:
            raise RegistryError(f"the kernel {name!r} needs a name of its own and at least one sample")
        _entries[name] = Entry(name, plan, samples)
        return plan

    return declare


def discover() -> None:
    """Imports the module of every lazily registered CUDA plan, so that its kernels are listed."""
    for family in list(registry.families.values()):
        for (_, backend), cell in family.cells().items():
            if backend is BackendKind.CUDA and (path := getattr(cell.plan, "path", None)):
                importlib.import_module(path.partition(":")[0])


def entries(prefix: str = "") -> list[Entry]:
    """The entries, of the modules imported so far, whose names start with `prefix`."""
    return [_entries[name] for name in sorted(_entries) if name.startswith(prefix)]


def check(prefix: str = "", architecture: str = "sm_90") -> None:
    """Compiles the samples of those entries, and checks each launch against its kernel."""
    launches = [launch for found in entries(prefix) for launch in found.launches()]
    for launch in launches:
        nvrtc.start(launch.source, launch.name, architecture)
    for launch in launches:
        launch.check(architecture)
