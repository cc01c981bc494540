"""Flash attention and its gradient."""

from __future__ import annotations

from math import sqrt
from typing import Any

from opweave.compiler.ir import Launch, Ref
from opweave.compiler.lowering.rules import Prelude, Rule
from opweave.kernels import attention
from opweave.kernels.attention.literal import literal_kernel


class LiteralScale(float):
    """The scale of a call that stands for separate operators, and must give what those would."""


def _attention_operands(
    query: Ref, key: Ref, value: Ref, causal: bool, mask: Ref | None, scale: float | None
) -> tuple[tuple[Any, Any], list[Any]]:
    """The specialisation of an attention kernel, and its first arguments."""
    factor = 1 / sqrt(query.shape[3]) if scale is None else float(scale)
    arguments = [query, key, value, *([] if mask is None else [mask]), causal, factor]
    return (query.dtype.numpy, None if mask is None else mask.dtype.numpy), arguments


def _attention(
    before: Prelude, out: Any, query: Ref, key: Ref, value: Ref, *options: Any
) -> Launch:
    kinds, arguments = _attention_operands(query, key, value, *options[1:])
    family = attention.forward_family(query.region(), key.region(), value.region())
    flash = Launch("attention", family(*kinds), [*arguments, *out], list(out))
    if not isinstance(options[-1], LiteralScale):
        return flash
    before.append(flash)
    return Launch("attention check", literal_kernel(*kinds), [*arguments, *out], list(out))


def _attention_backward(_: Prelude, grads: Any, grad: Ref, *args: Any) -> Launch:
    kinds, arguments = _attention_operands(*args[:3], *args[6:])
    arguments += [*args[3:5], grad, *grads]
    kernel = attention.backward_kernel(*kinds)
    return Launch("attention backward", kernel, arguments, list(grads), writes_any_strides=True)


RULES: dict[str, Rule] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
