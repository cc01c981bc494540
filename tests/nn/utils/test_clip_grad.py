import math

import pytest

import opweave as torch
from opweave.nn import Parameter, utils


def with_grads(*values):
    params = [Parameter(torch.zeros(1)) for _ in range(len(values) + 1)]
    for param, value in zip(params, values, strict=False):
        param.grad = torch.tensor([value])
    return params


@pytest.mark.parametrize(("order", "norm"), [(2, 5), (1, 7), (math.inf, 4)])
@pytest.mark.parametrize("limit", [1, 10])
def test_clipping_by_norm(order, norm, limit):
    params = with_grads(3.0, -4.0)
    assert utils.clip_grad_norm_(iter(params), limit, order) == norm
    assert params[1].grad.item() == pytest.approx(-4 * min(1, limit / norm))


def test_a_nonfinite_norm_can_be_an_error():
    params = with_grads(3.0, math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        utils.clip_grad_norm_(params, 1, error_if_nonfinite=True)
    assert params[0].grad == 3


def test_clipping_by_value():
    params = with_grads(3.0, -4.0, 1.0)
    utils.clip_grad_value_(params, 2)
    assert [each.grad.item() for each in params[:3]] == [2, -2, 1]
