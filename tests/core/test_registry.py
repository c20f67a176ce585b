import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from pullback.core.registry import Registry
from pullback.extend import BackendKind, Family, Primitive, registry


def declared(name="demo"):
    family = Family(name)
    op = family.add(Primitive(f"{name}.twice", dtypes=[pb.float32]))
    op.def_infer(lambda x: x)
    family.implement(op, BackendKind.CPU, lambda x: lambda a: 2 * a)
    return family, op


def test_a_gap_fails_the_registration_and_lists_the_cell():
    fresh, (family, _) = Registry(), declared()
    with pytest.raises(pb.RegistryError, match=r"demo\.twice on cuda has no implementation"):
        fresh.register(family)
    assert fresh.capabilities() == []


def test_a_reason_completes_a_family_and_shows_in_the_table():
    fresh, (family, op) = Registry(), declared()
    family.unsupported(op, BackendKind.CUDA, "no kernel yet")
    fresh.register(family)
    common = {"family": "demo", "op": "twice", "dtype": "float32"}
    assert fresh.capabilities() == [
        common | {"backend": "cpu", "status": "native", "reason": ""},
        common | {"backend": "cuda", "status": "unsupported", "reason": "no kernel yet"},
    ]
    with pytest.raises(pb.MissingRuleError, match="no kernel yet"):
        fresh.cell(op, BackendKind.CUDA)


def test_duplicates_are_rejected():
    fresh, (family, op) = Registry(), declared()
    op.def_decomposition(lambda x: x + x)
    fresh.register(family)
    twin, twin_op = declared()
    twin_op.def_decomposition(lambda x: x + x)
    with pytest.raises(pb.RegistryError, match="registered already"):
        fresh.register(twin)
    twin.add(Primitive("demo.twice"))
    with pytest.raises(pb.RegistryError, match="declared 2 times"):
        Registry().register(twin)


def test_an_op_that_was_never_registered_says_so():
    with pytest.raises(pb.MissingRuleError, match="not registered"):
        declared()[1](pb.asarray(np.ones(2, np.float32)))


def built_in_rows():
    return [
        row
        for row in pb.capabilities()
        if row["family"] in ("core", "nn", "special", "linalg", "einsum", "fft")
    ]


def test_built_in_families_run_on_both_backends():
    rows = built_in_rows()
    assert {row["status"] for row in rows} == {"native", "composed"}
    cpu, cuda = (
        {(r["family"], r["op"], r["dtype"]) for r in rows if r["backend"] == b} for b in ("cpu", "cuda")
    )
    assert cpu == cuda
    assert {
        ("linalg", "solve", "complex64"),
        ("einsum", "einsum", "float64"),
        ("fft", "fft", "complex128"),
    } <= cpu


def test_a_third_backend_breaks_no_family(monkeypatch):
    import enum

    third = enum.Enum("Later", {"TPU": "tpu"}).TPU
    monkeypatch.setattr("pullback.core.registry.BackendKind", [*BackendKind, third])
    cells = {key: cell for family in registry.families.values() for key, cell in family.cells().items()}
    statuses = {op.name: cell.status for (op, kind), cell in cells.items() if kind is third}
    assert (statuses["exp"], statuses["kink"], statuses["square"]) == ("unsupported", "composed", "native")


def test_the_table_marks_what_users_cannot_call():
    reasons = {(row["family"], row["op"]): row["reason"] for row in registry.capabilities()}
    internal = [("core", "kink"), ("core", "fused"), ("linalg", "svd_rule"), ("nn", "slide"), ("fft", "c2c")]
    public = [("core", "exp"), ("core", "scan"), ("linalg", "svd"), ("einsum", "ncon"), ("sparse", "cg")]
    assert [reasons[op] for op in internal + public] == ["internal"] * len(internal) + [""] * len(public)


def test_every_lazy_implementation_exists():
    import importlib

    rules = [
        rule
        for op in registry.primitives()
        for cell in (registry._cells[op, kind] for kind in BackendKind)
        for rule in cell
    ]
    paths = {rule.path for rule in rules if hasattr(rule, "path")}
    assert paths
    for module, _, name in (path.partition(":") for path in paths):
        assert callable(getattr(importlib.import_module(module), name))


def test_importing_loads_no_heavy_package():
    heavy = "{'scipy', 'cupy', 'llvmlite', 'nvmath', 'opt_einsum'}"
    code = f"import sys, pullback; pullback.capabilities(); print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
