"""Missing packages, drivers and libraries, and the command line."""

import json
import sys

import pytest

import pullback as pb
from pullback.__main__ import main
from pullback.compiler import disk_cache
from pullback.gpu import libraries

WITHOUT_A_GPU = """
    import os, pytest, pullback as pb
    assert pb.gpu.devices() == [] and pb.gpu.is_available() is False
    with pytest.raises(pb.BackendUnavailableError) as caught:
        pb.gpu.CudaEngine.open(0)
    with pytest.raises(pb.BackendUnavailableError):
        pb.ones(2, device="cuda")
    assert float(pb.sum(pb.ones(2))) == 2
    os.environ["PULLBACK_REQUIRE_GPU"] = "1"
    with pytest.raises(pb.BackendUnavailableError):
        pb.gpu.is_available()
    print(caught.value)
"""


def test_without_a_device_the_error_says_what_is_missing(python):
    message = python(WITHOUT_A_GPU, CUDA_VISIBLE_DEVICES="", PULLBACK_REQUIRE_GPU=0)
    assert any(cause in message for cause in ("no NVIDIA driver", "no CUDA device", "needs cupy"))


@pytest.mark.gpu
def test_without_cupy_the_error_says_what_to_install(python):
    message = python("\n    import sys; sys.modules['cupy'] = None" + WITHOUT_A_GPU, PULLBACK_REQUIRE_GPU=0)
    assert "needs cupy" in message and "pullback[cuda13]" in message


def test_listing_kernels_loads_no_cuda_package(python):
    script = """
        import sys
        from pullback.gpu import catalogue
        catalogue.discover()
        assert all(entry.launches() for entry in catalogue.entries())
        print([name for name in ("cupy", "nvmath") if name in sys.modules])
    """
    assert python(script) == "[]"


@pytest.mark.parametrize("device", ["gpu", "cuda:-1", -1, 0.5, None])
def test_open_checks_its_device(device):
    with pytest.raises(pb.ArgumentError, match="an index or 'cuda:N'"):
        pb.gpu.CudaEngine.open(device)


@pytest.mark.parametrize("name", libraries.OVERRIDABLE)
@pytest.mark.parametrize("path", ["/no/such/library.so", sys.executable, "libm.so.6"])
def test_a_wrong_library_path_is_named(name, path, monkeypatch):
    monkeypatch.setenv(f"PULLBACK_{name.upper()}_PATH", path)
    with pytest.raises(pb.BackendUnavailableError, match=f"PULLBACK_{name.upper()}_PATH={path}"):
        libraries.locate(name)


@pytest.mark.gpu
def test_a_wrong_library_path_is_not_remembered(engine, monkeypatch):
    found, a = libraries.locate("cusolver"), 2 * pb.eye(200)
    monkeypatch.setenv("PULLBACK_CUSOLVER_PATH", "/no/such/library.so")
    with pytest.raises(pb.BackendUnavailableError, match="/no/such/library"):
        pb.linalg.eigvalsh(a)
    monkeypatch.setenv("PULLBACK_CUSOLVER_PATH", found)
    assert pb.linalg.eigvalsh(a).tolist() == pytest.approx([2] * 200)


@pytest.mark.gpu
def test_one_library_loads_alone_and_nvmath_still_imports(python):
    script = """
        import sys, pullback as pb
        api = pb.gpu.CudaEngine.open(0).cublas.api
        assert not {"nvmath.bindings.cusolverDn", "nvmath.linalg"} & set(sys.modules)
        import nvmath
        print(nvmath.bindings.cublas is api, callable(nvmath.linalg.advanced.matmul))
    """
    assert python(script) == "True True"


def test_capabilities_command(capsys):
    assert main(["capabilities", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pb.capabilities()
    assert main(["capabilities"]) == 0
    assert ["core", "exp", "native", "native"] in [
        row.split()[:4] for row in capsys.readouterr().out.splitlines()
    ]


def test_kernels_command(capsys):
    assert main(["kernels"]) == 0
    listed = [row.split()[0] for row in capsys.readouterr().out.splitlines()[1:]]
    assert listed == [entry.name for entry in pb.gpu.catalogue.entries()]
    assert "engine.stage" in listed


def test_cache_command(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    disk_cache.cached(["key"], lambda: b"value")
    assert main(["cache"]) == 0
    assert f"{tmp_path}: 1 entries" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert f"{tmp_path}: 0 entries" in capsys.readouterr().out


def test_doctor_command(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert pb.__version__ in report
    assert report.count("compiled and ran") == 1 + pb.gpu.is_available()


@pytest.mark.gpu
def test_doctor_says_what_to_fix(capsys, monkeypatch):
    monkeypatch.setenv("PULLBACK_CUFFT_PATH", "/no/such/library.so")
    assert main(["doctor"]) == 1
    assert "PULLBACK_CUFFT_PATH=/no/such/library.so" in capsys.readouterr().out
