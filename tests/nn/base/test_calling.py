import pytest

import opweave as torch
from opweave import nn
from opweave.nn.modules.module import register_module_forward_hook


class Scale(nn.Module):
    def forward(self, x, by=2):
        return x * by


def test_forward_hooks_run_in_order_and_may_replace():
    layer = Scale()
    layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda _, args, kw: (args, {"by": 10}), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, kw, out: out + kw["by"], with_kwargs=True)
    first = layer.register_forward_hook(lambda _, args, out: -out, prepend=True)
    assert layer(1) == -10
    first.remove()
    with register_module_forward_hook(lambda _, args, out: 0):
        assert (layer(1), Scale()(1)) == (10, 0)
    assert layer(1) == 30


def test_always_call_hooks_see_failures():
    layer, seen = Scale(), []
    layer.register_forward_hook(lambda *_: seen.append("plain"))
    layer.register_forward_hook(lambda _, args, out: seen.append(out), always_call=True)
    with pytest.raises(TypeError):
        layer(None)
    assert seen == [None]


def test_full_backward_hooks_see_and_replace_gradients():
    layer, seen = Scale(), []

    def hook(_, grad_input, grad_output):
        seen.append((grad_input[0].item(), grad_input[1], grad_output[0].item()))
        return grad_input[0] + 1, None

    layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 5,))
    layer.register_full_backward_hook(hook)
    x = torch.ones(1, requires_grad=True)
    (layer(x, 3).mul_(2) + x).backward()
    assert (seen, x.grad.item()) == ([(30, None, 10)], 32)


def test_backward_hooks_fire_when_only_parameters_need_gradients():
    layer, seen = nn.Linear(1, 1), []
    layer.register_full_backward_hook(lambda _, ins, outs: seen.append((ins, outs[0].item())))
    layer(torch.ones(1)).backward()
    assert (seen, layer.bias.grad.item()) == ([((None,), 1)], 1)


@pytest.mark.parametrize("part", [..., slice(1, None)])
def test_backward_hooks_see_in_place_modules(part):
    layer, seen = nn.ReLU(inplace=True), []
    layer.register_full_backward_hook(lambda _, ins, outs: seen.append(ins[0].tolist()))
    x = torch.tensor([3.0, -1, 2], requires_grad=True)
    hidden = x * 2
    result = layer(hidden if part is ... else hidden[part])
    assert hidden.tolist() == [6, 0, 4]
    (result.sum() + 10 * hidden.sum()).backward()
    assert x.grad.tolist() == [22 if part is ... else 20, 0, 22]
    assert seen == [[11, 0, 11][part if part is not ... else slice(None)]]
    with pytest.raises(RuntimeError, match="leaf"):
        layer(x)


def test_regular_backward_hooks_see_the_last_operation():
    layer, seen = Scale(), []
    layer.register_backward_hook(lambda _, ins, outs: seen.append(ins[0].item()))
    layer(torch.ones(1, requires_grad=True)).backward()
    assert seen == [2]
    with pytest.raises(RuntimeError, match="both"):
        layer.register_full_backward_hook(print)
