import inspect
import io
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import opweave as torch
from opweave import nn
from opweave.export import Dim
from opweave.onnx import errors, files, registry
from opweave.testing import assert_close


def node_types(program):
    return [node.op_type for node in program.model.graph]


def run(path, *arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def names(values):
    return [each.name for each in values]


@pytest.fixture
def own_registry(monkeypatch):
    copy = {name: list(entries) for name, entries in registry.lowerings.items()}
    monkeypatch.setattr(registry, "lowerings", copy)


@pytest.mark.parametrize("opset", registry.OPSETS)
def test_an_encoder_layer_holds_at_other_shapes(opset):
    layer, file = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"), io.BytesIO()
    axes = {"src": {0: "length", 1: "batch"}}
    program = torch.onnx.export(
        layer, torch.randn(3, 1, 8), file, opset_version=opset, dynamic_axes=axes
    )
    assert layer.training
    model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    for name, since in (("LayerNormalization", 17), ("Gelu", 20), ("Attention", 23)):
        assert (name in node_types(program)) == (opset >= since)
    for shape in ((1, 1, 8), (6, 4, 8)):
        x = torch.randn(shape)
        assert_close(program(x)[0], layer.eval()(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64, bias=False)
        self.head.weight, self.unused = self.embed.weight, nn.Linear(2, 2)

    def forward(self, tokens, *, scale=1):
        tokens.float().sin()
        offsets = (torch.arange(32) * scale).cos()
        return {"logits": self.head(self.embed(tokens) + offsets), "nothing": None}


def test_graphs_are_clean_and_named_after_modules():
    model, tokens = Tied(), torch.tensor([[1, 2]])
    program = torch.onnx.export(model, (tokens,), kwargs={"scale": 2}, verify=True)
    graph = program.model.graph
    assert names(graph)[2:] == ["embed/Gather", "Add", "head/Transpose", "head/MatMul"]
    assert [x for x in graph.initializers if "constant" not in x] == ["embed.weight"]
    assert (names(graph.inputs), names(graph.outputs)) == (["tokens"], ["logits"])
    with pytest.raises(RuntimeError, match="exported as 2"):
        program(tokens, scale=3)


def test_weights_can_stay_unfolded_or_become_inputs():
    layer, x = nn.Linear(3, 2), torch.ones(1, 1, 3)
    assert node_types(torch.onnx.export(layer, x)) == ["MatMul", "Add"]
    assert "Transpose" in node_types(torch.onnx.export(layer, x, do_constant_folding=False))
    graph = torch.onnx.export(layer, x, export_params=False).model.graph
    assert names(graph.inputs) == ["input", "weight", "bias"] and not graph.initializers


def test_external_data_is_used_when_asked_or_needed(tmp_path, monkeypatch):
    layer, x, path = nn.Linear(100, 70), torch.randn(1, 2, 100), str(tmp_path / "a.onnx")
    program = torch.onnx.export(layer, x, path, dynamo=False)
    assert [each.name for each in tmp_path.iterdir()] == ["a.onnx"]
    monkeypatch.setattr(files, "LARGEST_INLINE", 1000)
    program.save(path)
    assert (tmp_path / "a.onnx.data").stat().st_size == 100 * 70 * 4
    np.testing.assert_allclose(run(path, x.numpy())[0], layer(x).detach(), atol=1e-5)
    with pytest.raises(errors.OnnxExporterError, match="need a path"):
        program.save(io.BytesIO())


def test_a_failed_write_keeps_the_old_files(tmp_path, monkeypatch):
    torch.onnx.export(nn.Linear(30, 30), torch.ones(1, 30), tmp_path / "a.onnx")
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    monkeypatch.setattr(files, "serialized", lambda model: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.onnx.export(nn.Linear(30, 30), torch.ones(1, 30), tmp_path / "a.onnx")
    assert len(before) == 2 and before == {each: each.read_bytes() for each in tmp_path.iterdir()}


def test_every_unsupported_call_is_listed_with_its_line():
    def function(x):
        return torch.linalg.matrix_exp(x).long() & 3

    line = inspect.getsourcelines(function)[1] + 1
    with pytest.raises(errors.UnsupportedOperatorError) as caught:
        torch.onnx.export(function, torch.eye(2), opset_version=14)
    assert f"linalg_matrix_exp.default at {__file__}:{line}" in str(caught.value)
    assert f"{__file__}:{line}: it needs opset 18" in str(caught.value)


def test_axes_without_names_are_merged_where_an_operator_needs_that():
    args = torch.ones(3), torch.ones(3)
    program = torch.onnx.export(lambda x, y: x + y, args, dynamic_axes={"x": [0], "y": [0]})
    assert program.model.graph.inputs[0].shape == program.model.graph.inputs[1].shape
    program = torch.onnx.export(
        lambda x, y: x + y, args, dynamic_axes={"x": {0: "m"}, "y": {0: "n"}}
    )
    for m, n in ((2, 2), (1, 4), (4, 1)):
        assert program(torch.ones(m), torch.ones(n))[0].tolist() == [2] * max(m, n)


def test_the_branches_of_a_file_share_its_weights():
    layer = nn.Linear(64, 64)

    def function(x):
        return layer(x).sin() if x.shape[1] > 4 else layer(x * 2)

    program = torch.onnx.export(
        function, torch.ones(1, 2, 64), dynamic_axes={"x": [1]}, verify=True
    )
    assert "If" in node_types(program) and files.stored_bytes(program.model) < 1.1 * 64 * 65 * 4
    assert any(shapes[0][1] > 4 for shapes, _ in program.verification)


def test_a_registered_lowering_is_used_and_verified(own_registry, tmp_path):
    @torch.library.custom_op("onnx_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def function(x):
        return twice(x.sin()).cos()

    twice.register_fake(torch.empty_like)
    register = torch.onnx.register_lowering(torch.ops.onnx_tests.twice, since=15)
    register(lambda graph, x: x + x)
    assert node_types(torch.onnx.export(function, torch.ones(2), verify=True)) == [
        "Sin",
        "Add",
        "Cos",
    ]
    with pytest.raises(errors.UnsupportedOperatorError, match="needs opset 15"):
        torch.onnx.export(function, torch.ones(2), opset_version=14)
    register(lambda graph, x: x * x.shape[0])  # right only for the example
    with pytest.raises(errors.VerificationError, match=r"\(1,\).*first node to diverge is Mul"):
        torch.onnx.export(
            function, torch.ones(2), tmp_path / "a", dynamic_axes={"x": [0]}, verify=True
        )
    assert not list(tmp_path.iterdir())


def test_an_exported_program_keeps_its_dynamic_shapes():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Softmax(1)).eval()
    shapes = ({0: Dim("batch"), 2: Dim("length", min=3)},)
    exported = torch.export.export(model, (torch.randn(2, 2, 5),), dynamic_shapes=shapes)
    program, x = torch.onnx.export(exported, verify=True), torch.randn(3, 2, 9)
    assert_close(program(x)[0], model(x))
    assert str(program.model.graph.outputs[0].shape) == "[batch,4,length - 2]"


def test_inputs_constants_and_repeats_can_be_outputs():
    def function(x):
        return x, (y := x + 1), y, torch.ones(1), x.shape[0], torch.onnx.is_in_onnx_export()

    program = torch.onnx.export(function, torch.zeros(2), dynamic_axes={"x": [0]})
    results = [each.tolist() for each in program(torch.zeros(1))]
    assert results == [[0], [1], [1], [1], 1, True] and not torch.onnx.is_in_onnx_export()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"opset_version": 13}, ValueError),
        ({"input_names": ["a", "b"]}, ValueError),
        ({"input_names": ["a"], "output_names": ["a"]}, ValueError),
        ({"dynamic_axes": {"other": [0]}}, ValueError),
        ({"report": True}, NotImplementedError),
        ({"colour": True}, TypeError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error):
        torch.onnx.export(nn.ReLU(), torch.ones(1), **options)


def test_the_extra_loads_late_and_is_named_when_missing():
    code = (
        "import sys, opweave; assert 'opweave.onnx' not in sys.modules\n"
        "opweave.onnx; assert not {'onnx', 'onnx_ir', 'onnxruntime'} & set(sys.modules)\n"
        "sys.modules['onnx_ir'] = None; opweave.onnx.export(abs, opweave.ones(1))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("pip install onnx onnx-ir onnxruntime\n")


def test_what_a_models_own_train_does_is_undone():
    class Merging(torch.nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    model = torch.nn.Sequential(Merging(1, 1, bias=False), torch.nn.Dropout().eval())
    torch.nn.init.zeros_(model[0].weight)
    assert torch.onnx.export(model, torch.ones(1))(torch.ones(1))[0].item() == 1
    assert model[0].weight.item() == 0 and [each.training for each in model] == [True, False]
