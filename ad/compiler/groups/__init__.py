"""Independent small steps of unequal sizes, run together: one launch on a GPU, one task list on the CPU."""
