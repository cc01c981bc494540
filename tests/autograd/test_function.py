import sys

import pytest

import opweave as torch
from opweave.autograd import Function, gradcheck, gradgradcheck
from opweave.autograd.function import once_differentiable


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


class ScaledExp(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale=2):
        return (x * scale).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.scale, None


class Wrong(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return -grad


class Double(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.parametrize("fast_mode", [False, True])
def test_gradcheck_tells_right_from_wrong(fast_mode):
    assert gradcheck(ScaledExp.apply, (leaf(0.1, 0.2), 3), fast_mode=fast_mode)
    assert gradgradcheck(ScaledExp.apply, leaf(0.1, 0.2), fast_mode=fast_mode)
    assert gradcheck(torch.abs, torch.tensor([1 + 2j], dtype=torch.cdouble, requires_grad=True))
    assert not gradcheck(Wrong.apply, leaf(1, 2), raise_exception=False, fast_mode=fast_mode)


def test_a_returned_input_stays_a_leaf():
    x = leaf(1)
    y = Wrong.apply(x)
    y.backward()
    assert x.is_leaf and y.grad_fn.name() == "WrongBackward" and x.grad.item() == -1


def test_once_differentiable_refuses_a_second_order():
    x = leaf(1)
    (first,) = torch.autograd.grad(Wrong.apply(x).square(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.backward()


def test_a_dirty_view_updates_its_base():
    x = leaf(1, 1)
    base = x.clone()
    Double.apply(base[:1])
    base.sum().backward()
    assert x.grad.tolist() == [2, 1]


def test_unused_results_get_zeros_and_the_count_is_checked():
    class Pair(Function):
        @staticmethod
        def forward(ctx, x, extra):
            order = x + 0
            ctx.mark_non_differentiable(order)
            ctx.extra = extra
            return x * 2, x * 3, order

        @staticmethod
        def backward(ctx, first, second, order):
            return first * 2 + second * 3 + order, None, *ctx.extra

    x = leaf(1)
    _, second, order = Pair.apply(x, ())
    second.backward()
    assert x.grad.item() == 3 and not order.requires_grad
    with pytest.raises(RuntimeError, match="incorrect number"):
        Pair.apply(x, (x,))[0].backward()


def test_functions_compose_with_transforms():
    x, func = torch.tensor([0.1, 0.2]), torch.func
    slope = 2 * (2 * x).exp()
    assert torch.allclose(func.vmap(func.grad(ScaledExp.apply))(x), slope)
    assert torch.allclose(func.grad(lambda v: func.vmap(ScaledExp.apply)(v).sum())(x), slope)
    assert torch.allclose(func.vmap(func.grad(func.grad(ScaledExp.apply)))(x), 2 * slope)
    assert torch.allclose(func.jacfwd(func.functionalize(ScaledExp.apply))(x).sum(0), slope)
    with pytest.raises(RuntimeError, match="setup_context"):
        func.grad(Wrong.apply)(x[0])


def with_backward(backward, materializes=True):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(materializes)
            return x.clone()

    Custom.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Custom.apply


def test_backward_runs_even_if_no_gradient_reaches_it():
    x = torch.ones(2, requires_grad=True)
    with_backward(lambda grad: None)(with_backward(lambda grad: grad + 1)(x).sin()).sum().backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize(
    "backward", [lambda grad: grad * 1, lambda grad: torch.ones(2) if grad is None else grad]
)
def test_gradcheck_tries_undefined_gradients(backward):
    function, x = with_backward(backward, False), torch.ones(2).double().requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_undefined_grad=False)
    with pytest.raises(RuntimeError, match="undefined"):
        torch.autograd.gradcheck(function, x)


def test_passes_nest_up_to_a_limit():
    def nested(depth):
        def backward(grad):
            with torch.enable_grad():
                return grad + nested(depth - 1)

        x = torch.ones((), requires_grad=True)
        (with_backward(backward)(x) if depth > 1 else x * 1).backward()
        return x.grad

    limit = sys.getrecursionlimit()
    assert nested(200).item() == 200
    with pytest.raises(RecursionError, match="more than 200"):
        nested(201)
    assert sys.getrecursionlimit() == limit


def test_an_anomaly_ends_at_the_users_line():
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError) as caught:
        torch.zeros(1, requires_grad=True).square().sqrt().backward()
    assert "square().sqrt()" in caught.value.__notes__[-1].splitlines()[-1]


def test_work_is_linear_in_the_number_of_inputs_and_outputs():
    class Doubling(Function):
        forward = staticmethod(lambda ctx, *inputs: tuple(x * 2 for x in inputs))
        backward = staticmethod(lambda ctx, *grads: tuple(grad * 2 for grad in grads))

    def calls(count):
        inputs, events = [torch.ones((), requires_grad=True) for _ in range(count)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            torch.stack(Doubling.apply(*inputs)).sum().backward()
        finally:
            sys.setprofile(None)
        assert all(x.grad == 2 for x in inputs)
        return len(events)

    calls(2)
    assert calls(300) < 11 * calls(30)
