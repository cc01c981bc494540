"""Matrix products."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from opweave.compiler.ir import Launch, Ref
from opweave.compiler.lowering.rules import Prelude, Rule, zeros
from opweave.core import dtypes
from opweave.kernels.matmul.int8 import int8_product
from opweave.kernels.matmul.prepacked import pack, packed_product, packed_shape, panel_vectors
from opweave.kernels.matmul.product import FEW, choose_kernel


def _product(before: Prelude, out: Ref, a: Ref, b: Ref, bias: Ref | None = None) -> Launch | None:
    if out.dtype.kind != "f":
        return None
    kernel, options, copied = choose_kernel(a.region(), b.region())
    if copied == 0:
        a = before.contiguous(a)
    elif copied == 1:
        b = before.contiguous(b.transposed()).transposed()
    arguments = [out, a, b, bias or zeros(out.dtype), *options]
    columns = out.shape[-1] if options[-1] is None else None
    return Launch("matmul", kernel, arguments, [out], columns=columns)


def packs_weight(out: Any, x: Any, weight: Any, bias: Any) -> bool:
    """Whether `linear` packs its weight. A few rows take no longer than reading that in place."""
    if not all(type(each) is Ref and each.numel for each in (out, x, weight)):
        return False
    return (
        weight.buffer.is_steady
        and not out.buffer.is_steady
        and out.dtype is dtypes.float32
        and len(weight.shape) == 2
        and min(out.numel // weight.shape[0], weight.shape[0]) > FEW
        and (
            bias is None or (type(bias) is Ref and bias.is_fixed and bias.shape == weight.shape[:1])
        )
    )


def _pack(weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return pack(weight.T[None], bias)


def _linear(before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None) -> Launch | None:
    if len(weight.shape) != 2 or (bias is not None and len(bias.shape) > 1):
        return None
    rows, (columns, depth) = prod(out.shape[:-1]), weight.shape
    is_packed, x = packs_weight(out, x, weight, bias), before.reshaped(x, rows, depth)
    if is_packed:
        packed = before.prepared(packed_shape(1, depth, columns), _pack, weight, bias)
        x = x if x.strides[1] == 1 else before.contiguous(x)
        arguments = [out.viewed(rows, columns), x, packed, None]
        kernel = packed_product(panel_vectors(columns))
        return Launch("packed matmul", kernel, arguments, [out], columns=columns)
    return _product(before, out.viewed(rows, columns), x, weight.transposed(), bias)


def _addmm(before: Prelude, out: Ref, bias: Ref, a: Ref, b: Ref, *factors: Any) -> Launch | None:
    return _product(before, out, a, b, bias) if factors == (1, 1) else None


def _int8_product(before: Prelude, out: Ref, x: Ref, weight: Ref, scales: Ref) -> Launch | None:
    if out.dtype is dtypes.float64:
        return None
    x, weight = (each if each.strides[1] == 1 else before.copied(each) for each in (x, weight))
    kernel = int8_product(out.dtype.numpy, out.shape[0])
    return Launch("int8 matmul", kernel, [out, x, weight, scales], [out])


RULES: dict[str, Rule] = {
    "_weight_int8pack_mm": _int8_product,
    "mm": _product,
    "bmm": _product,
    "_broadcast_bmm": _product,
    "linear": _linear,
    "addmm": _addmm,
}
