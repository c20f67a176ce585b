"""Finding installed families. Each test installs packages in a folder of its own, for a new process."""

import os
import subprocess
import sys

import pytest

GOOD = """
from pullback.extend import Family, Primitive
family = Family("{name}")
twice = family.add(Primitive("{name}.twice"))
twice.def_decomposition(lambda x: x + x)
"""
LISTED = "print(sorted({row['family'] for row in pb.capabilities() if row['op'] == 'twice'}))"


def install(folder, name, source):
    (folder / f"{name}.py").write_text(source.replace("{name}", name))
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[pullback.families]\n{name} = {name}:family\n")


def run(folder, code):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr


def test_broken_families_warn_and_the_others_load(tmp_path):
    broken = {
        "raises": ("raise OSError('no library')", "OSError: no library"),
        "exits": ("raise SystemExit(3)", "SystemExit"),
        "absent": ("", "no attribute 'family'"),
        "not_a_family": ("family = 3", "must be a pullback.extend.Family"),
        "incomplete": (GOOD + "family.add(Primitive('bare'))", "bare on cpu has no implementation"),
        "duplicate": (GOOD + "family.name = 'core'", "registered already"),
    }
    for name, (source, _) in broken.items():
        install(tmp_path, name, source)
    install(tmp_path, "good", GOOD)
    install(tmp_path, "eager", GOOD + "import pullback\npullback.extend.register(family)")
    lines, warnings = run(tmp_path, f"import pullback as pb\n{LISTED}")
    assert lines == ["['eager', 'good']"]
    found = {part.split("'")[1]: part for part in warnings.split("pullback ignores the family ")[1:]}
    assert found.keys() == broken.keys()
    for name, (_, message) in broken.items():
        assert message in found[name]


@pytest.mark.parametrize(
    ("use", "expected"), [(LISTED, "['good']"), ("print(float(good.twice(pb.asarray(2.0))))", "4.0")]
)
def test_an_extension_may_be_imported_before_pullback(use, expected, tmp_path):
    install(tmp_path, "good", GOOD)
    assert run(tmp_path, f"import good\nimport pullback as pb\n{use}") == ([expected], "")


def test_discovery_loads_nothing_if_no_family_is_installed(tmp_path):
    code = f"""
import sys
from pullback.core.discovery import discover
sys.modules["importlib.metadata"] = None  # importing it now raises
sys.path[:] = [{str(tmp_path)!r}, "no such folder"]
discover()
print("done")
"""
    assert run(tmp_path, code)[0] == ["done"]
