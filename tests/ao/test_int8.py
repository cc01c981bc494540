import copy
import io

import pytest

import opweave as torch
from opweave import nn
from opweave.native import host_targets, use_target
from tests.compiler.graphs import assert_same, kernels_of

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
