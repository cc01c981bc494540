import gc
import weakref

import pytest

import opweave as torch
from opweave.autograd import grad


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def test_gradients_accumulate_and_are_not_shared():
    x, y = leaf(1, 2), leaf(3, 4)
    for _ in range(2):
        (x + y).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [2, 2]


def test_a_long_chain_needs_no_recursion():
    x = y = leaf(1)
    for _ in range(20_000):
        y = y + x
    y.backward()
    assert x.grad.item() == 20_001


def test_third_derivative():
    x = leaf(2)
    y = x * x * x * x
    for _ in range(3):
        (y,) = grad(y, x, create_graph=True)
    assert y.item() == 48


def test_grad_reaches_inner_tensors_and_leaves_grad_alone():
    x, unused = leaf(3), leaf(1)
    inner = x * 2
    y = inner * inner
    assert [each.item() for each in grad(y, [inner, x], retain_graph=True)] == [12, 24]
    assert x.grad is None and grad(y, unused, allow_unused=True) == (None,)
    with pytest.raises(RuntimeError, match="not have been used"):
        grad(y, unused)


def test_backward_inputs_limits_accumulation():
    x, y = leaf(2), leaf(5)
    (x * y).backward(inputs=[x])
    assert (x.grad.item(), y.grad) == (5, None)


def test_saved_tensors_are_freed_by_backward_without_the_collector():
    gc.disable()
    try:
        inner = leaf(1, 2) * 2
        watched, loss = weakref.ref(inner), (inner * inner).exp().sum()
        del inner
        assert watched() is not None
        loss.backward()
        assert watched() is None
        result = leaf(1).exp()
        node = weakref.ref(result.grad_fn)
        del result
        assert node() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_changed_saved_tensor_is_noticed():
    y = leaf(1).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_hooks_run_in_order_and_can_be_removed():
    x, seen = leaf(1), []
    y = x * 3
    y.retain_grad()
    y.register_hook(lambda g: g * 10)
    y.register_hook(lambda g: g * 1000).remove()
    y.grad_fn.register_hook(lambda inputs, outputs: seen.append(inputs[0].item()))
    x.register_hook(lambda g: g + 1)
    x.register_post_accumulate_grad_hook(lambda same: seen.append(same.grad.item()))
    y.backward()
    assert (y.grad.item(), seen) == (10, [30, 31])


def test_out_variants_refuse_to_record():
    with pytest.raises(RuntimeError, match="out="):
        torch.neg(leaf(1), out=torch.empty(1, dtype=torch.float64))


def test_anomaly_detection_names_the_forward_line():
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan") as caught:
        (leaf(0).sqrt() * 0).backward()
    assert "leaf(0).sqrt()" in caught.value.__notes__[0] and not torch.is_anomaly_enabled()


def test_saved_tensor_hooks_keep_what_they_choose():
    x = leaf(3)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.tolist, lambda v: leaf(*v).detach()):
        y = x * x * x
    (first,) = grad(y, x, create_graph=True)
    assert (first.item(), grad(first, x)[0].item()) == (27, 18)


def test_a_gradient_is_copied_only_if_something_else_can_see_it():
    def gradient_at(keep):
        kept, places = [], []

        class Doubling(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)

            @staticmethod
            def backward(ctx, grad):
                result = grad * 2
                places.append(result.const_data_ptr())
                kept.append(keep(result))
                return result

        x = torch.ones(3, requires_grad=True)
        Doubling.apply(x).backward(torch.ones(3))
        assert x.grad.tolist() == [2, 2, 2]
        return x.grad.const_data_ptr() == places[0]

    assert gradient_at(lambda grad: None)
    for keep in (lambda grad: grad, lambda grad: grad[1:], torch.detach, torch.Tensor.numpy):
        assert not gradient_at(keep)
