"""Layers between images and their sliding patches."""

from __future__ import annotations

from typing import Any

from opweave.nn import functional as F
from opweave.nn.base.layers import REQUIRED, FunctionLayer

_PATCH: dict[str, Any] = {"kernel_size": REQUIRED, "dilation": 1, "padding": 0, "stride": 1}


class Unfold(FunctionLayer, function=F.unfold, **_PATCH):
    """Flattens each sliding patch into a column."""


class Fold(FunctionLayer, function=F.fold, output_size=REQUIRED, **_PATCH):
    """Adds columns back into images."""
