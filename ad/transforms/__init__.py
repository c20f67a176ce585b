"""The transforms. Each is a trace, or an op that holds programs."""
