import copy
import pickle

import pytest

import opweave as torch
from opweave import nn, optim


def parameter():
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    return param


def test_groups_have_their_own_options_and_number_their_parameters():
    a, b, c = parameter(), parameter(), parameter()
    optimizer = optim.SGD([{"params": [("a", a), ("b", b)], "lr": 0.5}], lr=0.25)
    optimizer.add_param_group({"params": [("c", c)]})
    b.grad = None
    optimizer.step()
    assert [each[0].item() for each in (a, b, c)] == [0.5, 1, 0.75]
    groups = optimizer.state_dict()["param_groups"]
    assert [(g["params"], g["param_names"]) for g in groups] == [([0, 1], ["a", "b"]), ([2], ["c"])]


def test_bad_parameters_and_checkpoints_are_refused():
    param = parameter()
    for error, params in [
        (TypeError, param),
        (TypeError, [1.0]),
        (TypeError, [{"params": {param}}]),
        (ValueError, []),
        (ValueError, [param * 2]),
        (ValueError, [{"params": param}, {"params": param}]),
    ]:
        with pytest.raises(error):
            optim.SGD(params)
    with pytest.raises(ValueError, match=r"sizes \[2\].*\[1\]"):
        optim.SGD([param]).load_state_dict(optim.SGD([param, parameter()]).state_dict())


def test_zero_grad_drops_or_clears():
    param = parameter()
    optimizer = optim.SGD([param])
    optimizer.zero_grad(set_to_none=False)
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad()
    assert param.grad is None


def test_step_hooks_run_once_even_through_a_subclass():
    class Derived(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optim.SGD([parameter()])
    optimizer, calls = Derived([parameter()]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7})):
        assert optimizer.step() == 7
    assert optimizer.step() is None
    assert calls == ["after", "after"]


def test_checkpoint_hooks_may_replace_the_state():
    optimizer, seen = optim.SGD([parameter()]), []
    optimizer.register_state_dict_post_hook(lambda _, state: {"outer": state})
    optimizer.register_state_dict_post_hook(lambda _, state: seen.extend(state), prepend=True)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["outer"])
    optimizer.register_load_state_dict_post_hook(seen.append)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["state", "param_groups", optimizer]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_state_with_its_own_parameters(clone):
    optimizer = optim.Adam([parameter()])
    optimizer.step()
    twin = clone(optimizer)
    (param,) = twin.param_groups[0]["params"]
    param.grad = torch.ones(2)
    twin.step()
    assert [
        state["step"].item() for each in (twin, optimizer) for state in each.state.values()
    ] == [2, 1]
