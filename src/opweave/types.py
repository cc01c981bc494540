"""Names for annotations."""

import builtins
import os
from collections.abc import Sequence
from typing import IO, TypeAlias

from opweave.core.devices import device, layout
from opweave.core.dtypes import dtype
from opweave.core.geometry import Size
from opweave.core.quantization import qscheme
from opweave.core.storage import UntypedStorage
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.tensor import Tensor

__all__ = ["Device", "FileLike", "Number", "Storage"]

Number: TypeAlias = int | float | bool
Device: TypeAlias = device | str | int | None
FileLike: TypeAlias = str | os.PathLike[str] | IO[bytes]
Storage: TypeAlias = UntypedStorage
IntLikeType: TypeAlias = int | SymInt
FloatLikeType: TypeAlias = float | SymFloat
BoolLikeType: TypeAlias = bool | SymBool

_int, _float, _bool = builtins.int, builtins.float, builtins.bool
_device, _dtype, _layout, _qscheme = device, dtype, layout, qscheme
_Number = (int, float, bool)
_size: TypeAlias = Size | list[int] | tuple[int, ...]
_TensorOrTensors: TypeAlias = Tensor | Sequence[Tensor]
