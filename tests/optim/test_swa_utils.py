import pytest

import opweave as torch
from opweave import nn
from opweave.optim import swa_utils


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 3), ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}, 3.75)],
)
def test_averages(options, expected):
    model = nn.Linear(1, 1, bias=False)
    averaged = swa_utils.AveragedModel(model, **options)
    for weight in (1, 2, 6):
        nn.init.constant_(model.weight, weight)
        averaged.update_parameters(model)
    assert averaged(torch.ones(1)).item() == expected


def test_update_bn_weighs_batches_equally_and_restores_the_model():
    model = nn.BatchNorm1d(1).eval()
    swa_utils.update_bn([(torch.full((2, 1), value), None) for value in (1.0, 5.0)], model)
    assert (model.running_mean.item(), model.momentum, model.training) == (3, 0.1, False)
