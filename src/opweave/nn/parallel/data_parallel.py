"""`DataParallel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.nn.modules.module import Module


class DataParallel(Module):
    """Would split each batch over the GPUs. There are none, so it calls `module` as it is."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module = module
        self.device_ids: list[int] = []

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)
