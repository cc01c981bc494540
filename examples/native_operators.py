"""Two operators in opweave's kernel language. They run as machine code, with no C compiler."""

import opweave as torch
from opweave import native
from opweave.native import math


@torch.library.pointwise("demo::snake(Tensor x, Tensor alpha) -> Tensor")
def snake(x, alpha):
    return x + math.sin(alpha * x) * math.sin(alpha * x) / alpha


@native.kernel
def smoothing_loop(dtype):
    out = native.array_arg("out", dtype, 2, writable=True, contiguous=True)
    x = native.array_arg("x", dtype, 2, contiguous=True)
    weight = native.scalar_arg("weight", native.value_type(dtype))
    rows, steps = x.shape
    native.require((out.shape[0] == rows) & (out.shape[1] == steps), "the shapes differ")
    for row in native.parallel(rows, grain=16384 // (steps + 1)):
        level = native.Var(0.0, native.value_type(dtype))
        for step in native.loop(steps):
            level.value += weight * (x.at(row)[step] - level.value)
            out.at(row)[step] = level.value


@torch.library.custom_op("demo::moving_average", mutates_args=())
def moving_average(x: torch.Tensor, weight: float) -> torch.Tensor:
    """Each step needs the one before, so no composition of tensor operators is fast."""
    source, out = x.contiguous().numpy(), x.new_empty(x.shape)
    smoothing_loop(source.dtype)(out.numpy(), source, weight)
    return out


@moving_average.register_fake
def _(x, weight):
    return x.new_empty(x.shape)


signal = torch.ones(8, 100_000)
print(f"snake: {snake(signal, torch.full((8, 1), 2.0))[0, 0].item():.4f}")
print("moving average:", moving_average(signal, 0.5)[0, :3].tolist())
