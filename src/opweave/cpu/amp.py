"""The older spellings of `amp.autocast("cpu")` and `amp.GradScaler("cpu")`."""

from __future__ import annotations

from typing import Any

from opweave import amp
from opweave.core import dtypes


class autocast(amp.autocast):
    def __init__(
        self,
        enabled: bool = True,
        dtype: dtypes.dtype = dtypes.bfloat16,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cpu", *args, **kwargs)
