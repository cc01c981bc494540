from math import inf, nan

import pytest

import opweave as torch
from opweave.compiler import backend, constants, hoisting
from opweave.compiler.ir import buffer_of
from tests.compiler.graphs import Lambda, Model, compiled, kernels_of
from tests.compiler.test_overwriting import assert_identical


@pytest.fixture
def planned(monkeypatch):
    functions, plan = [], backend.Program
    monkeypatch.setattr(backend, "Program", lambda each: functions.append(each) or plan(each))
    return functions


def kept_bytes(function):
    buffers = {buffer_of(each) for item in function.body for each in item.reads}
    return sum(each.nbytes for each in buffers if each.is_steady or each.constant is not None)


def test_a_stage_is_freed_once_it_has_been_read(monkeypatch):
    made, held, fold = [], [], constants._fold

    def counting(call, result):
        made.append(result.buffer)
        held.append(sum(each.constant is not None for each in made))
        return fold(call, result)

    def masked(x):
        mask = torch.zeros(20, 20)
        for row in range(20):
            mask[row, row:] = row
        return x * mask

    monkeypatch.setattr(constants, "_fold", counting)
    assert kernels_of(masked, torch.randn(20)) == ["mul"]
    assert len(made) > 20
    assert max(held) <= 3


def test_stages_that_calls_read_are_folded_only_up_to_a_limit(monkeypatch, planned):
    def masked(x):
        mask = torch.zeros(32, 32)
        for row in range(32):
            mask[row] = row
            x = x.tanh() + mask[row // 2]
        return x

    monkeypatch.setattr(constants, "_MOST_HELD_BYTES", 4 * 4096)
    kernels_of(masked, torch.randn(32))
    assert kept_bytes(planned[0]) < 7 * 4096


def test_stages_of_a_weight_are_kept_only_up_to_a_limit(monkeypatch, planned):
    def decaying(x, layer):
        weight = layer.weight
        for _ in range(40):
            weight = weight * 0.9
            x = x.tanh() + weight
        return x

    monkeypatch.setattr(hoisting, "_SPARE_BYTES", 0)
    Model(Lambda(decaying, torch.nn.Linear(32, 32))).kernels(torch.randn(32, 32))
    assert 0 < kept_bytes(planned[0]) <= 8 * 4096


@pytest.mark.parametrize(
    "step",
    [
        lambda x, n: x + n,
        lambda x, n: x * n,
        lambda x, n: x.copysign(n),
        lambda x, n: x.add(x, alpha=n),
        lambda x, n: x + torch.full((1,), n),
        lambda x, n: x * (torch.zeros(1) * n),
        lambda x, n: x * x + n * x,
        lambda x, n: x * n / n,
        lambda x, n: x.clamp(min=n),
    ],
)
def test_merging_folding_and_fusing_keep_special_values(step):
    numbers = [0.0, -0.0, 0, 1, inf, -inf, nan, -nan, 1e30, -1e30]

    def function(x):
        return torch.stack([step(x, each) for each in numbers])

    x = torch.tensor(numbers)
    assert_identical([compiled(function, x)(x)], [function(x)])
