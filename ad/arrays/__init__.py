"""The array namespace: NumPy's functions, which promote and validate, and then call primitives."""

from pullback.arrays import creation, elementwise, manipulation, products, reductions
from pullback.arrays import indexing as indexing
from pullback.arrays.creation import *
from pullback.arrays.elementwise import *
from pullback.arrays.manipulation import *
from pullback.arrays.products import *
from pullback.arrays.reductions import *

__all__: list[str] = []
__all__ += creation.__all__
__all__ += elementwise.__all__
__all__ += manipulation.__all__
__all__ += products.__all__
__all__ += reductions.__all__
