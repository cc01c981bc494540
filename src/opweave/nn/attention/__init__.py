"""The choice among attention kernels."""

from opweave.backends.attention import (
    SDPAParams,
    SDPBackend,
    can_use_efficient_attention,
    can_use_flash_attention,
    sdpa_kernel,
)

__all__ = [
    "SDPAParams",
    "SDPBackend",
    "can_use_efficient_attention",
    "can_use_flash_attention",
    "sdpa_kernel",
]
