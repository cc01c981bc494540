"""Quantized tensors, as integers between `QuantizeLinear` and `DequantizeLinear`."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering
from opweave.onnx.values import Value


def _quantize(
    graph: Builder, x: Value, dtype: dtypes.dtype, scale: Any, zero_point: Any, axis: Any = None
) -> Any:
    if dtype.itemsize != 1:
        raise NotImplementedError(f"ONNX can't quantize to {dtype}")
    parameters = graph.tensor(scale, dtypes.float32), graph.tensor(zero_point, dtype)
    options: Any = {} if axis is None else {"axis": axis}
    result = graph.op("QuantizeLinear", x, *parameters, dtype=dtype, **options)
    result.quantizer = *parameters, axis
    return result


@lowering("quantize_per_tensor", "quantize_per_channel")
def _(graph: Builder, x: Value, *options: Any) -> Any:
    return _quantize(graph, x, graph.result._dtype, *options[:-1])


@lowering("dequantize")
def _dequantize(graph: Builder, x: Value) -> Any:
    if x.dtype.kind == "f":
        return x
    if x.quantizer is None:
        raise NotImplementedError("it takes only tensors that the model quantizes itself")
    *parameters, axis = x.quantizer
    options: Any = {} if axis is None else {"axis": axis}
    return graph.op("DequantizeLinear", x, *parameters, dtype=dtypes.float32, **options)


@lowering("int_repr")
def _(graph: Builder, x: Value) -> Any:
    return graph.op("Identity", x, dtype=graph.result._dtype)


@lowering("quantized::hardswish")
def hardswish(graph: Builder, x: Value, scale: Any, zero_point: Any) -> Any:
    return _quantize(
        graph, graph.op("HardSwish", _dequantize(graph, x)), x.dtype, scale, zero_point
    )
