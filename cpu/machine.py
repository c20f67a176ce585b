"""The host's processor, and turning LLVM IR into code that it can call."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pullback.compiler import disk_cache
from pullback.core.dtypes import DType
from pullback.core.locks import ForkSafeLock, cached_property, no_fork
from pullback.cpu.background import Job
from pullback.cpu.mode import compile_mode

_lock = ForkSafeLock()  # the linker is for one thread at a time
_idle_targets: dict[Processor, list[Any]] = {}
_numbers = itertools.count()


class Processor(NamedTuple):
    """What code is generated for, in LLVM's names."""

    triple: str
    name: str
    features: str

    @property
    def masks(self) -> bool:
        """Whether a load or a store of some lanes is as fast as one of all."""
        return "+avx512bw" in self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.masks else 32  # NEON works on two registers at once


_UNKNOWN = Processor("", "", "")


def processor() -> Processor:
    """A plan may lay out native code before it learns that compiling is off, which must not load LLVM."""
    return _UNKNOWN if compile_mode() == "never" else _host()


@functools.lru_cache(1)
def _host() -> Processor:
    with no_fork:  # a child must not inherit half an import
        import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Processor(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def vector_lanes(dtype: DType) -> int:
    """How many values of a real dtype a vector should hold."""
    return processor().vector_bytes // dtype.itemsize


@contextmanager
def _target(chosen: Processor) -> Iterator[Any]:
    """A target machine, which is for one thread at a time."""
    import llvmlite.binding as llvm

    idle = _idle_targets.setdefault(chosen, [])
    try:
        machine = idle.pop()
    except IndexError:
        target = llvm.Target.from_triple(chosen.triple)
        machine = target.create_target_machine(
            chosen.name, chosen.features, opt=1, reloc="pic", codemodel="small"
        )
    yield machine
    idle.append(machine)


@functools.lru_cache(1)
def _linker() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_lljit_compiler(use_jit_link=True)


def _emitted(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)` outside llvmlite's one lock, which a context of its own does not need."""
    from llvmlite.binding import ffi

    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(emit, "_cfn", emit)(machine, module, 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def object_code(text: str, chosen: Processor) -> bytes:
    """Compile a module. The IR is written as it should run, so only its variables need a pass."""
    import llvmlite.binding as llvm

    with (
        _target(chosen) as target,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = chosen.triple, str(target.target_data)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(0)) as builder:
                passes.run(module, builder)
        return _emitted(target, module)


class Library:
    """A module, compiled or read from the disk cache, and loaded for as long as this object lives.

    It compiles in the background until `addresses` is read.
    """

    def __init__(self, text: str, names: Iterable[str]) -> None:
        self._names, chosen = list(names), _host() if processor() is _UNKNOWN else processor()
        import llvmlite.binding as llvm

        key = ("cpu", str(llvm.llvm_version_info), *chosen, text)
        self._code = Job(lambda: disk_cache.cached(key, lambda: object_code(text, chosen)))

    @cached_property
    def _loaded(self) -> Any:
        import llvmlite.binding as llvm

        builder = llvm.JITLibraryBuilder().add_object_img(self._code.result()).add_current_process()
        for name in self._names:
            builder.export_symbol(name)
        with _lock:
            return builder.link(_linker(), f"pullback{next(_numbers)}")

    @cached_property
    def addresses(self) -> dict[str, int]:
        return {name: self._loaded[name] for name in self._names}

    def pin(self) -> None:
        """Never unload this code, not even while Python shuts down."""
        self._loaded.detach()


class Symbol(NamedTuple):
    """The address of a function that may still be compiling."""

    library: Library
    name: str
