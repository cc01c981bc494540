import pytest

import opweave as torch
from opweave import func


class Square(torch.autograd.Function):
    """Its `jvp` is deliberately not the true derivative, and it has no `backward`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_forward(inputs[0])
        ctx.scale = inputs[1]

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * ctx.saved_tensors[0] * ctx.scale


x = torch.tensor([1.0, 2.0])


def test_forward_mode_asks_a_function_for_its_jvp():
    assert func.jvp(lambda x: Square.apply(x, 5), (x,), (x,))[1].tolist() == [5, 20]
    assert func.jacfwd(Square.apply)(x, 5).tolist() == [[5, 0], [0, 10]]
    mapped = func.vmap(lambda x: Square.apply(x, 5))
    assert func.jvp(mapped, (x,), (x,))[1].tolist() == [5, 20]


def test_forward_mode_allows_writes_to_what_backward_would_need():
    def program(x):
        x.mul_(x)
        square = x * x
        x[0].add_(1)
        return square.sqrt_().mul_(x)  # (x**4 + x**2, x**4)

    assert func.jvp(program, (x.clone(),), (torch.ones(2),))[1].tolist() == [6, 32]


def test_forward_mode_sees_through_no_grad_and_gives_integers_a_zero_tangent():
    def cube(x):
        with torch.no_grad():
            square = x * x
        return square * x, x.argmax()

    slope, nothing = func.jvp(cube, (x,), (torch.ones(2),))[1]
    assert (slope.tolist(), nothing.item(), nothing.dtype) == ([3, 12], 0, torch.int64)


def test_linearize_serves_many_tangents():
    value, push = func.linearize(torch.mul, x, x)
    assert (value.tolist(), push(x, x).tolist(), push(x, -x).tolist()) == ([1, 4], [2, 8], [0, 0])


def test_a_write_to_a_captured_tensor_is_never_missed():
    scale = torch.ones(2)

    def program(x):
        y = (x * scale).sum()
        scale.add_(1)
        return y

    assert func.jvp(program, (x,), (x,))[1].item() == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        func.grad(program)(x)
