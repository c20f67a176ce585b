"""The core's primitives. They take canonical operands; `pullback.arrays` promotes and validates."""

from pullback.core.registry import Family

core = Family("core")
