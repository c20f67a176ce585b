"""The one registry: what each op does on each backend."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar, overload

from pullback.core.dtypes import DType
from pullback.core.engine import BackendKind, Engine
from pullback.core.locks import ForkSafeLock, no_fork
from pullback.core.primitive import AnyOp, Cell as Cell, Op
from pullback.errors import MissingRuleError, RegistryError

F = TypeVar("F", bound=Callable[..., Any])
OpT = TypeVar("OpT", bound=AnyOp)

# Every op must say what it does on these. A backend that comes later cannot ask that of existing families.
REQUIRED_BACKENDS = (BackendKind.CPU, BackendKind.CUDA)


def lazy(path: str) -> Callable[..., Any]:
    """Stands for the function at `"module:name"`, and imports it at the first call."""
    module, _, name = path.partition(":")
    loaded: ModuleType | None = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal loaded
        if loaded is None:
            with no_fork:  # a child would inherit the module half run, and its lock held
                loaded = importlib.import_module(module)
        return getattr(loaded, name)(*args, **kwargs)

    call.path = path  # type: ignore[attr-defined]
    return call


class Family:
    """A named set of ops. Declarations only fill it; `register` then checks it and takes it whole."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.ops: list[AnyOp] = []
        self.composites: list[tuple[str, Sequence[DType]]] = []
        self._declared: list[tuple[AnyOp, BackendKind, str, Any]] = []

    def add(self, op: OpT) -> OpT:
        """Make `op` one of this family's, and return it."""
        self.ops.append(op)
        return op

    def composite(self, dtypes: Sequence[DType]) -> Callable[[F], F]:
        """Decorate a plain function of other ops, to list it in the capability table."""

        def declare(function: F) -> F:
            self.composites.append((function.__name__, dtypes))
            return function

        return declare

    @overload
    def implement(self, op: AnyOp, backend: BackendKind) -> Callable[[F], F]: ...
    @overload
    def implement(self, op: AnyOp, backend: BackendKind, plan: F) -> F: ...
    def implement(self, op: AnyOp, backend: BackendKind, plan: Any = None) -> Any:
        """Give `op` an implementation: a plan, which runs once per signature. Also a decorator.

        On the CPU, `plan(*specs, **params)` returns a function of NumPy arrays, which may have any
        strides and must not be written. On CUDA, `plan(engine, *specs, **params)` returns a `Step`.
        Neither is called when every result is empty.
        """
        return self._declare(op, backend, "plan", plan)

    @overload
    def decompose(self, op: AnyOp, backend: BackendKind) -> Callable[[F], F]: ...
    @overload
    def decompose(self, op: AnyOp, backend: BackendKind, rule: F) -> F: ...
    def decompose(self, op: AnyOp, backend: BackendKind, rule: Any = None) -> Any:
        """On one backend, compute `op` as `rule(*tensors, **params)`. Also a decorator.

        The rule may return NotImplemented, to leave that signature to the implementation.
        """
        return self._declare(op, backend, "decomposition", rule)

    @overload
    def native(self, op: AnyOp) -> Callable[[F], F]: ...
    @overload
    def native(self, op: AnyOp, rule: F) -> F: ...
    def native(self, op: AnyOp, rule: Any = None) -> Any:
        """In compiled CPU programs, run `op` as native code. Also a decorator.

        `rule(*specs, **params)` returns a `pullback.extend.native.Routine`, or None to leave it to
        the implementation.
        """
        return self._declare(op, BackendKind.CPU, "routine", rule)

    def unsupported(self, op: AnyOp, backend: BackendKind, reason: str) -> None:
        """Say that `op` cannot run on `backend`, and why."""
        self._declare(op, backend, "reason", reason)

    def _declare(self, op: AnyOp, backend: BackendKind, field: str, value: Any) -> Any:
        if value is None:
            return lambda value: self._declare(op, backend, field, value)
        self._declared.append((op, backend, field, value))
        return value

    def cells(self) -> dict[tuple[AnyOp, BackendKind], Cell]:
        """The cell of every op on every backend. Raises if one is missing or declared twice."""
        names = Counter([op.name for op in self.ops] + [name for name, _ in self.composites])
        faults = [f"{name} is declared {count} times" for name, count in names.items() if count > 1]
        cells = {(op, kind): op.builtin_cell(kind) for op in self.ops for kind in BackendKind}
        for op, backend, field, value in self._declared:
            if (op, backend) not in cells:
                faults.append(f"{op.name} was never added to this family")
            elif getattr(cells[op, backend], field):
                faults.append(f"{op.name} on {backend.value} has a second {field}")
            else:
                cells[op, backend] = cells[op, backend]._replace(**{field: value})
        for (op, backend), cell in cells.items():
            if cell.status != "unsupported":
                if cell.reason:
                    faults.append(f"{op.name} on {backend.value} is both implemented and unsupported")
            elif not cell.reason and op.decomposition:
                cells[op, backend] = Cell(decomposition=op.decomposition)
            elif not cell.reason and backend not in REQUIRED_BACKENDS:
                cells[op, backend] = Cell(reason=f"the family {self.name!r} says nothing of this backend")
            elif not cell.reason:
                faults.append(f"{op.name} on {backend.value} has no implementation, decomposition or reason")
        faults += [f"{op.name} has no inference rule" for op in self.ops if not op.can_infer]
        if faults:
            raise RegistryError(f"family {self.name!r} was not registered:\n  " + "\n  ".join(faults))
        return cells


class Registry:
    """Every family and every backend."""

    def __init__(self) -> None:
        self._families: dict[str, Family] = {}
        self._cells: dict[tuple[AnyOp, BackendKind], Cell] = {}
        self._rows: list[tuple[str, str, BackendKind, Sequence[DType], str, str]] = []
        self._openers: dict[BackendKind, Callable[[int], Engine]] = {}
        self._lock = ForkSafeLock()
        self.catch_up: Callable[[], None] = lambda: None  # takes families that were still importing
        self.load_built_in: Callable[[], None] = lambda: None  # imports the families that load on first use
        self.is_internal: Callable[[str, str], bool] = lambda family, op: False  # if users cannot call it

    @property
    def families(self) -> dict[str, Family]:
        self.load_built_in()
        return self._families

    @families.setter
    def families(self, families: dict[str, Family]) -> None:
        self._families = families

    def has(self, family: Family) -> bool:
        return self._families.get(family.name) is family

    def register(self, family: Family) -> None:
        """Take all of `family`, or raise `RegistryError` and take none of it."""
        cells = family.cells()
        with self._lock:
            names = {op.name for op, _ in self._cells}
            taken = [op.name for op in family.ops if op.name in names]
            if taken or family.name in self._families:
                what = f"the ops {', '.join(taken)} are" if taken else "a family of that name is"
                raise RegistryError(f"family {family.name!r} was not registered: {what} registered already")
            self._families[family.name] = family
            self._cells.update(cells)
            for (op, kind), cell in cells.items():
                name = op.name.removeprefix(f"{family.name}.")
                self._rows.append((family.name, name, kind, op.dtypes, cell.status, cell.reason))
            for name, dtypes in family.composites:
                self._rows += [(family.name, name, kind, dtypes, "composed", "") for kind in BackendKind]

    def cell(self, op: AnyOp, backend: BackendKind) -> Cell:
        """How `op` runs on `backend`. Raises if it cannot."""
        if (op, backend) not in self._cells:
            self.catch_up()
        cell = self._cells.get((op, backend))
        if cell is None:
            raise MissingRuleError(f"{op.name} is not registered; add it to a Family and register that")
        if cell.reason:
            raise MissingRuleError(
                f"{op.name} is unsupported on {backend.value}: {cell.reason}; use x.to_device first"
            )
        return cell

    def primitives(self) -> Iterator[AnyOp]:
        self.load_built_in()
        return (op for op, kind in list(self._cells) if kind is BackendKind.CPU)

    def capabilities(self) -> list[dict[str, str]]:
        """One row per family, op, backend and dtype, with its status and, if unsupported, the reason.

        The reason is "internal" for an op that is no public function, but what those or the compiler make.
        """
        self.load_built_in()
        self.catch_up()
        keys = ("family", "op", "backend", "dtype", "status", "reason")
        rows = []
        for family, op, backend, dtypes, status, reason in list(self._rows):
            reason = reason or "internal" * self.is_internal(family, op)
            rows += [dict(zip(keys, (family, op, backend.value, d.name, status, reason))) for d in dtypes]
        return rows

    def add_backend(self, kind: BackendKind, opener: Callable[[int], Engine]) -> None:
        """`opener(index)` gives the shared engine of that device."""
        self._openers[kind] = opener

    def open(self, kind: BackendKind, index: int) -> Engine:
        return self._openers[kind](index)


registry = Registry()
register = registry.register
capabilities = registry.capabilities


def registered_op(name: str) -> AnyOp:
    """The op of that name. This is how ops are unpickled."""
    registry.catch_up()
    for op in registry.primitives():
        if op.name == name:
            return op
    raise MissingRuleError(f"{name} is not registered in this process; import its package first")


def _by_name(op: AnyOp) -> tuple[Callable[[str], AnyOp], tuple[str]]:
    return registered_op, (op.name,)


Op.__reduce__ = _by_name  # type: ignore[method-assign,assignment]
