"""Single operators, forward and backward, with the work that the direct algorithm does."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.workloads import Gradient, Inference, Workload, noise

HEADS, HEAD_SIZE = 8, 64


def _one_way(function: Any, inputs: list[torch.Tensor], backward: bool) -> Workload:
    return (Gradient if backward else Inference)(function, *inputs)


def addition() -> Workload:
    return Inference(torch.add, noise(4), noise(4))


def linear(rows: int, inputs: int, outputs: int, backward: bool) -> Workload:
    workload = _one_way(nn.Linear(inputs, outputs), [noise(rows, inputs)], backward)
    workload.flops = (4 if backward else 2) * rows * inputs * outputs
    return workload


def attention(batch: int, length: int, causal: bool, backward: bool) -> Workload:
    inputs = [noise(batch, HEADS, length, HEAD_SIZE, seed=seed) for seed in range(3)]
    workload = _one_way(partial(F.scaled_dot_product_attention, is_causal=causal), inputs, backward)
    pairs = length * (length + 1) // 2 if causal else length**2
    # Two products forward. Backward, four, and the scores again.
    workload.flops = 2 * (5 if backward else 2) * batch * HEADS * pairs * HEAD_SIZE
    return workload


def convolution(
    inputs: int, outputs: int, side: int, size: int, stride: int, backward: bool
) -> Workload:
    batch, layer = 4, nn.Conv2d(inputs, outputs, size, stride, size // 2)
    workload = _one_way(layer, [noise(batch, inputs, side, side)], backward)
    workload.flops = (4 if backward else 2) * batch * (side // stride) ** 2 * layer.weight.numel()
    return workload


def norm(layer: str, sizes: tuple[int, ...], shape: tuple[int, ...], backward: bool) -> Workload:
    workload = _one_way(getattr(nn, layer)(*sizes), [x := noise(*shape)], backward)
    workload.traffic = (3 if backward else 2) * x.nbytes
    return workload
