"""The choice among attention kernels, which `backends.cuda` and `nn.attention` both offer."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from opweave.core import flags
from opweave.core.tensor import Tensor
from opweave.operators.attention import flash_obstacles, scaled_dot_product_attention


class SDPBackend(enum.Enum):
    """The attention kernels. Only `MATH` and `FLASH_ATTENTION` run on a CPU."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4

    def __int__(self) -> int:
        return int(self.value)


_ON_CPU = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION
SWITCHES = {
    SDPBackend.MATH: flags.math_attention,
    SDPBackend.FLASH_ATTENTION: flags.flash_attention,
    SDPBackend.EFFICIENT_ATTENTION: flags.Flag("enable_mem_efficient_sdp", True),
    SDPBackend.CUDNN_ATTENTION: flags.Flag("enable_cudnn_sdp", True),
}


@dataclass(frozen=True, eq=False, slots=True)
class SDPAParams:
    """The arguments of an attention call, for asking which kernels can serve it."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool = False

    def __post_init__(self) -> None:
        masks = () if self.attn_mask is None else (self.attn_mask,)
        for each in (self.query, self.key, self.value, *masks):
            if not isinstance(each, Tensor):
                raise TypeError(f"SDPAParams needs tensors, but got {type(each).__name__}")


def sdpa_kernel(
    backends: Sequence[SDPBackend] | SDPBackend, set_priority: bool = False
) -> AbstractContextManager[None]:
    """Permit only these attention kernels in this thread, inside a `with` block.

    With `set_priority` they are tried in the order given. Otherwise the fused one comes first.
    """
    permitted = list(backends) if isinstance(backends, list | tuple) else [backends]
    if not all(isinstance(each, SDPBackend) for each in permitted):
        raise AssertionError(f"expected an SDPBackend or a list of them, but got {backends!r}")
    values = {switch: backend in permitted for backend, switch in SWITCHES.items()}
    if set_priority:
        on_cpu = [each for each in permitted if each in _ON_CPU]
        values[flags.prefers_math_attention] = on_cpu[:1] == [SDPBackend.MATH]
    return flags.scoped(values)


def _can_use(kernel: str, obstacles: Sequence[str], debug: bool) -> bool:
    for obstacle in obstacles if debug else ():
        warnings.warn(f"{kernel} can't be used: {obstacle}", stacklevel=3)
    return not obstacles


def can_use_flash_attention(params: SDPAParams, debug: bool = False) -> bool:
    """Whether the fused kernel can serve this call. With `debug`, warnings say why not."""
    obstacles = flash_obstacles(params.attn_mask, params.dropout)
    operands = params.query, params.key, params.value, params.attn_mask
    try:
        on_meta = (None if each is None else each.detach().to("meta") for each in operands)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            scaled_dot_product_attention.body(
                *on_meta, 0.0, params.is_causal, None, params.enable_gqa
            )
    except (RuntimeError, IndexError) as error:
        obstacles.append(str(error))
    return _can_use("Flash attention", obstacles, debug)


def can_use_efficient_attention(params: SDPAParams, debug: bool = False) -> bool:  # noqa: ARG001
    return _can_use("Memory-efficient attention", ["it needs a GPU"], debug)


def can_use_cudnn_attention(params: SDPAParams, debug: bool = False) -> bool:  # noqa: ARG001
    return _can_use("cuDNN attention", ["it needs a GPU"], debug)
