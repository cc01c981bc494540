import pytest

import opweave as torch
from opweave import Tensor, library
from opweave.library.checking import OpCheckError
from opweave.library.schema_check import SchemaCheckMode
from tests.library.test_libraries import defined


def failures(op, *args):
    report = library.opcheck(op, args, raise_exception=False)
    return [name for name, outcome in report.items() if outcome != "SUCCESS"]


def test_a_sound_operator_passes_and_its_arguments_are_untouched(lib):
    @library.define_with_variants(f"{lib.ns}::scale_(Tensor(a!) x, float k) -> Tensor(a!)")
    def scale_(x, k):
        return x.mul_(k)

    scale_.register_autograd(lambda ctx, grad: (grad * 2, None))
    x = torch.ones(2, 3).t().requires_grad_()
    for op in (scale_, scale_.functional, torch.ops.aten.mul.Scalar):
        assert list(library.opcheck(op, (x, 2.0)).values()) == ["SUCCESS"] * 4
    assert x.sum().item() == 6 and x.grad is None


@pytest.mark.parametrize("kernel", [lambda x: x.add_(1).clone(), lambda x: x[:]])
def test_undeclared_writes_and_aliases(lib, kernel):
    op = defined(lib, "f(Tensor x) -> Tensor", kernel)
    with pytest.raises(OpCheckError, match="test_schema failed with Argument x"):
        library.opcheck(op, (torch.ones(2),))


@pytest.mark.parametrize(
    "fake",
    [lambda x: x.new_empty(6), lambda x: x.double(), lambda x: x.new_empty(3, 2).t()],
)
def test_wrong_fake_rules(lib, fake):
    op = defined(lib, "f(Tensor x) -> Tensor", torch.neg)
    library.register_fake(op, fake, lib=lib)
    assert "test_faketensor" in failures(op, torch.ones(2, 3))


def test_a_missing_formula_matters_only_with_gradients(lib):
    op = defined(lib, "f(Tensor x) -> Tensor", torch.neg, "CompositeExplicitAutograd")
    assert failures(op, torch.ones(2)) == []
    assert "test_autograd_registration" in failures(op, torch.ones(2, requires_grad=True))


def test_a_backward_that_cannot_be_traced(lib):
    op = defined(lib, "f(Tensor x) -> Tensor", torch.neg, "CompositeExplicitAutograd")
    library.register_autograd(op, lambda ctx, grad: torch.from_numpy(-grad.numpy()), lib=lib)
    assert failures(op, torch.ones(2, requires_grad=True)) == ["test_aot_dispatch_dynamic"]


def test_sizes_that_depend_on_data(lib):
    @library.custom_op(f"{lib.ns}::positive", mutates_args=())
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    positive.register_fake(lambda x: x.new_empty(library.get_ctx().new_dynamic_size()))
    library.opcheck(positive, (torch.tensor([1.0, -1.0, 2.0]),))
    with pytest.raises(RuntimeError, match="shape_env"):
        positive(torch.ones(2, device="meta"))


def test_the_mode_lists_what_it_saw():
    x = torch.tensor([1.0, float("nan")])
    with SchemaCheckMode() as mode:
        x.add_(x).view(2, 1).sin()
    assert mode.ops == ["aten::add_", "aten::view", "aten::sin"]
    assert ("aten::add_", "self") in mode.mutated
    assert mode.aliasing == [("aten::add_", "self", "output_0"), ("aten::view", "self", "output_0")]
