"""Checks, without a GPU, that CUDA 12's cuSOLVER and cuBLAS have every function that pullback calls.

    python scripts/check_cuda12.py [--version 11.7.1.2] [--into FOLDER]

It installs nvidia-cusolver-cu12, by default at the oldest version that pyproject.toml allows, with the
libraries that it needs (about 1 GB) into a folder of its own. It needs Linux and nvmath-python.
"""

import argparse
import ast
import ctypes
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nvmath.bindings import cublas, cusolverDn

from pullback.extend import INEXACT
from pullback.gpu.vendor import Blas, Solver

ROOT = Path(__file__).parent.parent
PACKAGE = "nvidia-cusolver-cu12"
LOAD_ORDER = ("nvJitLink", "cublasLt", "cublas", "cusparse", "cusolver")
LIBRARIES = {"cusolver": (Solver, cusolverDn), "cublas": (Blas, cublas)}


def calls() -> Iterator[tuple[str, bool]]:
    """The name in each `.routine(name)` and `api.name()` of the source, and whether it comes with a dtype."""
    for path in (path for folder in ("gpu", "linalg", "einsum") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Call(ast.Attribute(attr="routine"), [ast.Constant(str(name)), *dtype]):
                    yield name, bool(dtype or node.keywords)
                case ast.Call(ast.Attribute(attr="routine")):
                    sys.exit(f"{path}:{node.lineno}: write the routine's name as a string literal")
                case ast.Call(ast.Attribute(ast.Name("api") | ast.Attribute(attr="api"), name)):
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
    oldest = re.findall(rf"{PACKAGE}>=([\d.]+)", (ROOT / "pyproject.toml").read_text("utf-8"))[0]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--version", default=oldest)
    parser.add_argument("--into", help="install here and keep the files")
    options = parser.parse_args()
    wanted = symbols()
    with tempfile.TemporaryDirectory() as temporary:
        folder, requirement = Path(options.into or temporary), f"{PACKAGE}=={options.version}"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder)]
        subprocess.run([*pip, requirement], check=True)
        loaded = {name: ctypes.CDLL(str(next(folder.rglob(f"lib{name}.so.*")))) for name in LOAD_ORDER}
        # cuBLAS's header renames its oldest functions.
        missing = [s for name, s in wanted if not any(hasattr(loaded[name], s + v) for v in ("", "_v2"))]
    if missing:
        sys.exit(f"{requirement} lacks {', '.join(sorted(missing))}")
    print(f"{requirement} has all {len(wanted)} functions")


if __name__ == "__main__":
    main()
