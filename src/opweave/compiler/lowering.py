"""Replaces calls with the kernels that eager calls use. What has no rule is left to Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod, sqrt
from typing import Any

import numpy as np

from opweave.compiler import loops
from opweave.compiler.ir import Call, Function, Launch, Loop, Ref
from opweave.core import dtypes
from opweave.core.tensor import adopt
from opweave.kernels import attention
from opweave.kernels.convolution import arrays as convolutions
from opweave.kernels.convolution.dense import dense_convolution
from opweave.kernels.convolution.window import Axis
from opweave.kernels.convolution.winograd import winograd_convolution
from opweave.kernels.indexing import lookup_kernel, pick_kernel
from opweave.kernels.matmul.product import choose_kernel
from opweave.kernels.norms import norm_kernel
from opweave.kernels.softmax import Form, softmax_backward_kernel, softmax_kernel
from opweave.native.steps import MOST_ARGUMENTS
from opweave.operators.convolution import Sliding
from opweave.operators.declare.pointwise import Pointwise

Rule = Callable[..., Launch | None]

# Elements are picked one at a time, so eager code is faster for more than this.
_MOST_PICKED = 16384


class _Copies(list[Loop]):
    """The copies that a kernel needs before it can run."""

    def contiguous(self, ref: Ref) -> Ref:
        if ref.is_contiguous:
            return ref
        self.append(loops.copy_loop(Ref.fresh(ref.dtype, ref.shape), ref))
        return self[-1].out

    def reshaped(self, ref: Ref, *shape: int) -> Ref:
        return ref.reshaped(shape) or self.contiguous(ref).viewed(*shape)


def _zeros(dtype: dtypes.dtype, *shape: int) -> Ref:
    ref = Ref.fresh(dtype, shape)
    ref.buffer.constant = adopt(np.zeros(shape, dtype.numpy), shape, dtype)
    return ref


def _product(copies: _Copies, out: Ref, a: Ref, b: Ref, bias: Ref | None = None) -> Launch | None:
    if out.dtype.kind != "f":
        return None
    kernel, options, copied = choose_kernel(a.region(), b.region())
    if copied == 0:
        a = copies.contiguous(a)
    elif copied == 1:
        b = copies.contiguous(b.transposed()).transposed()
    arguments = [out, a, b, bias or _zeros(out.dtype), *options]
    columns = out.shape[-1] if options[-1] is None else None
    return Launch("matmul", kernel, arguments, [out], columns=columns)


def _linear(copies: _Copies, out: Ref, x: Ref, weight: Ref, bias: Ref | None) -> Launch | None:
    if len(weight.shape) != 2 or (bias is not None and len(bias.shape) > 1):
        return None
    rows, (columns, depth) = prod(out.shape[:-1]), weight.shape
    x = copies.reshaped(x, rows, depth)
    return _product(copies, out.viewed(rows, columns), x, weight.transposed(), bias)


def _addmm(copies: _Copies, out: Ref, bias: Ref, a: Ref, b: Ref, *factors: Any) -> Launch | None:
    return _product(copies, out, a, b, bias) if factors == (1, 1) else None


def _convolution(
    copies: _Copies, out: Ref, x: Ref, weight: Ref, bias: Ref | None, *options: Any
) -> Launch | None:
    sliding, dtype = Sliding.of(len(x.shape) - 2, options), out.dtype.numpy
    (batch, filters, *sizes), groups = out.shape, sliding.groups
    if out.dtype not in (dtypes.float32, dtypes.float64) or not out.is_contiguous:
        return None
    if sliding.transposed or x.shape[1] == filters == groups:
        return None
    axes = list(map(Axis, sizes, weight.shape[2:], *sliding[:3]))
    x, weight = copies.contiguous(x), copies.contiguous(weight)
    bias = _zeros(out.dtype, filters) if bias is None else copies.contiguous(bias)
    shape, window = convolutions.merged_axes(x.shape, axes)
    matrices = weight.viewed(groups, filters // groups, weight.numel // filters)
    planes = out.viewed(batch, filters, prod(sizes))
    arguments = [planes, matrices, bias, x.viewed(*shape), False, *window, None]
    direct = Launch("convolution", dense_convolution(dtype), arguments, [out], None, prod(sizes))
    if groups > 1 or not convolutions.suits_winograd(out.shape, x.shape, dtype.itemsize, axes):
        return direct
    images = x.viewed(*x.shape[:2], 1, *x.shape[2:])
    arguments = [out, weight, bias, images, *convolutions.winograd_window(axes)]
    return Launch("convolution", winograd_convolution(dtype), arguments, [out], direct)


def _attention_operands(
    query: Ref, key: Ref, value: Ref, causal: bool, mask: Ref | None, scale: float | None
) -> tuple[tuple[Any, Any], list[Any]]:
    """The specialisation of an attention kernel, and its first arguments."""
    factor = 1 / sqrt(query.shape[3]) if scale is None else float(scale)
    arguments = [query, key, value, *([] if mask is None else [mask]), causal, factor]
    return (query.dtype.numpy, None if mask is None else mask.dtype.numpy), arguments


def _attention(_: _Copies, out: Any, query: Ref, key: Ref, value: Ref, *options: Any) -> Launch:
    kinds, arguments = _attention_operands(query, key, value, *options[1:])
    family = attention.forward_family(query.region(), key.region(), value.region())
    return Launch("attention", family(*kinds), [*arguments, *out], list(out))


def _attention_backward(_: _Copies, grads: Any, grad: Ref, *args: Any) -> Launch:
    kinds, arguments = _attention_operands(*args[:3], *args[6:])
    arguments += [*args[3:5], grad, *grads]
    return Launch("attention backward", attention.backward_kernel(*kinds), arguments, list(grads))


def _norm(
    copies: _Copies, out: Any, x: Ref, shape: Any, weight: Any, bias: Any, eps: float, name: str
) -> Launch:
    gain, shift = (None if each is None else each.dtype.numpy for each in (weight, bias))
    kernel = norm_kernel(x.dtype.numpy, gain, shift, out[1].dtype.numpy, name == "layer_norm")
    operands = [copies.contiguous(each) for each in (x, weight, bias) if each is not None]
    return Launch(name, kernel, [out[1].numel, prod(shape), float(eps), *out, *operands], list(out))


def _rms_norm(copies: _Copies, out: Any, x: Ref, shape: Any, weight: Any, eps: Any) -> Launch:
    result, scales = out
    means = Ref.fresh(scales.dtype, scales.shape)
    eps = np.finfo(scales.dtype.numpy).eps if eps is None else eps
    return _norm(copies, (result, means, scales), x, shape, weight, None, eps, "rms_norm")


def _along(copies: _Copies, dim: int, *refs: Ref) -> tuple[list[Ref], bool] | None:
    """Contiguous tensors with `dim` as the middle axis of three, and whether it is innermost."""
    shape = refs[0].shape
    if not shape or not refs[0].is_contiguous or len({each.dtype for each in refs}) > 1:
        return None
    dim %= len(shape)
    around = prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :])
    return [copies.contiguous(each).viewed(*around) for each in refs], around[2] == 1


def _softmax(form: Form) -> Rule:
    def lower(copies: _Copies, out: Ref, x: Ref, dim: int, _: Any) -> Launch | None:
        if (found := _along(copies, dim, out, x)) is None:
            return None
        return Launch("softmax", softmax_kernel(out.dtype.numpy, form, found[1]), found[0], [out])

    return lower


def _softmax_backward(log: bool) -> Rule:
    def lower(copies: _Copies, out: Ref, grad: Ref, y: Ref, dim: int, _: Any) -> Launch | None:
        if (found := _along(copies, dim, out, grad, y)) is None:
            return None
        kernel = softmax_backward_kernel(out.dtype.numpy, log, found[1])
        return Launch("softmax backward", kernel, found[0], [out])

    return lower


def _embedding(copies: _Copies, out: Ref, table: Ref, index: Ref, *_: Any) -> Launch | None:
    if not table.is_contiguous:
        return None
    arguments = [
        out.viewed(index.numel, table.shape[1]),
        table,
        copies.reshaped(index, index.numel),
    ]
    return Launch("embedding", lookup_kernel(out.dtype.numpy, index.dtype.numpy), arguments, [out])


def _pick(
    name: str, out: Ref, source: Ref, steps: Sequence[int], indices: dict[int, Ref]
) -> Launch | None:
    """`source`, read with the strides `steps` and moved along some dimensions by `indices`."""
    if out.numel > _MOST_PICKED or any(each.dtype is not dtypes.int64 for each in indices.values()):
        return None
    arguments: list[Any] = [out, source._replace(shape=out.shape, strides=tuple(steps))]
    for dim, index in indices.items():
        arguments += index.expanded(out.shape), source.shape[dim], source.strides[dim]
    kernel = pick_kernel(out.dtype.numpy, len(out.shape), len(indices), name == "index")
    return Launch(name, kernel, arguments, [out]) if len(arguments) <= MOST_ARGUMENTS else None


def _gather(_: _Copies, out: Ref, source: Ref, dim: int, index: Ref, *__: Any) -> Launch | None:
    if not source.shape or len(index.shape) != len(source.shape):
        return None
    steps = list(source.strides)
    steps[dim] = 0
    return _pick("gather", out, source, steps, {dim: index})


def _index(_: _Copies, out: Ref, source: Ref, indices: Sequence[Ref | None]) -> Launch | None:
    if not indices or None in indices:
        return None
    whole = source.strides[len(indices) :]
    padding = (1,) * len(whole)
    spread = {
        dim: index._replace(shape=index.shape + padding, strides=index.strides + padding)
        for dim, index in enumerate(filter(None, indices))
    }
    return _pick("index", out, source, (0,) * (len(out.shape) - len(whole)) + whole, spread)


# Each gets a list for its copies, the results, and then the operator's arguments.
_RULES: dict[str, Rule] = {
    "mm": _product,
    "bmm": _product,
    "_broadcast_bmm": _product,
    "linear": _linear,
    "addmm": _addmm,
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "native_layer_norm": partial(_norm, name="layer_norm"),
    "_fused_rms_norm": _rms_norm,
    "_softmax": _softmax("plain"),
    "_log_softmax": _softmax("log"),
    "_safe_softmax": _softmax("safe"),
    "_softmax_backward_data": _softmax_backward(False),
    "_log_softmax_backward_data": _softmax_backward(True),
    "embedding": _embedding,
    "gather": _gather,
    "index.Tensor": _index,
}


def _lowered(call: Call) -> Any:
    op = call.target
    if not (call.is_builtin and call.is_pure):
        return None
    name = op.name().removeprefix("aten::")
    for each in (*call.reads, *call.writes):
        if not isinstance(each, Ref) or not loops.is_native(each):
            return None
        if not each.numel and (name != "cat" or each is call.results):
            return None
    if isinstance(op.declaration, Pointwise):
        return loops.pointwise(call)
    if name in loops.RULES:
        return loops.RULES[name](call.results, *call.bound)
    copies = _Copies()
    launch = _RULES[name](copies, call.results, *call.bound) if name in _RULES else None
    return launch and [*copies, launch]


def lower(function: Function) -> None:
    function.body = [item for call in function.body for item in _lowered(call) or [call]]
    function.drop_dead_code()  # such as what only gave `full_like` its shape
