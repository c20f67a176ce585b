"""Kernels as data: sources, launches, the catalogue and the compiler. Nothing here needs a device."""
