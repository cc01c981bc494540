"""Quantized tensors: making them, reading them, and the few operators that take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch import namespaces
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.geometry import wrap_dim
from opweave.core.keys import Key
from opweave.core.quantization import Quantizer, integer_dtype, integers_of, quantized, quantizer_of
from opweave.core.storage import Array
from opweave.core.tensor import Tensor, adopt
from opweave.operators.declare import Declaration, Expose, Spec, composite
from opweave.operators.declare.declaration import Options
from opweave.operators.declare.spec import quiet_context
from opweave.schema import FunctionSchema

# Besides views, these only move the elements of their first argument.
_MOVERS = ("clone", "_unsafe_view", "flip", "index", "index_select", "gather")
_KEEP_CHANNELS = ("clone", "detach", "alias")


def _register(op: OpOverload, rule: Kernel, compute: Kernel) -> None:
    """`rule` checks the arguments and gives the result's `Spec`, which `compute` then gets."""

    def kernel(*args: Any) -> Any:
        return quiet_context().run(compute, rule(*args), *args)

    op.register(Key.CPU, kernel)
    op.register(Key.QuantizedCPU, kernel)
    op.register(Key.Meta, lambda *args: rule(*args).abstract())


class _Operator(Declaration):
    """Like a primitive, but its kernel gets tensors, since their quantizers matter."""

    def __init__(
        self, schema: str, rule: Kernel, compute: Kernel, **options: Unpack[Options]
    ) -> None:
        super().__init__([schema], **options)
        self.rule, self.compute = rule, compute
        self.derivatives()

    def install(self, op: OpOverload) -> None:
        _register(op, self.rule, self.compute)


def _operator(
    schema: str, rule: Kernel, expose: Expose = Expose.BOTH
) -> Callable[[Kernel], _Operator]:
    return lambda compute: _Operator(schema, rule, compute, out=False, expose=expose)


def _parameters(quantizer: Quantizer, rank: int) -> list[Array]:
    """The scale and the zero point, ready to broadcast."""
    shape = [-1 if axis == quantizer.axis else 1 for axis in range(rank)]
    return [np.reshape(each, shape) for each in quantizer[:2]]


def _real_values(self: Tensor) -> Array:
    scale, zero_point = _parameters(quantizer_of(self), self.ndim)
    shifted = self._array.astype(np.float32) - zero_point.astype(np.float32)
    return shifted * scale.astype(np.float32)


def _encode(out: Spec, values: Array, quantizer: Quantizer) -> Tensor:
    limits = np.iinfo(out.dtype.numpy)
    scale, zero_point = _parameters(quantizer, values.ndim)
    if np.any((zero_point < limits.min) | (zero_point > limits.max)):
        raise RuntimeError(f"zero_point {quantizer.zero_point} is out of range for {out.dtype}")
    inverse = 1 / scale.astype(np.float32)
    # Near ties, the precision of each step decides. These are PyTorch's.
    is_fused = out.dtype.itemsize == 1 and quantizer.axis is None
    levels = values * inverse.astype(np.float64 if is_fused else np.float32) + zero_point
    levels = np.rint(levels.astype(np.float32) if out.dtype.itemsize == 1 else levels)
    levels = np.fmax(np.fmin(levels, limits.max), limits.min)
    integers = Spec(out.shape, integer_dtype(out.dtype), out.strides).realize(levels)
    return quantized(integers, out.dtype, quantizer)


def _quantizing(self: Tensor, *rest: Any) -> Spec:
    if self._dtype is not dtypes.float32 or rest[-1].kind != "q":
        raise RuntimeError(
            f"can only turn float32 into a quantized dtype: {self._dtype}, {rest[-1]}"
        )
    return Spec.like(self, rest[-1])


def _check_channels(self: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> None:
    wanted = (self.size(axis),)
    if scales._shape != wanted or zero_points._shape != wanted:
        raise RuntimeError(f"axis {axis} needs {wanted[0]} scales and as many zero points")
    if not scales.is_floating_point():
        raise RuntimeError(f"scales must be floating point, not {scales._dtype}")
    if zero_points._dtype.kind not in "iu":
        raise NotImplementedError(f"zero points must be integers, not {zero_points._dtype}")


def _quantizing_channels(self: Tensor, *rest: Any) -> Spec:
    _check_channels(self, *rest[:3])
    return _quantizing(self, *rest)


def _stored(self: Tensor) -> Spec:
    if not self.is_quantized:
        raise NotImplementedError(f"expected a quantized tensor, not {self._dtype}")
    return Spec.like(self, integer_dtype(self._dtype))


@_operator(
    "quantize_per_tensor(Tensor self, float scale, int zero_point, ScalarType dtype) -> Tensor",
    _quantizing,
)
def quantize_per_tensor(out: Spec, self: Tensor, scale: float, zero_point: int, _: Any) -> Tensor:
    return _encode(out, self._array, Quantizer(scale, zero_point))


@_operator(
    "quantize_per_tensor.tensor_qparams(Tensor self, Tensor scale, Tensor zero_point,"
    " ScalarType dtype) -> Tensor",
    _quantizing,
)
def quantize_by_tensors(out: Spec, self: Tensor, scale: Tensor, zero_point: Tensor, _: Any) -> Any:
    return _encode(out, self._array, Quantizer(float(scale), int(zero_point)))


@_operator(
    "quantize_per_channel(Tensor self, Tensor scales, Tensor zero_points, int axis,"
    " ScalarType dtype) -> Tensor",
    _quantizing_channels,
)
def quantize_per_channel(out: Spec, self: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    zero_points, axis, _ = rest
    arrays = scales._array.astype(np.float64), zero_points._array.astype(np.int64)
    return _encode(out, self._array, Quantizer(*arrays, wrap_dim(axis, self.ndim)))


@_operator(
    "dequantize.self(Tensor self) -> Tensor",
    lambda self: Spec.like(self, dtypes.float32),
    Expose.NOWHERE,
)
def _dequantize(out: Spec, self: Tensor) -> Any:
    return out.realize(_real_values(self) if self.is_quantized else self._array.copy())


@overridable
def dequantize(input: Tensor) -> Tensor:
    """The values as float32. A tensor that has that dtype is returned itself."""
    # The operator's schema promises new memory, which tracers rely on.
    floats: Tensor = input if input.dtype is dtypes.float32 else aten.dequantize(input)
    return floats


def _dequantize_method(self: Tensor) -> Tensor:
    return dequantize(self)


_dequantize_method.__name__ = "dequantize"
tensor_method(overridable(_dequantize_method))


@_operator("int_repr(Tensor self) -> Tensor", _stored)
def int_repr(out: Spec, self: Tensor) -> Any:
    return out.realize(self._array.copy())


@composite("qscheme(Tensor self) -> QScheme", expose=Expose.METHOD)
def qscheme(self: Tensor) -> Any:
    return quantizer_of(self).scheme


def _declare_reader(name: str, returns: str, field: str, per_channel: bool) -> None:
    @composite(f"{name}(Tensor self) -> {returns}", out=False)
    def read(self: Tensor) -> Any:
        quantizer = quantizer_of(self)
        if (quantizer.axis is not None) != per_channel:
            raise RuntimeError(f"a tensor that is {quantizer.scheme} has no {name}")
        value = getattr(quantizer, field)
        if returns != "Tensor":
            return value
        return adopt(value.copy(), value.shape, dtypes.from_numpy(value.dtype))


_declare_reader("q_scale", "float", "scale", False)
_declare_reader("q_zero_point", "int", "zero_point", False)
_declare_reader("q_per_channel_scales", "Tensor", "scale", True)
_declare_reader("q_per_channel_zero_points", "Tensor", "zero_point", True)
_declare_reader("q_per_channel_axis", "int", "axis", True)


def _hardswish(out: Spec, input: Tensor, scale: float, zero_point: int) -> Tensor:
    x = _real_values(input)
    return _encode(out, np.asarray(x * np.clip(x + 3, 0, 6) / 6), Quantizer(scale, zero_point))


def _define_hardswish() -> None:
    schema = "hardswish(Tensor input, float output_scale, int output_zero_point) -> Tensor"
    _register(
        namespaces.define("quantized", FunctionSchema.parse(schema)),
        lambda input, *_: Spec(input._shape, input._dtype, _stored(input).strides),
        _hardswish,
    )


namespaces.define_later("quantized", "hardswish", _define_hardswish)


def _followed(op: OpOverload, self: Tensor, rest: Sequence[Any], count: int) -> list[Quantizer]:
    """The quantizer of each of the `count` results of an operator that moves elements."""
    quantizer = scale, zero_point, axis = quantizer_of(self)
    if axis is None or op._opname in _KEEP_CHANNELS:
        return [quantizer] * count
    refusal = RuntimeError(f"{op} would mix the channels of a tensor that is {quantizer.scheme}")
    if not op.is_view or op._opname == "as_strided":
        raise refusal
    # The same view of a tensor of channel numbers shows where the channels went.
    numbers = np.arange(len(scale))
    strides = [int(dim == axis) for dim in range(self.ndim)]
    channels = adopt(numbers, numbers.shape, dtypes.int64).as_strided(self._shape, strides)
    try:
        views = tensors_in([op.call((channels, *rest))])
    except RuntimeError:
        raise refusal from None
    found = []
    for view in views:
        dims = [dim for dim, stride in enumerate(view.stride()) if stride]
        dims = [dim for dim in dims if view._shape[dim] != 1] or dims[:1]
        if len(dims) > 1:
            raise refusal
        if dims:
            kept = view._offset + np.arange(view._shape[dims[0]]) * view.stride(dims[0])
            found.append(
                Quantizer(
                    scale.take(kept, mode="clip"), zero_point.take(kept, mode="clip"), dims[0]
                )
            )
        else:
            found.append(Quantizer(float(scale[view._offset]), int(zero_point[view._offset])))
    return found


def _fallback(op: OpOverload, keys: int) -> Kernel:
    def refuse(*args: Any) -> Any:
        raise NotImplementedError(f"{op} does not take quantized tensors: dequantize() them first")

    def move(self: Tensor, *rest: Any) -> Any:
        if not self.is_quantized:
            refuse()
        plain = integers_of(self)
        result = op.routes[Key.CPU.bit](plain, *rest) if _all_plain(rest) else refuse()
        parts = tensors_in([result])
        for part, quantizer in zip(parts, _followed(op, self, rest, len(parts)), strict=True):
            quantized(part, self._dtype, quantizer)
        return result

    if op.namespace != "aten" or op.written or op is aten.view.dtype:
        return refuse
    if op is aten._local_scalar_dense.default:
        return lambda self: _real_values(self).item()
    return move if op.is_view or op._opname in _MOVERS else refuse


def _all_plain(values: Sequence[Any]) -> bool:
    return not any(each.is_quantized for each in tensors_in(values))


register_fallback(Key.QuantizedCPU.bit, Layer(_fallback))
