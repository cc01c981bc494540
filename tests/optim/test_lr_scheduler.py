import pickle

import pytest

import opweave as torch
from opweave.optim import SGD, Adam
from opweave.optim import lr_scheduler as schedules
from opweave.optim.swa_utils import SWALR


def warm_then_decay(optimizer):
    parts = [schedules.LinearLR(optimizer, 0.5, 1, 2), schedules.ExponentialLR(optimizer, 0.5)]
    return schedules.SequentialLR(optimizer, parts, [2])


def chained(optimizer):
    parts = [schedules.ConstantLR(optimizer, 0.5, 2), schedules.StepLR(optimizer, 3)]
    return schedules.ChainedScheduler(parts)


SCHEDULES = [
    (lambda o: schedules.LambdaLR(o, lambda epoch: epoch + 1), [1, 2, 3, 4, 5, 6]),
    (lambda o: schedules.MultiplicativeLR(o, lambda epoch: epoch), [1, 1, 2, 6, 24, 120]),
    (lambda o: schedules.StepLR(o, 2), [1, 1, 0.1, 0.1, 0.01, 0.01]),
    (lambda o: schedules.MultiStepLR(o, [1, 4, 4]), [1, 0.1, 0.1, 0.1, 0.001, 0.001]),
    (lambda o: schedules.ConstantLR(o, 0.5, 4), [0.5, 0.5, 0.5, 0.5, 1, 1]),
    (lambda o: schedules.LinearLR(o, 1, 0, 4), [1, 0.75, 0.5, 0.25, 0, 0]),
    (lambda o: schedules.ExponentialLR(o, 2), [1, 2, 4, 8, 16, 32]),
    (lambda o: schedules.PolynomialLR(o, 4, 2), [1, 9 / 16, 1 / 4, 1 / 16, 0, 0]),
    (lambda o: schedules.CosineAnnealingLR(o, 3), [1, 0.75, 0.25, 0, 0.25, 0.75]),
    (lambda o: schedules.CosineAnnealingWarmRestarts(o, 1, 3), [1, 1, 0.75, 0.25, 1, 0.969846]),
    (lambda o: schedules.CyclicLR(o, 1, 3, 1, 2, "triangular2"), [1, 3, 2, 1, 2, 1.5]),
    (
        lambda o: schedules.OneCycleLR(o, 8, 6, pct_start=0.5, div_factor=2, final_div_factor=1),
        [4, 6, 8, 7, 5, 4],
    ),
    (lambda o: SWALR(o, 0.2, 4, "linear"), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
    (warm_then_decay, [0.5, 0.75, 1, 0.5, 0.25, 0.125]),
    (chained, [0.5, 0.5, 1, 0.1, 0.1, 0.1]),
]


def sgd(lr=1.0):
    return SGD([torch.ones(1)], lr, momentum=0.9)


def rates(scheduler, count):
    found = []
    for _ in range(count):
        found.append(float(scheduler.optimizer.param_groups[0]["lr"]))
        assert scheduler.get_last_lr() == found[-1:]
        scheduler.optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(("make", "expected"), SCHEDULES)
def test_rates_with_a_checkpoint_halfway(make, expected):
    first, second = make(sgd()), make(sgd())
    found = rates(first, 3)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert found + rates(second, 3) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("make", "expected"), SCHEDULES)
def test_a_tensor_rate_is_changed_in_place(make, expected):
    rate = torch.tensor(1.0, dtype=torch.float64)
    scheduler = make(sgd(rate))
    assert rates(scheduler, 6) == pytest.approx(expected, abs=1e-6)
    assert scheduler.optimizer.param_groups[0]["lr"] is rate


def test_one_cycle_moves_the_first_beta_and_has_an_end():
    optimizer = Adam([torch.ones(1)])
    scheduler = schedules.OneCycleLR(optimizer, 1, 4, pct_start=0.5)
    assert optimizer.param_groups[0]["betas"] == pytest.approx((0.95, 0.999))
    rates(scheduler, 1)
    assert optimizer.param_groups[0]["betas"] == pytest.approx((0.85, 0.999))
    with pytest.raises(ValueError, match="cycle of 4"):
        rates(scheduler, 4)


def test_plateau_waits_cools_down_and_stops_at_its_floor():
    scheduler = schedules.ReduceLROnPlateau(sgd(), patience=1, cooldown=1, min_lr=0.05)
    found = []
    for metric in [3, 2, 2, 2, 2, 2, 2]:
        scheduler.step(metric)
        found += scheduler.get_last_lr()
    assert found == [1, 1, 1, 0.1, 0.1, 0.1, 0.05]


def test_misuse_is_reported():
    with pytest.warns(UserWarning, match="before `optimizer"):
        schedules.StepLR(sgd(), 1).step()
    with pytest.raises(KeyError, match="initial_lr"):
        schedules.StepLR(sgd(), 1, last_epoch=3)
    with pytest.raises(TypeError, match="not an Optimizer"):
        schedules.StepLR([], 1)
    with pytest.raises(ValueError, match="another optimizer"):
        schedules.SequentialLR(sgd(), [schedules.StepLR(sgd(), 1)], [])
