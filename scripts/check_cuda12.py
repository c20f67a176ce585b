"""Checks CUDA 12 without a GPU: its libraries load together, and have all that pullback calls or compiles.

    python scripts/check_cuda12.py [--version 12.6.2] [--into FOLDER] [--architectures sm_70 ...]

It installs the libraries of the cuda12 extra (about 1 GB), by default at the oldest release that
pyproject.toml admits, into a folder of its own. It needs Linux and nvmath-python.
"""

import argparse
import ast
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nvmath.bindings import cublas, cusolverDn

from pullback.extend import INEXACT
from pullback.gpu import catalogue
from pullback.gpu.kernels import nvrtc
from pullback.gpu.vendor import Blas, Solver

ROOT = Path(__file__).parent.parent
LOAD_ORDER = ("nvJitLink", "cublasLt", "cublas", "cusparse", "cusolver", "cufft", "nvrtc-builtins", "nvrtc")
CALLERS = ("gpu", "linalg", "einsum", "sparse", "library")
LIBRARIES = {"cusolver": (Solver, cusolverDn), "cublas": (Blas, cublas)}


def calls() -> Iterator[tuple[str, bool]]:
    """The name in each `.routine(name)` and `api.name()` of the source, and whether it comes with a dtype."""
    for path in (path for folder in CALLERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Call(ast.Attribute(attr="routine"), [ast.Constant(str(name)), *dtype]):
                    yield name, bool(dtype or node.keywords)
                case ast.Call(ast.Attribute(attr="routine")):
                    sys.exit(f"{path}:{node.lineno}: write the routine's name as a string literal")
                case ast.Call(ast.Attribute(ast.Name("api") | ast.Attribute(attr="api"), name)):
                    if name.islower():  # the driver's functions, which CuPy binds, are in camel case
                        yield name, False


def symbols() -> set[tuple[str, str]]:
    """(library, C function) for each call. The bindings' docstrings name their C functions."""
    found = set()
    for name, typed in set(calls()):
        bound = [
            (library, getattr(api, routine))
            for library, (handle, api) in LIBRARIES.items()
            for dtype in (INEXACT if typed else [None])
            if hasattr(api, routine := handle.routine_name(name, dtype))
        ]
        if not bound:
            sys.exit(f"nvmath has no binding for {name}")
        found |= {(library, re.findall(r"`(cu\w+)`", function.__doc__)[-1]) for library, function in bound}
    return found


def main() -> None:
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    ((package, oldest),) = re.findall(r"(cuda-toolkit\[.*\])>=(12[\d.]*)", project)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--version", default=oldest)
    parser.add_argument("--into", help="install here and keep the files")
    parser.add_argument("--architectures", nargs="*", default=["sm_70"], help="to compile the kernels for")
    options = parser.parse_args()
    wanted = symbols()
    with tempfile.TemporaryDirectory() as temporary:
        folder, requirement = Path(options.into or temporary), f"{package}=={options.version}"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder)]
        subprocess.run([*pip, requirement], check=True)
        paths = {name: next(folder.rglob(f"lib{name}.so.*")) for name in LOAD_ORDER}
        loaded = {name: ctypes.CDLL(str(path), os.RTLD_NOW) for name, path in paths.items()}
        # cuBLAS's header renames its oldest functions.
        missing = [s for name, s in wanted if not any(hasattr(loaded[name], s + v) for v in ("", "_v2"))]
    if missing:
        sys.exit(f"{requirement} lacks {', '.join(sorted(missing))}")
    print(f"{requirement} has all {len(wanted)} functions")
    if nvrtc.version()[0] != 12:
        sys.exit("another CUDA's NVRTC was loaded in place of this one")
    catalogue.discover()
    for architecture in options.architectures:
        catalogue.check(architecture=architecture)
        print("NVRTC {}.{} compiles the hand-written kernels for".format(*nvrtc.version()), architecture)


if __name__ == "__main__":
    main()
