"""Tells where Winograd's transforms have rounded away what a direct sum would keep.

Their results are signed sums of terms, so the error is in proportion to the largest term. A large
input that a result does not depend on, being outside its window or under a zero of the filter,
makes terms that cancel. So a pixel is trusted only if, over all filters, its largest result is
not far below its largest term, and both are finite.
"""

from __future__ import annotations

import numpy as np

from opweave.native import Type, Value, bitcast
from opweave.native.math import maximum

_MOST_CANCELLED_BITS = 5


def magnitude_type(dtype: np.dtype[np.floating]) -> Type:
    return Type("i", 8 * dtype.itemsize)


def magnitude(x: Value) -> Value:
    """The bits of `abs(x)`. They order as that does, with NaN last, and grow as its logarithm."""
    return bitcast(abs(x), magnitude_type(x.type.dtype).vector(x.type.lanes))


def is_doubtful(result: Value, term: Value, dtype: np.dtype[np.floating]) -> Value:
    """From the magnitudes of a pixel's largest result and term."""
    limits = np.finfo(dtype)
    infinity = (1 << limits.nexp) - 1 << limits.nmant
    cancels = term - result > _MOST_CANCELLED_BITS << limits.nmant
    return cancels | (maximum(result, term) >= infinity)
