"""Forks while other threads work, and caches that hold arrays."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
import weakref

import numpy as np
import pytest

import pullback as pb
from pullback.core.caching import MAX_CACHED_BYTES, BoundedCache, memoize
from pullback.core.locks import ForkSafeLock
from pullback.core.spec import Spec
from pullback.core.staging import stage


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_lock_that_another_thread_holds():
    lock, entered, steps = ForkSafeLock(), threading.Event(), []

    def work():
        with lock, lock:
            entered.set()
            time.sleep(0.05)
            steps.append("done")

    thread = threading.Thread(target=work)
    thread.start()
    entered.wait()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forking with threads
        child = os.fork()
    if not child:
        signal.alarm(5)
        with lock:
            os._exit(0 if steps == ["done"] else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_an_import_that_the_package_set_off(tmp_path, monkeypatch):
    (tmp_path / "slow_to_load.py").write_text("import time\ntime.sleep(0.2)\nready = True")
    monkeypatch.syspath_prepend(tmp_path)
    thread = threading.Thread(target=exec, args=("import slow_to_load", {"__name__": "pullback.somewhere"}))
    thread.start()
    while "slow_to_load" not in sys.modules:
        time.sleep(0.001)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        os._exit(0 if hasattr(sys.modules["slow_to_load"], "ready") else 1)
    thread.join()
    del sys.modules["slow_to_load"]
    assert os.waitpid(child, 0)[1] == 0


def fork_while_a_section_runs(setup, work):
    """What a new process writes to stderr if it forks while `work` is about to run in another thread."""
    script = f"""
        import os, threading, time, warnings
        from pullback.core import locks
        {setup}

        def section():
            with locks.no_fork:
                entered.set()
                time.sleep(0.2)
                {work}

        warnings.simplefilter("ignore", DeprecationWarning)
        entered = threading.Event()
        threading.Thread(target=section).start()
        entered.wait()
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("setup", "work"),
    [
        ("import logging", "logging.getLogger('new')"),
        ("", "import logging"),
        ("from concurrent.futures import ThreadPoolExecutor", "ThreadPoolExecutor().submit(int).result()"),
    ],
)
def test_a_waiting_fork_holds_no_lock_of_the_standard_library(setup, work):
    assert fork_while_a_section_runs(setup, work) == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_stops_waiting_for_a_thread_that_waits_for_the_fork():
    setup = (
        "locks._WAIT_SECONDS, held = 0.5, threading.Lock(); "
        "os.register_at_fork(before=held.acquire, after_in_parent=held.release)"
    )
    assert "RuntimeWarning: os.fork waited" in fork_while_a_section_runs(setup, "held.acquire()")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_import_starts_between_the_wait_and_the_fork(tmp_path):
    (tmp_path / "slow_to_load.py").write_text("import time\ntime.sleep(0.5)\nready = True")
    script = """
        import os, signal, sys, threading, time

        late = threading.Thread(target=exec, args=("import slow_to_load", {"__name__": "pullback.somewhere"}))
        os.register_at_fork(before=lambda: (late.start(), time.sleep(0.1)))  # runs after the package's hook
        import pullback

        if not (child := os.fork()):
            signal.alarm(5)
            import slow_to_load
            os._exit(not hasattr(slow_to_load, "ready"))
        late.join()
        assert os.waitpid(child, 0)[1] == 0 and sys.modules["slow_to_load"].ready
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True, timeout=60)


def test_a_cache_drops_its_oldest_large_entries_and_keeps_the_newest():
    cache = BoundedCache(10, max_bytes=100)
    for key, size in {"free": 0, "a": 40, "b": 40, "c": 40}.items():
        cache.put(key, key, size)
    assert list(cache) == ["free", "b", "c"] and cache.nbytes == 80
    cache.put("huge", "huge", 1000)
    assert list(cache) == ["free", "huge"]


def test_memoize_lets_go_of_programs_with_large_constants():
    count = memoize(256)(lambda program: len(program.equations))
    size, programs = MAX_CACHED_BYTES // 8 // 3, []
    for i in range(5):
        program = stage(lambda x, i=i: [x * pb.asarray(np.full(size, float(i)))], [Spec((), float)])[0]
        assert program.nbytes == 8 * size and count(program) == 1
        programs.append(weakref.ref(program))
    assert [reference() is not None for reference in programs] == [False, False, True, True, True]
