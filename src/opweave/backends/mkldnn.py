"""The flags of the tuned CPU kernels, under the name of the library that PyTorch has for them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from opweave.backends.properties import (
    PropModule,
    _FP32Precision,
    assign,
    flag_attribute,
    replace_module,
)
from opweave.backends.properties import Verbosity as verbose
from opweave.core.absent_devices import is_available
from opweave.core.flags import PRECISIONS, Flag, scoped, tuned_kernels

__all__ = ["conv", "flags", "is_available", "matmul", "rnn", "set_flags", "verbose"]

VERBOSE_OFF, VERBOSE_ON, VERBOSE_ON_CREATION = range(3)
is_acl_available = is_available
matmul, conv, rnn = (_FP32Precision("mkldnn", op) for op in ("matmul", "conv", "rnn"))
enabled: bool
deterministic: bool
allow_tf32: bool
fp32_precision: str

_FLAGS: tuple[Flag[Any], ...] = (
    tuned_kernels,
    Flag("mkldnn.deterministic", False),
    Flag("mkldnn.allow_tf32", False),
    PRECISIONS["mkldnn", "all"],
)


def set_flags(
    _enabled: bool | None = None,
    _deterministic: bool | None = None,
    _allow_tf32: bool | None = None,
    _fp32_precision: str | None = "none",
) -> tuple[Any, ...]:
    """Set the flags that are not `None`, and return the old values of all."""
    values = _enabled, _deterministic, _allow_tf32, _fp32_precision
    return assign(dict(zip(_FLAGS, values, strict=True)))


def flags(
    enabled: bool | None = False,
    deterministic: bool | None = False,
    allow_tf32: bool | None = True,
    fp32_precision: str | None = "none",
) -> AbstractContextManager[None]:
    """Set the flags for this thread, inside a `with` block."""
    values = enabled, deterministic, allow_tf32, fp32_precision
    return scoped(dict(zip(_FLAGS, values, strict=True)))


class MkldnnModule(PropModule):
    enabled, deterministic, allow_tf32, fp32_precision = map(flag_attribute, _FLAGS)


replace_module(__name__, MkldnnModule)
