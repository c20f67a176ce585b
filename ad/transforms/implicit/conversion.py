"""`closure_convert`: what a function closes over, made into arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.staging import stage
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError
from pullback.transforms import boundary
from pullback.transforms.curved_inputs import of_a_solver


def closure_convert(fun: Callable[..., Any], *example_args: Any) -> tuple[Callable[..., Any], list[Tensor]]:
    """A function `g` that closes over no tensor, and `consts`, with `g(*args, *consts) == fun(*args)`.

    `fun` is staged once, so `args` must have the structure, shapes and dtypes of `example_args`. This lets
    a custom rule give derivatives in whatever a function that it is handed closes over.
    """
    name = "closure_convert"
    with following(tree.leaves(example_args)):
        examples, inputs = boundary.flatten(name, example_args)
        outputs = inputs  # until `flat` sets it

        def flat(*xs: Tensor) -> list[Tensor]:
            nonlocal outputs
            ys, outputs = boundary.flatten(name, fun(*inputs.unflatten(xs)))
            return ys

        program, consts = stage(flat, examples)
    program = of_a_solver(program)
    count, specs = len(example_args), [x.spec for x in examples]
    const_structure, const_specs = tree.flatten(tuple(consts))[1], [x.spec for x in consts]

    def converted(*args: Any) -> Any:
        if len(args) != count + len(const_specs):
            raise ArgumentError(
                f"{name}: the function takes {count} arguments, then {len(const_specs)} constants; got "
                f"{len(args)} in all"
            )
        with following(tree.leaves(args)):
            xs = boundary.matching(f"{name}: an argument", inputs, args[:count], specs)
            given = boundary.matching(f"{name}: a constant", const_structure, args[count:], const_specs)
            return boundary.unflatten(outputs, program.evaluate(*given, *xs))

    return converted, consts
