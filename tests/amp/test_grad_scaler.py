import pytest

import opweave as torch


def iterate(scaler, optimizer, slope):
    (param,) = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    scaler.scale(param * slope).backward()
    scaler.step(optimizer)
    scaler.update()
    return param.item(), scaler.get_scale()


def sgd():
    return torch.optim.SGD([torch.zeros((), requires_grad=True)], lr=1)


def test_the_scale_grows_and_an_overflow_skips_the_step():
    scaler, optimizer = torch.amp.GradScaler("cpu", 4, growth_interval=2), sgd()
    found = [iterate(scaler, optimizer, slope) for slope in (1, 1, 1e38, 1)]
    assert found == [(-1, 4), (-2, 8), (-2, 4), (-3, 4)]
    resumed = torch.cpu.amp.GradScaler()
    resumed.load_state_dict(scaler.state_dict())
    assert iterate(resumed, optimizer, 1) == (-4, 8)


def test_gradients_are_unscaled_only_once():
    scaler, optimizer = torch.amp.GradScaler("cpu"), sgd()
    (param,) = optimizer.param_groups[0]["params"]
    scaler.scale(param).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="were unscaled"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert param.item() == -1
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)


def test_a_scaler_for_a_gpu_passes_everything_through():
    with pytest.warns(UserWarning, match="disabled"):
        scaler = torch.cuda.amp.GradScaler()
    assert (iterate(scaler, sgd(), 3), scaler.state_dict()) == ((-3, 1), {})
