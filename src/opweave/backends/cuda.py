"""CUDA, which is absent, and the switches for attention kernels, which act on the CPU too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import compress

from opweave.backends.attention import (
    SWITCHES,
    SDPAParams,
    SDPBackend,
    can_use_cudnn_attention,
    can_use_efficient_attention,
    can_use_flash_attention,
    sdpa_kernel,
)
from opweave.backends.properties import _FP32Precision
from opweave.core.absent_devices import is_available as is_built
from opweave.core.flags import Choice, Flag
from opweave.core.unsupported import unsupported

is_flash_attention_available = is_ck_sdpa_available = is_built
blas_workspace_size = unsupported("backends.cuda.blas_workspace_size")
cublas_workspace_size = unsupported("backends.cuda.cublas_workspace_size")
cublaslt_workspace_size = unsupported("backends.cuda.cublaslt_workspace_size")


def _accessors(flag: Flag[bool]) -> tuple[Callable[[bool], None], Callable[[], bool]]:
    def enable(enabled: bool) -> None:
        flag.set(enabled)

    return enable, flag.get


enable_flash_sdp, flash_sdp_enabled = _accessors(SWITCHES[SDPBackend.FLASH_ATTENTION])
enable_math_sdp, math_sdp_enabled = _accessors(SWITCHES[SDPBackend.MATH])
enable_cudnn_sdp, cudnn_sdp_enabled = _accessors(SWITCHES[SDPBackend.CUDNN_ATTENTION])
enable_mem_efficient_sdp, mem_efficient_sdp_enabled = _accessors(
    SWITCHES[SDPBackend.EFFICIENT_ATTENTION]
)
allow_fp16_bf16_reduction_math_sdp, fp16_bf16_reduction_math_sdp_allowed = _accessors(
    Flag("allow_fp16_bf16_reduction_math_sdp", False)
)


def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> AbstractContextManager[None]:
    """The older spelling of `nn.attention.sdpa_kernel`."""
    chosen = enable_math, enable_flash, enable_mem_efficient, enable_cudnn
    return sdpa_kernel(list(compress(SWITCHES, chosen)))


def _preference(name: str, *libraries: str) -> Callable[..., str]:
    choice = Choice(name, "default", *libraries)

    def preferred(backend: str | None = None) -> str:
        """The library that a GPU would use, after choosing `backend` if one is given."""
        if backend is not None:
            choice.set(backend)
        return choice.get()

    return preferred


preferred_linalg_library = _preference("the linalg library", "cusolver", "magma")
preferred_blas_library = _preference(
    "the BLAS library", "cublas", "cublaslt", "hipblas", "hipblaslt", "ck"
)
preferred_rocm_fa_library = _preference("the attention library", "aotriton", "ck")


class cuBLASModule(_FP32Precision):
    """The settings of matrix products on a GPU."""

    __slots__ = (
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
        "allow_fp16_reduced_precision_reduction",
    )

    def __init__(self) -> None:
        super().__init__("cuda", "matmul")
        self.allow_bf16_reduced_precision_reduction = True
        self.allow_fp16_reduced_precision_reduction = True
        self.allow_fp16_accumulation = False

    @property
    def allow_tf32(self) -> bool:
        return self.fp32_precision == "tf32"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        self.fp32_precision = "tf32" if allowed else "ieee"


class cuFFTPlanCacheManager:
    """The cuFFT plans of each GPU. With no GPU there are none."""

    __slots__ = ("max_size",)
    size = 0

    def __init__(self) -> None:
        self.max_size = 0

    def __getitem__(self, device: object) -> cuFFTPlanCacheManager:
        raise RuntimeError(f"there is no CUDA device {device!r}: opweave runs on CPUs")

    def clear(self) -> None:
        """Drop every plan, of which there are none."""


matmul = cuBLASModule()
cufft_plan_cache = cuFFTPlanCacheManager()
