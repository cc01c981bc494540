"""cuDNN, which is absent. Its flags are kept, so that programs can set and read them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from opweave.backends.properties import (
    ContextProp,
    PropModule,
    _FP32Precision,
    assign,
    flag_attribute,
    replace_module,
)
from opweave.core.absent_devices import is_available
from opweave.core.flags import PRECISIONS, Choice, Flag, scoped

__all__ = ["conv", "flags", "is_acceptable", "is_available", "rnn", "set_flags", "version"]

conv, rnn = _FP32Precision("cuda", "conv"), _FP32Precision("cuda", "rnn")
enabled: bool
benchmark: bool
benchmark_limit: int
deterministic: bool
allow_tf32: bool
fp32_precision: str
depthwise_kernel: str

_FLAGS: tuple[Flag[Any], ...] = (
    Flag("cudnn.enabled", True),
    Flag("cudnn.benchmark", False),
    Flag("cudnn.benchmark_limit", 10),
    Flag("cudnn.deterministic", False),
    PRECISIONS["cuda", "all"],
    Choice("cudnn.depthwise_kernel", "auto", "cudnn", "native"),
)


def version() -> None:
    return None


def is_acceptable(tensor: object) -> bool:  # noqa: ARG001  # there is no cuDNN
    return False


def _allows_tf32() -> bool:
    return conv.fp32_precision == rnn.fp32_precision == "tf32"


def _tf32(allowed: bool | None) -> dict[Flag[Any], Any]:
    precision = None if allowed is None else "tf32" if allowed else "none"
    return {PRECISIONS["cuda", op]: precision for op in ("conv", "rnn")}


def set_flags(
    _enabled: bool | None = None,
    _benchmark: bool | None = None,
    _benchmark_limit: int | None = None,
    _deterministic: bool | None = None,
    _allow_tf32: bool | None = None,
    _fp32_precision: str | None = "none",
    _depthwise_kernel: str | None = None,
) -> tuple[Any, ...]:
    """Set the flags that are not `None`, and return the old values of all."""
    allowed = _allows_tf32()
    first = _enabled, _benchmark, _benchmark_limit, _deterministic
    values = dict(zip(_FLAGS, (*first, _fp32_precision, _depthwise_kernel), strict=True))
    before = assign(values | _tf32(_allow_tf32))
    return (*before[:4], allowed, *before[4:6])


def flags(
    enabled: bool | None = False,
    benchmark: bool | None = False,
    benchmark_limit: int | None = 10,
    deterministic: bool | None = False,
    allow_tf32: bool | None = True,
    fp32_precision: str | None = "none",
    depthwise_kernel: str | None = "auto",
) -> AbstractContextManager[None]:
    """Set the flags for this thread, inside a `with` block."""
    values = enabled, benchmark, benchmark_limit, deterministic, fp32_precision, depthwise_kernel
    return scoped(dict(zip(_FLAGS, values, strict=True)) | _tf32(allow_tf32))


class CudnnModule(PropModule):
    enabled, benchmark, benchmark_limit, deterministic, fp32_precision, depthwise_kernel = map(
        flag_attribute, _FLAGS
    )
    allow_tf32 = ContextProp(_allows_tf32, lambda allowed: assign(_tf32(allowed)))


replace_module(__name__, CudnnModule)
