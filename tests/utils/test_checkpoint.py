import weakref

import pytest

import opweave as torch
from opweave.utils.checkpoint import (
    CheckpointError,
    checkpoint,
    checkpoint_sequential,
    set_checkpoint_early_stop,
)


def test_same_gradients_and_random_stream_with_activations_freed():
    watched = []

    def block(x):
        hidden = torch.dropout(x * 2, 0.5, True)
        watched.append(weakref.ref(hidden))
        return hidden.sin() * x

    def run(call):
        torch.manual_seed(0)
        x = torch.linspace(0, 1, 20, requires_grad=True)
        y = call(block, x)
        alive = watched[-1]() is not None
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return alive, torch.cat([first, *torch.autograd.grad(first.sum(), x), torch.rand(1)])

    (kept, expected), (alive, found) = run(lambda f, x: f(x)), run(checkpoint)
    assert kept and not alive and torch.allclose(found, expected)


def test_sequential_and_nested():
    x = torch.tensor(0.5, requires_grad=True)
    steps = [torch.sin, lambda v: checkpoint(torch.exp, v), torch.sin, torch.cos]
    expected = torch.autograd.grad(x.sin().exp().sin().cos(), x)[0]
    assert torch.allclose(torch.autograd.grad(checkpoint_sequential(steps, 2, x), x)[0], expected)


def test_a_function_that_changes_is_reported():
    steps = iter([torch.sin, lambda v: v.sin().sin()])
    with pytest.raises(CheckpointError):
        checkpoint(lambda v: next(steps)(v), torch.ones(1, requires_grad=True)).backward()


@pytest.mark.parametrize(
    ("options", "forced", "runs"),
    [
        ({"use_reentrant": False}, None, 1),
        ({"use_reentrant": False, "early_stop": False}, None, 2),
        ({"use_reentrant": False}, False, 2),
        ({"use_reentrant": False, "early_stop": False}, True, 1),
        ({"use_reentrant": True}, None, 2),
    ],
)
def test_recomputation_stops_after_the_last_tensor_that_is_needed(options, forced, runs):
    x, ends = torch.ones(2, requires_grad=True), []

    def block(x):
        y = x.exp().sin()
        ends.append(1)
        return y

    with set_checkpoint_early_stop(forced):
        y = checkpoint(block, x, **options)
    y.sum().backward()
    assert len(ends) == runs
    torch.testing.assert_close(x.grad, x.exp().cos() * x.exp())
