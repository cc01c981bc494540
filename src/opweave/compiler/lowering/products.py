"""Matrix products."""

from __future__ import annotations

from math import prod
from typing import Any

from opweave.compiler.ir import Launch, Ref
from opweave.compiler.lowering.rules import Prelude, Rule, zeros
from opweave.kernels.matmul.product import choose_kernel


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


def _linear(before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None) -> Launch | None:
    if len(weight.shape) != 2 or (bias is not None and len(bias.shape) > 1):
        return None
    rows, (columns, depth) = prod(out.shape[:-1]), weight.shape
    x = before.reshaped(x, rows, depth)
    return _product(before, out.viewed(rows, columns), x, weight.transposed(), bias)


def _addmm(before: Prelude, out: Ref, bias: Ref, a: Ref, b: Ref, *factors: Any) -> Launch | None:
    return _product(before, out, a, b, bias) if factors == (1, 1) else None


RULES: dict[str, Rule] = {
    "mm": _product,
    "bmm": _product,
    "_broadcast_bmm": _product,
    "linear": _linear,
    "addmm": _addmm,
}
