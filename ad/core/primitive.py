"""The one kind of op, and the rules that it may carry.

Operands are positional tensors; parameters are hashable and passed by keyword. A rule sees shapes,
dtypes and parameters, never values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from pullback.core import dtypes as dt
from pullback.core.memory import BackendKind
from pullback.core.spec import Spec
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, MissingRuleError

Rule: TypeAlias = Callable[..., Any]
Params: TypeAlias = dict[str, Any]
R = TypeVar("R")
F = TypeVar("F", bound=Rule)


class Unbatched(NamedTuple):
    """Marks a result of a batching rule that has no batch axis."""

    value: Tensor


class Cell(NamedTuple):
    """What one op does on one backend."""

    plan: Rule | None = None  # called once per signature; returns what runs per call
    decomposition: Rule | None = None  # tried first; returns NotImplemented to leave a signature to `plan`
    generated: bool = False  # the backend's emitter writes its code
    reason: str = ""  # why it is unsupported
    routine: Rule | None = None  # on the CPU, native code that takes the plan's place in a compiled program

    @property
    def status(self) -> str:
        if self.plan or self.generated:
            return "native"
        return "composed" if self.decomposition else "unsupported"


class Op(Generic[R]):
    """What `Primitive` and `MultiPrimitive` share.

    `dtypes` are those that the op is defined for, as the capability table lists them. With
    `core_ranks`, one per operand, the op maps over leading axes that all operands share, which gives
    it a batching rule. A `compiled` op holds programs, which are compiled even when it is called eagerly.
    """

    multiple: ClassVar[bool]
    takes_any_size = False  # its parameters hold no size, so an engine may have one plan for all sizes
    starts_form = False  # its form rule runs wherever a second derivative may follow, though no form is given
    postpones_jvp = False  # forward mode runs its jvp rule only if something reads the tangent
    stackable = False  # the compiler may run independent calls on equal shapes as one, by the batching rule
    groupable = False  # and those on unequal shapes side by side: in one launch, or as tasks for threads
    repeatable = False  # every call must give the same bits, so no program that holds it changes how it runs

    def __init__(
        self,
        name: str,
        *,
        dtypes: Sequence[dt.DType] = dt.ALL,
        core_ranks: Sequence[int] | None = None,
        compiled: bool = False,
    ) -> None:
        self.name, self.dtypes = name, tuple(map(dt.as_dtype, dtypes))
        self.core_ranks, self.compiled = core_ranks, compiled
        self.infer_rule: Rule | None = None
        self.jvp_rule: Rule | None = None
        self.joint_jvp_rule: Rule | None = None
        self.vjp_rule: Rule | None = None
        self.batch_rule: Rule | None = None
        self.decomposition: Rule | None = None
        self.small_rule: Rule | None = None
        self.form_rule: Rule | None = None
        self.transpose_rules: dict[int | range, Rule] = {}
        self.rewrites: list[Rule] = []

    def __call__(self, *operands: Tensor, **params: Any) -> R:
        trace, newest, formed = state.trace, None, None
        try:
            for operand in operands:
                if operand._trace.level > trace.level:
                    trace, newest = operand._trace, operand
                formed = formed or operand.form
        except AttributeError:
            kind = type(operand).__name__
            raise DTypeError(
                f"{self.name}: operands must be tensors; convert the {kind} with asarray"
            ) from None
        if self.starts_form and not formed and trace.level:
            formed = newest is None or newest.derivative_order > 1
        if formed and self.form_rule and (result := self.form_rule(*operands, **params)) is not None:
            return result  # type: ignore[no-any-return]
        return trace.process(self, operands, params)  # type: ignore[no-any-return]

    def dispatch(self, *operands: Tensor, **params: Any) -> R:
        """Call the op without its form rule."""
        trace = state.trace
        for operand in operands:
            if operand._trace.level > trace.level:
                trace = operand._trace
        return trace.process(self, operands, params)  # type: ignore[no-any-return]

    def def_infer(self, rule: F) -> F:
        """`rule(*specs, **params)` checks the operands and returns the spec of each result."""
        self.infer_rule = rule
        return rule

    def def_jvp(self, rule: F) -> F:
        """`rule(tangents, result, *operands, **params)` returns the tangent of each result.

        An absent tangent is None, in and out. Reverse mode is derived by transposing this rule, so it
        must apply only ops with transpose rules to the tangents.
        """
        self.jvp_rule = rule
        return rule

    def def_joint_jvp(self, rule: F) -> F:
        """`rule(tangents, *operands, **params)` returns `(result, tangent)`, computed together.

        For ops that hold programs. Reverse mode is not derived from it: give a vjp rule too.
        """
        self.joint_jvp_rule = rule
        return rule

    def def_transpose(self, arg: int | range = range(1 << 30)) -> Callable[[F], F]:
        """Say that the op is linear, and give its adjoint under `Re <a, b>`.

        `rule(cotangent, *operands, **params)` gets each linear operand as its `Spec`. If `arg` is an
        index, the op is linear in that operand and the rule returns its cotangent. If it is a range
        (by default, all), the op is linear in those operands jointly and the rule returns one
        cotangent per operand. A cotangent that is too large by broadcasting is summed back. No jvp
        rule is needed for the operands that transpose rules cover.
        """

        def declare(rule: F) -> F:
            self.transpose_rules[arg] = rule
            return rule

        return declare

    def def_vjp(self, rule: F) -> F:
        """Give reverse mode directly: `rule(active, *operands, **params)` returns `(result, pull)`.

        `active` has a bool per operand. `pull(cotangent)` returns one cotangent per operand.
        """
        self.vjp_rule = rule
        return rule

    def def_batch(self, rule: F) -> F:
        """`rule(batched, *operands, **params)` returns the results with the batch as their first axis.

        `batched` has a bool per operand, true for those whose first axis is the batch.
        """
        self.batch_rule = rule
        return rule

    def def_decomposition(self, rule: F) -> F:
        """`rule(*operands, **params)` computes the op from others. It fills in for any absent rule."""
        self.decomposition = rule
        return rule

    def def_small(self, rule: F) -> F:
        """`rule(*operands, **params)` computes the op for small operands from slices and arithmetic.

        A loop that holds the op can then be one kernel. The rule may return NotImplemented.
        """
        self.small_rule = rule
        return rule

    def def_form(self, rule: F) -> F:
        """`rule(*operands, **params)` computes the op from the forms of traced operands, or returns None."""
        self.form_rule = rule
        return rule

    def def_rewrite(self, rule: F) -> F:
        """`rule(*operands, **params)` returns a cheaper equal result, or None, as a program is compiled."""
        self.rewrites.append(rule)
        return rule

    def infer(self, specs: Sequence[Spec], params: Params) -> tuple[Spec, ...]:
        """The specs of the results."""
        if self.infer_rule:
            return self.unpack(self.infer_rule(*specs, **params))
        rule = self.require(self.decomposition, "inference")
        return state.specs_of(lambda *xs: self.unpack(rule(*xs, **params)), specs)

    @property
    def can_infer(self) -> bool:
        return bool(self.infer_rule or self.decomposition)

    def has_effects(self, params: Params) -> bool:
        """Whether it does more than give results, so that it must run once, and in its turn."""
        return False

    def is_mergeable(self, params: Params) -> bool:
        """Whether equal calls may be one. A vjp rule need not be linear, as one that clips is not."""
        return not (self.compiled or self.vjp_rule or self.has_effects(params))

    def builtin_cell(self, backend: BackendKind) -> Cell:
        """What the op's own declaration says of `backend`, before its family adds to it."""
        return Cell()

    def require(self, rule: Rule | None, kind: str) -> Rule:
        if rule is None:
            raise MissingRuleError(f"{self.name} has no {kind} rule; declare one, or give it a decomposition")
        return rule

    def unhashable(self, error: TypeError) -> DTypeError:
        """The error for parameters that cannot key a cache."""
        return DTypeError(f"{self.name}: parameters must be hashable; use tuples, not lists ({error})")

    def unpack(self, result: Any) -> tuple[Any, ...]:
        """What the op or one of its rules returns, as a tuple."""
        return tuple(result) if self.multiple else (result,)

    def pack(self, results: Sequence[Any]) -> Any:
        """The inverse of `unpack`."""
        return tuple(results) if self.multiple else results[0]

    def __repr__(self) -> str:
        return self.name


class Primitive(Op[Tensor]):
    """An op with one result."""

    multiple = False


class MultiPrimitive(Op[tuple[Tensor, ...]]):
    """An op with a tuple of results. Its rules have tuples where a `Primitive`'s have one value."""

    multiple = True


AnyOp: TypeAlias = Op[Any]
