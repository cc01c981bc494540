"""Extending a tensor at its edges."""

from __future__ import annotations

from collections.abc import Sequence

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor


@overridable
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad by `(before, after)` pairs, last dimension first.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    return aten.pad(input, pad, mode, value)
