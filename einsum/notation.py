"""From subscripts and shapes to a network, with every check that needs no path."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

from pullback.errors import ArgumentError, ShapeError

Shape = tuple[int, ...]
Term = tuple[int, ...]
Written = tuple[str | int | EllipsisType, ...]  # one operand's labels, as the user gave them
Subscripts = str | tuple[tuple[Written, ...], Written | None]

_MAX_RANK = 64


class Network(NamedTuple):
    """Tensors whose axes have labels. A label is an index into `sizes` and `names`.

    No axis of size 1 has a label, so nothing is left to broadcast. A term may repeat a label.
    """

    terms: tuple[Term, ...]
    output: Term
    sizes: Shape
    names: tuple[str, ...]

    def shape(self, labels: Iterable[int]) -> Shape:
        return tuple([self.sizes[label] for label in labels])

    def size(self, labels: Iterable[int]) -> int:
        return math.prod(self.shape(labels))


def split_arguments(name: str, arguments: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """The hashable subscripts and the operands of a call in either of NumPy's two forms."""
    if len(arguments) < 2:
        raise ArgumentError(
            f"{name} takes subscripts and operands, as in ('ij,jk', a, b) or (a, [0, 1], b, [1, 2])"
        )
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    terms = tuple(integer_labels(name, f"operand {i}", term) for i, term in enumerate(arguments[1::2]))
    output = integer_labels(name, "the output", arguments[-1]) if len(arguments) % 2 else None
    return (terms, output), arguments[: 2 * len(terms) : 2]


def integer_labels(name: str, owner: str, labels: Any) -> Written:
    try:
        return tuple([label if label is ... else operator.index(label) for label in labels])
    except TypeError:
        raise ArgumentError(
            f"{name}: the labels of {owner} must be a sequence of integers or ...; got {labels!r}"
        ) from None


def _read(subscripts: str) -> tuple[tuple[Written, ...], Written | None]:
    inputs, arrow, output = subscripts.partition("->")

    def term(owner: str, text: str) -> Written:
        labels: list[str | EllipsisType] = []
        for piece in text.split("..."):
            labels += [..., *(c for c in piece if not (c.isascii() and c.isspace()))]
        for label in labels:
            if isinstance(label, str) and label.isascii() and not label.isalnum():
                raise ArgumentError(
                    f"einsum: {label!r} cannot be a label of {owner} ({text.strip()!r}); use letters, digits "
                    "or any character beyond ASCII, '...' for the other axes, and one '->'"
                )
        return tuple(labels[1:])

    terms = tuple(term(f"operand {i}", text) for i, text in enumerate(inputs.split(",")))
    return terms, term("the output", output) if arrow else None


def _expanded(owner: str, term: Written, rank: int) -> list[Any]:
    """One label for each of `rank` axes. Those under an ellipsis are `(-1,)`, `(-2,)`, ... from the end."""
    spare = rank - len(term) + (... in term)
    if term.count(...) > 1:
        raise ArgumentError(f"einsum: {owner} has more than one ellipsis; use at most one")
    if spare < 0 or (spare and ... not in term):
        raise ShapeError(
            f"einsum: {owner} has {rank} axes, but {rank - spare} labels ({_spelled(term)}); give one label "
            "for each axis, or '...' for those that have none"
        )
    return [x for label in term for x in ([(i,) for i in range(-spare, 0)] if label is ... else [label])]


def _spelled(term: Written) -> str:
    separator = ", " if any(isinstance(label, int) for label in term) else ""
    return repr(separator.join("..." if label is ... else str(label) for label in term))


def _described(label: Any) -> str:
    return f"axis {label[0]} of '...'" if isinstance(label, tuple) else f"label {label!r}"


def _label_sizes(terms: Sequence[list[Any]], shapes: Sequence[Shape]) -> dict[Any, int]:
    found: dict[Any, tuple[int, int]] = {}  # each label's size, and the operand that set it
    for operand, (term, shape) in enumerate(zip(terms, shapes)):
        own: dict[Any, int] = {}
        for label, size in zip(term, shape):
            if own.setdefault(label, size) != size:
                raise ShapeError(
                    f"einsum: {_described(label)} is repeated in operand {operand} with sizes {own[label]} "
                    f"and {size}; the axes of a diagonal must be equal"
                )
            known, where = found.setdefault(label, (size, operand))
            if known != size and 1 not in (known, size):
                raise ShapeError(
                    f"einsum: {_described(label)} has size {known} in operand {where}, but size {size} in "
                    f"operand {operand}; they must be equal, or one of them 1"
                )
            if known == 1:
                found[label] = size, operand
    return {label: size for label, (size, _) in found.items()}


def _output_labels(written: Written | None, terms: Sequence[list[Any]]) -> list[Any]:
    counts = Counter(label for term in terms for label in term)
    spare = sum(isinstance(label, tuple) for label in counts)
    if written is None:
        written = (..., *sorted(k for k, count in counts.items() if count == 1 and not isinstance(k, tuple)))
    if spare and ... not in written:
        raise ShapeError(
            f"einsum: the operands' '...' stands for {spare} axes, so the output needs '...' too"
        )
    output = _expanded("the output", written, len(written) + (spare - 1) * (... in written))
    for label, count in Counter(output).items():
        if count > 1 or label not in counts:
            fault = "twice; name each axis once" if count > 1 else "but no operand does; remove it"
            raise ArgumentError(f"einsum: the output has {_described(label)} {fault}")
    if len(output) > _MAX_RANK:
        raise ShapeError(
            f"einsum: the output has {len(output)} labels; a tensor has at most {_MAX_RANK} axes"
        )
    return output


def parse(subscripts: Subscripts, shapes: Sequence[Shape]) -> tuple[Network, Shape]:
    """The network, and the shape of its result with the axes of size 1 put back."""
    written, written_output = _read(subscripts) if isinstance(subscripts, str) else subscripts
    if len(written) != len(shapes):
        raise ArgumentError(
            f"einsum: the subscripts describe {len(written)} operands, but {len(shapes)} were given"
        )
    terms = [_expanded(f"operand {i}", t, len(shape)) for i, (t, shape) in enumerate(zip(written, shapes))]
    sizes, output = _label_sizes(terms, shapes), _output_labels(written_output, terms)
    number = {label: i for i, label in enumerate(label for label, size in sizes.items() if size != 1)}
    network = Network(
        tuple(tuple(number[k] for k, n in zip(term, shape) if n != 1) for term, shape in zip(terms, shapes)),
        tuple(number[label] for label in output if label in number),
        tuple(sizes[label] for label in number),
        tuple(f"...{label[0]}" if isinstance(label, tuple) else str(label) for label in number),
    )
    return network, tuple(sizes[label] for label in output)
