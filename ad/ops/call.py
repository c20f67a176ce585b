"""Ops that run a whole program."""

from pullback.core.primitive import MultiPrimitive
from pullback.ops import core

# What `jit` leaves behind under another transform. `pullback.transforms.jit` gives it its rules.
call = core.add(MultiPrimitive("call", compiled=True))  # (*inputs, program)
# The few ops of one derivative rule, run as one eager op. Only plain tensors reach it.
replay = core.add(MultiPrimitive("replay"))  # (*inputs, program)

for _op in (call, replay):
    _op.def_infer(lambda *inputs, program: program.output_specs)
    _op.def_decomposition(lambda *inputs, program: program.evaluate(*inputs))
