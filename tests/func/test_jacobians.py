import opweave as torch
from opweave import func


class Square(torch.autograd.Function):
    """Its `jvp` is deliberately not the true derivative, and it has no `backward`."""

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
