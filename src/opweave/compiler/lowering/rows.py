"""Norms and softmax."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from opweave.compiler.ir import Launch, Ref
from opweave.compiler.lowering.rules import Prelude, Rule
from opweave.kernels.norms import norm_kernel
from opweave.kernels.softmax import Form, softmax_backward_kernel, softmax_kernel


def _norm(
    before: Prelude, out: Any, x: Ref, shape: Any, weight: Any, bias: Any, eps: float, name: str
) -> Launch:
    gain, shift = (None if each is None else each.dtype.numpy for each in (weight, bias))
    kernel = norm_kernel(x.dtype.numpy, gain, shift, out[1].dtype.numpy, name == "layer_norm")
    operands = [before.contiguous(each) for each in (x, weight, bias) if each is not None]
    return Launch(name, kernel, [out[1].numel, prod(shape), float(eps), *out, *operands], list(out))


def _rms_norm(before: Prelude, out: Any, x: Ref, shape: Any, weight: Any, eps: Any) -> Launch:
    result, scales = out
    means = Ref.fresh(scales.dtype, scales.shape)
    eps = np.finfo(scales.dtype.numpy).eps if eps is None else eps
    return _norm(before, (result, means, scales), x, shape, weight, None, eps, "rms_norm")


def _along(before: Prelude, dim: int, *refs: Ref) -> tuple[list[Ref], bool] | None:
    """Contiguous tensors with `dim` as the middle axis of three, and whether it is innermost."""
    shape = refs[0].shape
    if not shape or not refs[0].is_contiguous or len({each.dtype for each in refs}) > 1:
        return None
    dim %= len(shape)
    around = prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :])
    return [before.contiguous(each).viewed(*around) for each in refs], around[2] == 1


def _softmax(form: Form) -> Rule:
    def lower(before: Prelude, out: Ref, x: Ref, dim: int, _: Any) -> Launch | None:
        if (found := _along(before, dim, out, x)) is None:
            return None
        return Launch("softmax", softmax_kernel(out.dtype.numpy, form, found[1]), found[0], [out])

    return lower


def _softmax_backward(log: bool) -> Rule:
    def lower(before: Prelude, out: Ref, grad: Ref, y: Ref, dim: int, _: Any) -> Launch | None:
        if (found := _along(before, dim, out, grad, y)) is None:
            return None
        kernel = softmax_backward_kernel(out.dtype.numpy, log, found[1])
        return Launch("softmax backward", kernel, found[0], [out])

    return lower


RULES: dict[str, Rule] = {
    "native_layer_norm": partial(_norm, name="layer_norm"),
    "_fused_rms_norm": _rms_norm,
    "_softmax": _softmax("plain"),
    "_log_softmax": _softmax("log"),
    "_safe_softmax": _softmax("safe"),
    "_softmax_backward_data": _softmax_backward(False),
    "_log_softmax_backward_data": _softmax_backward(True),
}
