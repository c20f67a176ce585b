"""The array namespace: NumPy's functions, which promote and validate, and then call primitives."""

from pullback.arrays import (
    conversion,
    creation,
    cumulative,
    datatypes,
    elementwise,
    formulas,
    manipulation,
    matrices,
    padding,
    products,
    reductions,
    searching,
    sets,
    sorting,
    windows,
)
from pullback.arrays import indexing as indexing
from pullback.arrays import protocols as protocols
from pullback.arrays.conversion import *
from pullback.arrays.creation import *
from pullback.arrays.cumulative import *
from pullback.arrays.datatypes import *
from pullback.arrays.elementwise import *
from pullback.arrays.formulas import *
from pullback.arrays.indexing import *
from pullback.arrays.manipulation import *
from pullback.arrays.matrices import *
from pullback.arrays.padding import *
from pullback.arrays.products import *
from pullback.arrays.reductions import *
from pullback.arrays.searching import *
from pullback.arrays.sets import *
from pullback.arrays.sorting import *
from pullback.arrays.windows import *

__all__: list[str] = []
__all__ += conversion.__all__
__all__ += creation.__all__
__all__ += datatypes.__all__
__all__ += formulas.__all__
__all__ += matrices.__all__
__all__ += elementwise.__all__
__all__ += manipulation.__all__
__all__ += cumulative.__all__
__all__ += indexing.__all__
__all__ += searching.__all__
__all__ += sorting.__all__
__all__ += padding.__all__
__all__ += sets.__all__
__all__ += windows.__all__
__all__ += products.__all__
__all__ += reductions.__all__
