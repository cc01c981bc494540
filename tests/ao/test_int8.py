import copy
import ctypes
import io
import pickle
from pathlib import Path

import pytest

import opweave as torch
from opweave import nn
from opweave.native import host_targets, use_target
from tests.compiler.graphs import assert_same, kernels_of
from tests.interpreters import run_script

IDS = torch.tensor([[3, 0, 49, 7]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 70), nn.Linear(70, 50, bias=False)
        self.body = nn.Sequential(nn.Linear(70, 33), nn.GELU(), nn.Linear(33, 70))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_the_product_at_odd_sizes(target, rows):
    for columns, depth in [(1, 1), (7, 63), (13, 200), (401, 577)]:
        x, scales = torch.randn(rows, depth), torch.rand(columns) / 100
        weight = torch.randint(-128, 128, (columns, depth), dtype=torch.int8)
        with use_target(target):
            found = torch._weight_int8pack_mm(x, weight, scales)
        expected = x.double() @ weight.double().T * scales
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_an_outlier_coarsens_only_its_block_and_nan_is_kept():
    x, weight = torch.randn(4, 192), torch.randint(-128, 128, (9, 192), dtype=torch.int8)
    x[0, 3], weight[:, :64] = 1e6, 0
    x[1, 70], x[2, 70], x[3] = torch.nan, torch.inf, 0
    found = torch._weight_int8pack_mm(x, weight, torch.ones(9))
    assert (found[0] - x[0] @ weight.float().T).abs().max() < 0.2
    assert found[1].isnan().all()
    assert not found[2].isfinite().any()
    assert not found[3].any()


def test_more_rows_than_the_cache_holds():
    x, weight = torch.randn(301, 4099), torch.randint(-9, 9, (5, 4099), dtype=torch.int8)
    found = torch._weight_int8pack_mm(x, weight, torch.ones(5))
    assert_same(found, x @ weight.float().T, 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_within_half_a_step_and_stay_tied(dtype):
    original = Tied().to(dtype)
    model = copy.deepcopy(original)
    assert torch.quantize(model) is model
    assert model.head.weight_int8 is model.embed.weight_int8
    layer, exact = model.body[0], original.body[0].weight.float()
    scales = layer.weight_scale.float()[:, None]
    assert ((layer.weight_int8 * scales - exact).abs() <= 0.51 * scales).all()
    assert layer.weight_int8.dtype is torch.int8
    found, expected = model(IDS), original(IDS)
    assert found.dtype is dtype
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_it_acts_as_its_rounded_weights_in_every_mode():
    model = torch.quantize(Tied())
    twin = Tied()
    twin.load_state_dict(
        {
            name: model.get_submodule(name[:-7]).weight
            if "weight" in name
            else model.get_parameter(name)
            for name in twin.state_dict()
        }
    )
    assert_same(model(IDS), twin(IDS), 1e-3)
    for each in (model, twin):
        each(IDS).square().mean().backward()
    assert_same(model.body[0].bias.grad, twin.body[0].bias.grad, 1e-3)
    with torch.no_grad():
        assert_same(torch.compile(model, fullgraph=True)(IDS), twin(IDS), 1e-3)
        kernels = kernels_of(lambda ids: model(ids), IDS, tolerance=1e-3)
    assert kernels.count("int8 matmul") == 3
    assert not any(name.startswith(("python", "eager")) for name in kernels)


def test_round_trips():
    model, file = torch.quantize(Tied()), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other = torch.quantize(Tied())
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(IDS), model(IDS))
    assert torch.equal(copy.deepcopy(model)(IDS), model(IDS))
    assert torch.equal(torch.quantize(other)(IDS), model(IDS))


def test_what_is_left_alone():
    class Custom(nn.Linear):
        pass

    model = nn.Sequential(Custom(2, 2), nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2))
    model[2].weight.data.zero_()
    model[2].register_forward_hook(lambda layer, args, result: result + 1)
    torch.quantize(model, skip=["1"])
    assert [type(each).__name__ for each in (model[0], model[1][0], model[2])] == [
        "Custom",
        "Linear",
        "Int8Linear",
    ]
    assert_same(model(torch.ones(2)), model[2].bias + 1)


def test_a_refusal_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'head'"):
        torch.quantize(model, skip=["head"])
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"1\.weight has values that are not finite"):
        torch.quantize(model)
    assert type(model[0]) is nn.Linear


def assign_data(weight):
    weight.data = weight.data.flip(0) * 2


def add_to_data(weight):
    weight.data += torch.linspace(-1, 1, weight.shape[1])


WRITES = {
    "zero": lambda weight: weight.data.zero_(),
    "assign data": assign_data,
    "add to data": add_to_data,
    "row": lambda weight: weight.__setitem__(2, 9.0),
    "rows by index": lambda weight: weight.__setitem__(torch.tensor([4, 0]), -3.0),
    "mask": lambda weight: weight.masked_fill_(weight.sign() > 0, 0),
    "column": lambda weight: weight.t()[1].add_(5),
    "piece": lambda weight: weight.detach().flatten().chunk(4)[1].mul_(-2),
    "itself": lambda weight: weight[1:].copy_(weight[:-1].clone()),
    "out": lambda weight: torch.mul(weight, 3, out=weight),
    "list": lambda weight: torch._foreach_add_([weight], 1.0),
    "init": lambda weight: nn.init.eye_(weight),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_rounded_and_kept(write, mode):
    layer, x = torch.quantize(nn.Linear(7, 5, bias=False)), torch.eye(7)
    earlier, expected, compiled = layer.weight, layer.weight.clone(), torch.compile(layer)
    with mode():
        compiled(x)
        write(layer.weight)
        write(expected)
        step = expected.abs().amax(1) / 127
        for found in layer(x), compiled(x), earlier.t():
            assert ((found - expected.t()).abs() <= 0.52 * step + 1e-6).all()


def test_a_write_leaves_other_rows_and_reaches_a_tied_layer():
    model = torch.quantize(Tied())
    before = model.head.weight.clone()
    model.embed.weight[:, 3] = before[:, 3]
    model.embed.weight[7] = before[7] = 0
    assert torch.equal(model.head.weight, before)
    assert model.head.weight.data_ptr() == model.embed.weight.data_ptr()
    assert model.head.weight.data_ptr() != model.body[0].weight.data_ptr()
    model.embed.weight.data = torch.ones(60, 70)
    assert model(IDS).shape == (1, 4, 60)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.div_(0),
        lambda weight: weight.numpy().fill(1),
        lambda weight: weight.t_(),
        lambda weight: weight.requires_grad_(),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: weight.view(torch.int32).zero_(),
        lambda weight: ctypes.memset(weight.data_ptr(), 0, 4),
        lambda weight: setattr(weight[0], "data", torch.ones(3)),
    ],
)
def test_a_write_that_cannot_be_kept_is_refused(write):
    layer = torch.quantize(nn.Linear(3, 2))
    before = layer.weight.tolist()
    with pytest.raises((RuntimeError, ValueError, ctypes.ArgumentError)):
        write(layer.weight)
    assert layer.weight.tolist() == before


def test_the_weight_reads_as_a_tensor_of_floats():
    weight = torch.quantize(nn.Linear(3, 2)).weight
    floats = weight.clone()
    assert type(floats) is torch.Tensor and repr(weight) == repr(floats)
    for twin in (
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        torch.tensor(weight.numpy()),
    ):
        assert type(twin) is torch.Tensor and torch.equal(twin, floats)
    assert float(weight[1, 2]) == floats[1, 2].item()


def test_assigning_a_weight_ties_it_or_makes_the_layer_float():
    first, second = (torch.quantize(nn.Linear(3, 2)) for _ in range(2))
    second.weight = first.weight
    assert second.weight_int8 is first.weight_int8
    second.weight = learning = nn.Parameter(torch.ones(2, 3))
    assert type(second) is nn.Linear and list(second.state_dict()) == ["weight", "bias"]
    second(torch.ones(3)).sum().backward()
    assert learning.grad.tolist() == [[1] * 3] * 2


def test_states_of_float_and_quantized_models_never_pass_each_other_by():
    exact, small = Tied(), torch.quantize(Tied())
    with pytest.raises(RuntimeError, match=r"size mismatch for embed\.weight"):
        exact.load_state_dict(small.state_dict(), strict=False)
    small.load_state_dict(exact.state_dict())
    assert torch.equal(small(IDS), torch.quantize(exact)(IDS))
    released = {key: each for key, each in small.state_dict().items() if each.numel()}
    assert not any(small.load_state_dict(released))


@pytest.mark.parametrize("name", ["opweave_0.1_int8.pt", "opweave_int8.pt"])
def test_saved_states_still_load(name):
    saved = torch.load(Path(__file__).with_name("files") / name)
    model = torch.quantize(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)))
    model.load_state_dict(saved["state"])
    assert_same(model(torch.arange(5)), saved["output"], 1e-4)


def test_a_float_weight_put_into_a_quantized_state_wins():
    exact, small = Tied(), torch.quantize(Tied())
    small.load_state_dict(small.state_dict() | exact.state_dict())
    assert torch.equal(small(IDS), torch.quantize(exact)(IDS))


def test_an_average_of_quantized_states_is_refused():
    model = torch.quantize(Tied())
    with pytest.raises(RuntimeError, match=r"embed\.weight_int8 is torch\.float32"):
        model.load_state_dict({key: (x + x) / 2 for key, x in model.state_dict().items()})


@pytest.mark.parametrize("keep", [lambda weight: weight.data, torch.detach, lambda x: x.t().t()])
def test_a_view_keeps_its_values_when_the_weight_gets_other_data(keep):
    layer = torch.quantize(nn.Linear(3, 2))
    before, kept = layer.weight.clone(), keep(layer.weight)
    layer.weight.data = torch.zeros(2, 3)
    assert not layer.weight.any() and torch.equal(kept, before)
    layer.weight.data = kept
    assert torch.equal(layer.weight, before)
    assert layer.weight.data_ptr() == kept.data_ptr()


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.bfloat16().float(),
        lambda model: model.double(),
        lambda model: model.type(torch.float64),
        lambda model: model.type(torch.FloatTensor),
        lambda model: model.share_memory(),
    ],
)
def test_a_converted_model_is_still_int8_and_tied(convert):
    model = torch.quantize(Tied())
    compiled, earlier = torch.compile(model), model.head.weight.data
    expected, values = compiled(IDS), earlier.clone()
    convert(model)
    assert (compiled(IDS) - expected).norm() < 0.02 * expected.norm()
    assert model.head.weight_int8.dtype is torch.int8
    assert torch.equal(earlier, values)
    model.embed.weight[2] = 100.0
    assert_same(model.head.weight[2].float(), torch.full((70,), 100.0), 1e-3)


def test_a_model_built_on_the_meta_device_gets_memory():
    with torch.device("meta"):
        empty = torch.quantize(Tied())
    model = torch.quantize(Tied())
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(empty(IDS), model(IDS))


def test_a_functional_call_takes_a_quantized_state_and_refuses_float_weights():
    model, other = torch.quantize(Tied()), torch.quantize(Tied())
    found = torch.func.functional_call(model, other.state_dict(), IDS, tie_weights=False)
    assert torch.equal(found, other(IDS))
    with pytest.raises(RuntimeError, match=r"Int8Embedding computes 'embed\.weight'"):
        torch.func.functional_call(model, dict(Tied().named_parameters()), IDS)


def test_a_conv1d_of_transformers_is_still_one():
    run_script("""
        import copy, pickle
        import opweave

        opweave.as_torch()
        import torch
        from transformers.pytorch_utils import Conv1D

        layer, x = Conv1D(3, 4), torch.randn(2, 4)
        exact = layer(x)
        torch.quantize(layer)
        for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert isinstance(each, Conv1D) and each.weight_int8.shape == (3, 4)
            assert (each(x) - exact).norm() < 0.05 * exact.norm()
        assert torch.allclose(torch.compile(layer, fullgraph=True)(x), layer(x), atol=1e-4)
    """)


def test_symbolic_tracing_keeps_quantized_layers_whole():
    model = torch.quantize(Tied())
    assert torch.equal(torch.fx.symbolic_trace(model)(IDS), model(IDS))
