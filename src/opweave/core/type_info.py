"""The ranges of element types."""

import ml_dtypes
import numpy as np

from opweave.core import dtypes


class _Limits:
    dtype: str

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        fields = (
            f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in vars(self).items()
            if name != "bits"
        )
        return f"{type(self).__name__}({', '.join(fields)})"


class finfo(_Limits):
    """The range and precision of a floating point dtype; by default, of the default dtype."""

    def __init__(self, type: dtypes.dtype | type[float] | None = None) -> None:
        element = dtypes.float64 if type is float else type or dtypes.get_default_dtype()
        if not isinstance(element, dtypes.dtype) or element.kind not in "fc":
            raise TypeError(f"finfo needs a floating point dtype, not {element}: try iinfo")
        element = element.to_real()
        limits = ml_dtypes.finfo(element.numpy)
        self.bits = 8 * element.itemsize
        self.resolution = 10.0 ** -int(limits.precision)
        self.min, self.max, self.eps = float(limits.min), float(limits.max), float(limits.eps)
        self.smallest_normal = self.tiny = float(limits.smallest_normal)
        self.dtype = element.name


class iinfo(_Limits):
    """The range of an integer dtype."""

    def __init__(self, type: dtypes.dtype | type[int]) -> None:
        element = dtypes.int64 if type is int else type
        if not isinstance(element, dtypes.dtype) or element.kind not in "iuq":
            raise TypeError(f"iinfo needs an integer dtype, not {element}: try finfo")
        limits = np.iinfo(element.numpy)
        self.bits = 8 * element.itemsize
        self.min, self.max = int(limits.min), int(limits.max)
        self.dtype = element.name
