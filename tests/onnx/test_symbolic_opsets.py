"""The functions of `symbolic_opset11` and `symbolic_opset14`, called by a `Function.symbolic`."""

import onnx
import pytest

import opweave as torch
from opweave.nn import functional as F
from opweave.onnx import symbolic_opset11 as opset11
from opweave.onnx import symbolic_opset14 as opset14
from opweave.testing import assert_close

CASES = {
    "hardswish": (opset14.hardswish, F.hardswish),
    "tril": (lambda g, x: opset14.tril(g, x, -1), lambda x: x.tril(-1)),
    "triu": (
        lambda g, x: opset14.triu(g, x, g.op("Constant", value_t=torch.tensor(1))),
        lambda x: x.triu(1),
    ),
    "reshape": (lambda g, x: opset14.reshape(g, x, [0, -1]), lambda x: x.flatten(1)),
    "batch_norm": (
        lambda g, x: opset14.batch_norm(g, x, None, None, None, None, False, 0.1, 1e-5, False),
        lambda x: F.batch_norm(x, None, None, training=True),
    ),
    "attention": (
        lambda g, x: opset14.scaled_dot_product_attention(g, g.op("Neg", x), x, x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(-x, x, x, is_causal=True),
    ),
    "ranks": (
        lambda g, x: opset11.select(g, opset11.squeeze(g, opset11.unsqueeze(g, x, 0), 0), 2, -1),
        lambda x: x[:, :, -1],
    ),
}


def wrapped(lower, compute):
    class Wrapper(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.zeros_like(compute(x)))
        symbolic = staticmethod(lower)

    return lambda x: Wrapper.apply(x)


@pytest.mark.parametrize("name", CASES)
def test_it_computes_what_its_operator_does(name):
    function, x = wrapped(*CASES[name]), torch.randn(5, 3, 4)
    program = torch.onnx.export(
        function, torch.randn(2, 3, 4), dynamic_axes={"x": [0]}, opset_version=14
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert_close(program(x)[0], CASES[name][1](x))


def test_quantized_hardswish_gives_what_dequantizes():
    def lower(g, x):
        values = g.op("QuantizeLinear", x, 0.5, torch.tensor(128, dtype=torch.uint8))
        return g.op("DequantizeLinear", opset14.quantized_hardswish(g, values, 0.25, 10), 0.25, ten)

    x, ten = torch.tensor([-4.0, -1, 0, 1, 2, 5]), torch.tensor(10, dtype=torch.uint8)
    program = torch.onnx.export(wrapped(lower, lambda x: x), x, opset_version=14)
    assert program(x)[0].tolist() == [0, -0.25, 0, 0.75, 1.75, 5]
