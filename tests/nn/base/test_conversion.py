import pytest

import opweave as torch
from opweave import nn


def test_to_keeps_parameters_and_integer_buffers():
    layer = nn.BatchNorm1d(2)
    weight = layer.weight
    weight.grad = torch.ones(2)
    assert layer.to(torch.float64) is layer
    assert layer.weight is weight
    assert weight.dtype is weight.grad.dtype is layer.running_var.dtype is torch.float64
    assert layer.num_batches_tracked.dtype is torch.int64
    assert layer.to(torch.ones(1)).weight.dtype is torch.float32
    assert layer.to("cpu", torch.float16).bfloat16().bias.dtype is torch.bfloat16


def test_meta_modules_get_memory_from_to_empty():
    layer = nn.Linear(2, 3).to("meta")
    with pytest.raises(NotImplementedError, match="to_empty"):
        layer.to("cpu")
    layer.to_empty(device="cpu").reset_parameters()
    assert isinstance(layer.weight, nn.Parameter)
    assert layer(torch.zeros(2)).tolist() == layer.bias.tolist()


def test_impossible_conversions_change_nothing():
    layer = nn.Linear(2, 3)
    with pytest.raises(TypeError):
        layer.to(torch.int32)
    with pytest.raises(RuntimeError, match="cuda"):
        layer.cuda()
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float32, "cpu")
