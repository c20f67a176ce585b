"""Max-plus contraction of a network, as a sequence of matrix products."""

import math

import pullback as pb
from pullback.extend import FLOAT, promote
from pullback_tropical.product import family, matmul


def _grouped(x, labels, groups, sizes):
    """`x` with one axis per group of labels. It is repeated along those that it lacks."""
    order = [label for group in groups for label in group]
    x = pb.transpose(x, [labels.index(label) for label in order if label in labels])
    x = x.reshape([sizes[label] if label in labels else 1 for label in order])
    x = pb.broadcast_to(x, [sizes[label] for label in order])
    return x.reshape([math.prod(sizes[label] for label in group) for group in groups])


@family.composite(FLOAT)
def contract(tensors, labels, output=()):
    """The maximum, over all labels that are not in `output`, of the sum of `tensors`.

    `labels` has, for each tensor, a distinct hashable label per axis. Tensors are taken in order.
    """
    tensors, labels, sizes = promote("tropical.contract", *tensors, dtypes=FLOAT), [*map(list, labels)], {}
    for x, own in zip(tensors, labels, strict=True):
        if (
            len(set(own)) != len(own)
            or x.shape != tuple(map(sizes.setdefault, own, x.shape))
            or x.ndim != len(own)
        ):
            raise pb.ShapeError(
                f"tropical.contract: labels {own} do not fit shape {x.shape}; sizes are {sizes}"
            )
    if len(sizes.keys() & output) != len(output):
        raise pb.ShapeError(f"tropical.contract: output {output} must hold distinct labels of the tensors")
    last_use = {label: i for i, own in enumerate(labels) for label in own} | dict.fromkeys(output, math.inf)

    total, held = pb.zeros((), tensors[0].dtype, device=tensors[0].device), []
    for i, (x, own) in enumerate(zip(tensors, labels)):
        inner = [label for label in own if last_use[label] == i]
        stack = [label for label in own if label in held and label not in inner]
        rows = [label for label in held if label not in own]
        columns = [label for label in own if label not in held + inner]
        left = _grouped(total, held, (stack, rows, inner), sizes)
        held = stack + rows + columns
        total = matmul(left, _grouped(x, own, (stack, inner, columns), sizes))
        total = total.reshape([sizes[label] for label in held])
    return pb.transpose(total, [held.index(label) for label in output])
