"""Flags that choose kernels and precision, and probes for libraries and hardware."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from opweave.backends import (
    cpu,
    cuda,
    cudnn,
    cusparselt,
    kleidiai,
    mha,
    miopen,
    mkl,
    mkldnn,
    mps,
    nnpack,
    openmp,
    opt_einsum,
    python_native,
    quantized,
    xnnpack,
)
from opweave.backends.properties import (
    ContextProp,
    PropModule,
    _FP32Precision,
    _get_fp32_precision_getter,
    _set_fp32_precision_setter,
    assign,
    disable_global_flags,
    flag_attribute,
    flags_frozen,
    replace_module,
)
from opweave.backends.properties import thawed as __allow_nonbracketed_mutation
from opweave.core.flags import PRECISIONS, scoped

__all__ = [
    "cpu",
    "cuda",
    "cudnn",
    "cusparselt",
    "disable_global_flags",
    "flags",
    "flags_frozen",
    "kleidiai",
    "mha",
    "miopen",
    "mkl",
    "mkldnn",
    "mps",
    "nnpack",
    "openmp",
    "opt_einsum",
    "python_native",
    "quantized",
    "set_flags",
]

_precision = PRECISIONS["generic", "all"]
fp32_precision: str


def set_flags(_fp32_precision: str | None = "none") -> tuple[Any, ...]:
    """Set the precision that every backend inherits, and return the old one in a tuple."""
    return assign({_precision: _fp32_precision})


def flags(fp32_precision: str | None = "none") -> AbstractContextManager[None]:
    """Set the precision that every backend inherits, for this thread, inside a `with` block."""
    return scoped({_precision: fp32_precision})


class GenericModule(PropModule):
    fp32_precision = flag_attribute(_precision)


replace_module(__name__, GenericModule)
