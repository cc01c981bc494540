"""Lays out the weights of a model's convolutions, and nothing else."""

from __future__ import annotations

from typing import TypeVar

from opweave.core import devices
from opweave.nn.modules.conv import _ConvNd
from opweave.nn.modules.module import Module

Model = TypeVar("Model", bound=Module)


def _convert(module: Model, rank: int, memory_format: devices.memory_format) -> Model:
    for layer in module.modules():
        if isinstance(layer, _ConvNd) and layer.weight.ndim == rank + 2:
            layer.weight.data = layer.weight.detach().clone(memory_format=memory_format)
    return module


def convert_conv2d_weight_memory_format(
    module: Model, memory_format: devices.memory_format
) -> Model:
    return _convert(module, 2, memory_format)


def convert_conv3d_weight_memory_format(
    module: Model, memory_format: devices.memory_format
) -> Model:
    return _convert(module, 3, memory_format)
