"""Compiling and checking kernels, which needs NVRTC but no device."""

from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback.extend import Failure
from pullback.gpu import STATUS, Launch, catalogue, ctype
from pullback.gpu.kernels import nvrtc

pytestmark = pytest.mark.nvrtc

catalogue.discover()

SOURCE = """
__global__ void kernel(const float* __restrict__ x, void* status, int code, unsigned char small, bool flag,
                       pb::complex64 z, pb::Array<int, 2> pair) {}
"""
ARGS = (..., STATUS, Failure(ValueError, "bad"), 255, True, 1j, np.array([1, 2], np.int32))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", [entry.name for entry in catalogue.entries()])
def test_every_entry_compiles(name, architecture):
    catalogue.check(name, architecture)


def test_every_kernel_file_is_in_the_catalogue():
    sources = {launch.source for entry in catalogue.entries() for launch in entry.launches()}
    files = [
        path for package in (pb.gpu, pb.linalg, pb.fft) for path in Path(package.__path__[0]).rglob("*.cu")
    ]
    assert files
    assert [path.name for path in files if not any(path.read_text("utf-8") in s for s in sources)] == []


def test_the_catalogue_refuses_a_second_entry_of_one_name():
    with pytest.raises(pb.RegistryError, match=r"engine\.stage"):
        catalogue.entry("engine.stage", samples=[()])(print)


def test_parameter_types_are_read_from_the_kernel():
    dtypes = pb.extend.ALL
    types = [*map(ctype, dtypes), "const double*", "double*"]
    found = nvrtc.start(f"__global__ void k({', '.join(types)}) {{}}", "k", "sm_90").result().parameters
    assert list(found) == [
        *((dtype.kind, dtype.itemsize, False, False) for dtype in dtypes),
        ("f", 8, True, False),
        ("f", 8, True, True),
    ]


@pytest.mark.parametrize(
    ("position", "value"), [(2, 2**31), (2, 1.5), (3, -1), (4, 2), (5, None), (6, np.zeros(2)), (6, 3)]
)
def test_an_argument_must_fit_its_parameter(position, value):
    Launch(SOURCE, "kernel", 1, 1, ARGS).check()
    with pytest.raises(pb.DTypeError, match=f"kernel: parameter {position} is"):
        Launch(SOURCE, "kernel", 1, 1, (*ARGS[:position], value, *ARGS[position + 1 :])).check()


def test_the_number_of_arguments_is_checked():
    with pytest.raises(pb.ArgumentError, match=r"takes 7 arguments \(const float\*, void\*, int,.*got 6"):
        Launch(SOURCE, "kernel", 1, 1, ARGS[:-1]).check()


@pytest.mark.parametrize(("grid", "block"), [(0, 1), (2**31, 1), ((1, 65536), 1), (1.5, 1), (1, (64, 32))])
def test_a_launch_that_no_device_takes_is_refused(grid, block):
    with pytest.raises(pb.ArgumentError, match="kernel: "):
        Launch(SOURCE, "kernel", grid, block, ARGS).check()


def test_a_compiler_error_gives_the_line():
    with pytest.raises(pb.CompileError, match=r'(?s)\(2\): error: identifier "missing".*x\[0\] = missing'):
        Launch("__global__ void k(float* x) {\n  x[0] = missing;\n}", "k", 1, 1, (...,)).check()


def test_a_missing_kernel_is_named():
    with pytest.raises(pb.CompileError, match="absent"):
        Launch(SOURCE, "absent", 1, 1, ()).check()


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_rebuilt(python, tmp_path):
    script = """
        from pullback.gpu.kernels import nvrtc
        compiled, compile_ = [], nvrtc._compile
        nvrtc._compile = lambda *args: compiled.append(args) or compile_(*args)
        images = {nvrtc.start("__global__ void k() {}", "k", a).result().image for a in ("sm_80", "sm_90")}
        print(len(images), len(compiled))
    """
    assert python(script, PULLBACK_CACHE_DIR=tmp_path) == "2 2"
    assert python(script, PULLBACK_CACHE_DIR=tmp_path) == "2 0"
    entry = next(tmp_path.rglob("*.bin"))
    entry.write_bytes(entry.read_bytes()[:500])
    assert python(script, PULLBACK_CACHE_DIR=tmp_path) == "2 1"
