import pytest

import opweave as torch
from opweave import nn
from opweave.autograd.forward_ad import dual_level, make_dual, unpack_dual
from opweave.testing import assert_close

X = torch.tensor([[0.3, -1.2, 2.0], [0.7, 0.1, -0.4]], dtype=torch.float64)
V = X.cos()


def written(x):
    y = torch.zeros(3, 3, dtype=x.dtype)
    row = y[0]
    y[:2] = x
    y.t()[1].mul_(x[0]).sin_()
    y[1, 0] = 5
    return y.unsqueeze_(0) + row


def dropped(x):
    torch.manual_seed(0)
    return nn.functional.dropout(x.exp())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power):
        ctx.save_for_forward(x)
        return torch.from_numpy(x.detach().numpy() ** power)

    @staticmethod
    def jvp(ctx, tangent, _):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


FUNCTIONS = {
    "formula": lambda x: (x @ x.T).softmax(1) * x.sum().item() ** 0 + x.max(1).values,
    "views": lambda x: torch.cat(x.t().reshape(-1).split(2)[::-1]).expand(2, 6),
    "norm": lambda x: nn.functional.layer_norm(x.contiguous(), (3,))[x > 0],
    "complex": lambda x: torch.view_as_real(torch.fft.fft(x) ** 2) + (x * 1j).imag[..., None],
    "writes": written,
    "random": dropped,
    "function": lambda x: Cube.apply(x * 2, 3).sin(),
    "vmap": torch.vmap(lambda row: row.dot(row)),
    "compiled": torch.compile(lambda x: x.sin() * x),
}


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_tangents_match_finite_differences(name, recording):
    function = FUNCTIONS[name]
    with torch.set_grad_enabled(recording):
        slope = (function(X + 1e-6 * V) - function(X - 1e-6 * V)) / 2e-6
        with dual_level():
            primal, tangent = unpack_dual(function(make_dual(X, V)))
    assert_close(primal, function(X))
    assert_close(tangent, slope, rtol=1e-6, atol=1e-6)


def test_both_orders_of_the_two_modes_give_the_hessian_vector_product():
    x = X.clone().requires_grad_()
    with dual_level():
        dual = make_dual(x, V)
        total = (dual.exp() * dual).sum()
        (grad,) = torch.autograd.grad(total, dual, create_graph=True)
        over_reverse, slope = unpack_dual(grad).tangent, unpack_dual(total).tangent
    for found in (over_reverse, *torch.autograd.grad(slope, x)):
        assert_close(found, (X + 2) * X.exp() * V)


def test_what_has_no_tangent():
    with dual_level():
        dual = make_dual(X, V)
        for each in (X, dual.detach(), dual.data, unpack_dual(dual).primal, dual.argmax()):
            assert unpack_dual(each * 2).tangent is None
    with dual_level():
        assert unpack_dual(dual).tangent is None


def test_misuse():
    with pytest.raises(RuntimeError, match="no dual level"):
        make_dual(X, V)
    with dual_level():
        for error, misuse in [
            (RuntimeError, dual_level().__enter__),
            (RuntimeError, lambda: make_dual(X, V[0])),
            (RuntimeError, lambda: make_dual(make_dual(X, V), V)),
            (ValueError, lambda: make_dual(X.long(), V)),
            (NotImplementedError, lambda: make_dual(X, V).resize_(9)),
        ]:
            with pytest.raises(error):
                misuse()


def test_gradcheck_tells_a_right_jvp_from_a_wrong_one():
    x, only = X.clone().requires_grad_(), {"check_forward_ad": True, "check_backward_ad": False}
    assert torch.autograd.gradcheck(lambda x: Cube.apply(x, 3), x, **only)
    with pytest.raises(RuntimeError, match="forward mode mismatch"):
        torch.autograd.gradcheck(lambda x: Cube.apply(x, 2), x, **only)
    assert torch.autograd.gradgradcheck(lambda x: x.softmax(1) * x, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("part", [slice(None), slice(1, None, 2)])
def test_a_dual_and_its_primal_share_values_and_versions_but_no_tangent(part):
    whole = torch.ones(4)
    primal, tangent = whole[part], torch.ones(4)[part]
    with dual_level():
        dual = make_dual(primal, tangent)
        unpacked = unpack_dual(dual).primal
        dual.mul_(2), primal.add_(1), unpacked.mul_(2), dual.detach().add_(1)
        for each in (primal, dual, unpacked):
            assert each.eq(7).all() and each._version == whole._version
        assert unpack_dual(dual).tangent.eq(2).all()
        assert unpack_dual(primal).tangent is None
        assert unpack_dual(unpacked).tangent is None
    assert tangent.eq(2 if part == slice(None) else 1).all()


def test_backward_notices_a_write_through_a_dual():
    factor = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * factor).sum()
    with dual_level():
        make_dual(factor, torch.ones(2)).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_primal_may_be_its_own_tangent_or_expanded_as_that_is():
    with dual_level():
        same = make_dual(x := torch.full((2,), 3.0), x).square_()
        assert [each.tolist() for each in unpack_dual(same)] == [[9, 9], [18, 18]]
        wide = make_dual(torch.ones(1).expand(2), torch.full((1,), 5.0).expand(2))
        assert unpack_dual(wide.sum()).tangent == 10
        with pytest.raises(RuntimeError, match="single memory location"):
            make_dual(torch.ones(1).expand(2), torch.arange(2.0))
