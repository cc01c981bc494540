import numpy as np
import pytest

import opweave as torch
from opweave import func, library
from opweave.native import math
from tests.core.dispatch.support import fresh_name


def family(schema, kernel):
    return library.define_with_variants(f"{fresh_name()}::{schema}")(kernel)


@pytest.mark.parametrize(
    ("schema", "kernel"),
    [
        ("times(Tensor self, Tensor y) -> Tensor", torch.mul),
        ("times_(Tensor(a!) self, Tensor y) -> Tensor(a!)", torch.Tensor.mul_),
    ],
)
def test_either_variant_gives_the_same_family(schema, kernel):
    times = family(schema, kernel)
    times.register_autograd(
        lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    def square_tail(x):
        tail = (y := x.clone())[1:]
        assert times.inplace(tail, tail) is tail
        return y.sum()

    x, out = torch.tensor([2.0, 3.0]), torch.empty(0)
    assert times.functional(x, x).tolist() == [4, 9] and x.tolist() == [2, 3]
    assert times.out(x, x, out=out) is out and out.tolist() == [4, 9]
    assert square_tail(x).item() == func.functionalize(square_tail)(x).item() == 11
    assert func.vmap(func.grad(square_tail))(x[None]).tolist() == [[1, 6]]
    assert torch.autograd.grad(square_tail(x.requires_grad_()), x)[0].tolist() == [1, 6]


def test_mutable_variant():
    def kernel(x, total):
        total.add_(x)
        return x * 2

    track = family("track(Tensor x, Tensor(a!) total) -> Tensor", kernel)
    track.register_autograd(lambda ctx, grad, grad_total: (2 * grad + grad_total, grad_total))
    x, total = torch.ones((), requires_grad=True), torch.ones(())
    assert [y.item() for y in track.functional(x, total)] == [2, 2] and total.item() == 1
    (track(x, total) + 10 * total).backward()
    assert (total.item(), x.grad.item(), track.inplace) == (2, 12, None)


def test_a_clash_defines_nothing(lib):
    lib.define("f.out(Tensor x) -> ()")
    with pytest.raises(RuntimeError, match="already defined"):
        library.define_with_variants(f"{lib.ns}::f(Tensor x) -> Tensor")(torch.neg)
    namespace = getattr(torch.ops, lib.ns)
    assert namespace.f.overloads() == ["out"] and not hasattr(namespace, "f_")


@pytest.mark.parametrize("size", [3, 5000])
def test_pointwise(size):
    @library.pointwise(f"{fresh_name()}::bell(Tensor x, Tensor y, float k=2.0) -> Tensor")
    def bell(x, y, k):
        return math.exp(-x * x) * k + y

    x, y = torch.linspace(-2, 2, size), torch.tensor([[1], [2]])
    expected = np.exp(-(x.numpy() ** 2)) * 2 + y.numpy()
    np.testing.assert_allclose(bell(x, y).numpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(func.vmap(bell, (None, 0))(x, y).numpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(bell.inplace(x.clone(), y[0]).numpy(), expected[0], rtol=1e-6)
    assert bell(x.to("meta"), y.to("meta")).shape == (2, size)
    assert bell(y, y).dtype is torch.float32 and not hasattr(torch, "bell")
    with pytest.raises(RuntimeError, match="not implemented"):
        bell.inplace(x.requires_grad_().clone(), y[0]).sum().backward()


def test_a_formula_that_is_defined_again_is_compiled_again():
    schema, x = f"{fresh_name()}::f(Tensor x) -> Tensor", torch.ones(5000)
    assert library.pointwise(schema)(lambda x: x + 1)(x)[0].item() == 2
    assert library.pointwise(schema)(lambda x: x + 2)(x)[0].item() == 3


def test_bad_schemas():
    for schema in ("f(Tensor x) -> Tensor", "a::f(Tensor(a) x) -> Tensor(a)"):
        with pytest.raises(ValueError):
            library.define_with_variants(schema)
    with pytest.raises(ValueError, match="pointwise"):
        library.pointwise("a::f(Tensor[] x) -> Tensor")
