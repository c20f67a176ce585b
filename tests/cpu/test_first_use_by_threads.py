"""SciPy's routines load at their first use, which several threads may make at once."""

import subprocess
import sys

PROGRAM = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import scipy
from pullback.cpu.fortran import Fortran, thread_controls

def users_own():
    import scipy.linalg  # first: Python's own locks can cross between a package and its module
    from scipy.linalg.cython_lapack import __pyx_capi__
    return __pyx_capi__["dgetrf"]

double = np.dtype(float)
uses = [lambda: Fortran.GEMM.address(double), lambda: Fortran.GETRF.address(double)] * 2
uses += [lambda: Fortran.GEMM.function(double), thread_controls] + [users_own] * int(sys.argv[1])
start = threading.Barrier(len(uses))
sys.setswitchinterval(1e-6)

def at_once(use):
    start.wait()
    return use()

with ThreadPoolExecutor(len(uses)) as pool:
    results = list(pool.map(at_once, uses))
assert results[:2] == results[2:4]
"""


def test_threads_load_blas_and_lapack_at_once():
    for beside_an_import in "01":
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, beside_an_import], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
