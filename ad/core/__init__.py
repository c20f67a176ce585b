"""What every other part stands on: tensors, primitives, traces, programs, engines and the registry."""
