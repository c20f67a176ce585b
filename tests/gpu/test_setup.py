"""Missing packages, drivers and libraries, and the command line."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import pullback as pb
from pullback.__main__ import main
from pullback.compiler import disk_cache
from pullback.gpu import driver, libraries
from pullback.gpu.kernels import nvrtc
from pullback.gpu.releases import Release, advice

DEV = Path(__file__).parents[2] / "scripts/dev.py"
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
    found, a = libraries.locate("cusolver"), 2 * pb.eye(600)
    monkeypatch.setenv("PULLBACK_CUSOLVER_PATH", "/no/such/library.so")
    with pytest.raises(pb.BackendUnavailableError, match="/no/such/library"):
        pb.linalg.eigvalsh(a)
    monkeypatch.setenv("PULLBACK_CUSOLVER_PATH", found)
    assert pb.linalg.eigvalsh(a).tolist() == pytest.approx([2] * 600)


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
    assert report.count("ran a test program") == 1 + pb.gpu.is_available()


@pytest.mark.llvm
def test_doctor_notices_a_broken_llvm(python):
    script = """
        import sys; sys.modules["llvmlite.binding"] = None
        from pullback.__main__ import main
        print(main(["doctor"]))
    """
    report = python(script, PULLBACK_CPU_COMPILE="auto")
    assert "cpu: llvmlite does not work" in report and report.endswith("1")


def test_doctor_tells_a_library_that_does_not_load(capsys, monkeypatch, tmp_path):
    (broken := tmp_path / "libcufft.so").write_text("not a library")
    monkeypatch.setenv("PULLBACK_CUFFT_PATH", str(broken))
    main(["doctor"])
    report = capsys.readouterr().out
    assert re.search("^cufft +does not load$", report, re.MULTILINE) and str(broken) in report


@pytest.mark.skipif(sys.platform != "linux", reason="it names a library as Linux does")
def test_a_library_that_is_found_and_does_not_load_is_not_called_missing(python, tmp_path):
    """With a library that no extra installs, since wheels come first in the search."""
    pytest.importorskip("cuda.pathfinder")
    (tmp_path / "lib").mkdir()
    for major in (12, 13):
        (tmp_path / f"lib/libnvjpeg.so.{major}").write_text("not a library")
    script = """
        import pytest
        from pullback.gpu import libraries
        with pytest.raises(libraries.LoadError) as caught:
            libraries.locate("nvjpeg")
        print(caught.value)
    """
    message = python(script, CONDA_PREFIX=tmp_path)
    assert "was found but did not load" in message and str(tmp_path) in message


def test_a_package_that_does_not_import_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "half_installed.py").write_text("import its_missing_part")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(libraries.LoadError, match=r"is there but did not import.*its_missing_part"):
        libraries.require("half_installed", "this")
    with pytest.raises(pb.BackendUnavailableError, match="which is missing; install") as caught:
        libraries.require("not_installed.part", "this")
    assert not isinstance(caught.value, libraries.LoadError)


@pytest.mark.parametrize(
    ("version", "capabilities", "extras"),
    [
        (13000, [90], ["cuda13"]),
        (13020, [75], ["cuda13"]),
        (13000, [70], ["cuda12"]),  # a V100 under the last driver that has it
        (13000, [120, 70], ["cuda12"]),
        (13000, [110, 70], ["cuda13"]),  # no release has both
        (12080, [120], ["cuda12"]),
        (12020, [80], ["cuda12"]),
        (11080, [80], []),
        (12090, [110], []),
        (13000, [61], []),
        (0, [], []),
    ],
)
def test_the_set_up_script_chooses_by_driver_and_gpu(version, capabilities, extras, capsys):
    assert runpy.run_path(str(DEV))["cuda_extras"](version, capabilities) == extras
    assert ("for the CPU alone" in capsys.readouterr().err) == bool(capabilities and not extras)


@pytest.mark.gpu
def test_the_set_up_script_sees_what_the_package_does():
    version, capabilities = runpy.run_path(str(DEV))["find_gpus"]()
    assert Release.from_number(version) == driver.release() >= (12, 0)
    assert [f"sm_{capability}" for capability in capabilities] == [d.architecture for d in pb.gpu.devices()]


@pytest.mark.parametrize(
    ("newest", "capability", "said"),
    [
        (Release(13, 0), 70, "pip install 'pullback[cuda12]'"),
        (Release(12, 8), 120, "pip install 'pullback[cuda12]' 'cuda-toolkit>=12.8'"),
        (Release(13, 0), 120, "pip install 'pullback[cuda13]'"),
        (Release(12, 9), 110, "driver to 580 or later"),
        (Release(11, 8), 80, "driver to 525 or later"),
        (Release(13, 0), 61, "use device='cpu'"),
    ],
)
def test_advice_on_what_to_install(newest, capability, said):
    assert advice(newest, capability).endswith(said)


@pytest.mark.nvrtc
def test_the_architecture_is_checked_against_the_installed_compiler():
    def check(architecture):
        driver.check_architecture(driver.DeviceInfo("cuda:0", "a GPU", architecture, 1, 1), Release(13, 0))

    check("sm_80")
    unknown, extra = ("sm_70", "cuda12") if nvrtc.version() >= (13, 0) else ("sm_110", "cuda13")
    with pytest.raises(pb.BackendUnavailableError, match=rf"a GPU \({unknown}\).*pullback\[{extra}\]"):
        check(unknown)


@pytest.mark.gpu
def test_the_float64_rate_comes_from_the_device():
    info = pb.gpu.devices()[0]
    known = {"sm_70": 1 / 2, "sm_80": 1 / 2, "sm_90": 1 / 2, "sm_75": 1 / 32, "sm_89": 1 / 64}
    assert 1 / 128 <= info.float64_rate <= 1 / 2
    assert info.float64_rate == known.get(info.architecture, info.float64_rate)


@pytest.mark.gpu
def test_doctor_says_what_to_fix(capsys, monkeypatch):
    monkeypatch.setenv("PULLBACK_CUFFT_PATH", "/no/such/library.so")
    assert main(["doctor"]) == 1
    assert "PULLBACK_CUFFT_PATH=/no/such/library.so" in capsys.readouterr().out
