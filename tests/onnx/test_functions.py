import numpy as np
import onnx
import pytest

import opweave as torch
from opweave.onnx.errors import OnnxExporterError
from opweave.testing import assert_close


def function_with(symbolic, forward=torch.zeros_like):
    members = {"forward": lambda ctx, x, *rest: forward(x), "symbolic": symbolic}
    return type(
        "Fused", (torch.autograd.Function,), {k: staticmethod(v) for k, v in members.items()}
    )


def export(function, **options):
    return torch.onnx.export(function, torch.ones(2, 3), dynamic_axes={"x": {0: "n"}}, **options)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("forward", [torch.zeros_like, lambda x: torch.from_numpy(x.numpy())])
def test_symbolic_replaces_forward(dynamo, forward):
    def symbolic(g, x, slope, shift):
        offset = g.op("Constant", value_t=torch.tensor(shift))
        return g.op("Add", g.op("LeakyRelu", x, alpha_f=slope), offset)

    fused = function_with(symbolic, forward)
    program = export(lambda x: x + fused.apply(x, 0.5, [1.0, 2.0, 3.0]), dynamo=dynamo)
    x = torch.randn(5, 3)
    assert_close(program(x)[0], x + torch.where(x > 0, x, x / 2) + torch.tensor([1.0, 2, 3]))


def test_results_have_the_dtypes_and_sizes_that_onnx_gives_them():
    def symbolic(g, x):
        return *g.op("TopK", x, torch.tensor([2]), outputs=2), g.op("NonZero", x)

    fused = function_with(symbolic, lambda x: (x[:, :2], x[:, :2], torch.zeros(2, 7)))
    x = torch.tensor([[0.0, 2, 1], [4, 0, 0], [0, 0, 5]])
    values, places, filled = export(lambda x: fused.apply(x))(x)
    assert_close(values, x.topk(2).values)
    assert places.dtype is torch.int64 and filled.tolist() == np.array(x.numpy().nonzero()).tolist()


def test_an_operator_of_another_domain_takes_its_sizes_from_forward():
    fused = function_with(lambda g, x: g.op("com.microsoft::Gelu", x).setType(x.type()))
    unknown = function_with(lambda g, x: g.op("com.microsoft::Gelu", x), lambda x: x[:1])
    program, x = export(lambda x: fused.apply(x) + 1), torch.randn(4, 3)
    onnx.checker.check_model(program.model_proto)
    assert_close(program(x)[0], torch.nn.functional.gelu(x) + 1)
    with pytest.raises(OnnxExporterError, match="its forward's sizes"):
        export(lambda x: unknown.apply(x))(x)


@pytest.mark.parametrize(
    ("symbolic", "error"),
    [
        (lambda g, x: g.op("Missing", x), NotImplementedError),
        (lambda g, x: g.op("Relu", x, x), NotImplementedError),
        (lambda g, x: g.op("LeakyRelu", x, alpha=1), ValueError),
    ],
)
def test_a_bad_node_is_refused(symbolic, error):
    with pytest.raises(error):
        export(lambda x: function_with(symbolic).apply(x))


def imports_a_helper(g, x):
    from opweave.onnx.symbolic_opset9 import softmax

    return softmax(g, x, 0)


@pytest.mark.parametrize(
    "symbolic", [imports_a_helper, lambda g, x: torch.onnx.symbolic_helper._get_tensor_rank(x)]
)
def test_forward_is_traced_where_symbolic_needs_torchscript(symbolic):
    function = function_with(symbolic, lambda x: x * 2)
    assert export(lambda x: function.apply(x))(torch.ones(1, 3))[0].tolist() == [[2, 2, 2]]
    with pytest.raises(NotImplementedError, match="needs more than"):
        export(lambda x: function.apply(x), dynamo=False)


def test_a_function_in_a_branch_is_traced():
    function = function_with(lambda g, x: g.op("Neg", x), torch.neg)
    program = export(lambda x: torch.cond(x.sum() > 0, function.apply, torch.exp, (x,)))
    assert program(torch.ones(1, 3))[0].tolist() == [[-1, -1, -1]]
