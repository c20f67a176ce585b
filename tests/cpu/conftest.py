import pytest


@pytest.fixture(autouse=True)
def always_compile(monkeypatch):
    """These tests are about native code, so no program waits to prove hot."""
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")
