"""Writes in place, directly and through views, against finite differences."""

import numpy as np
import pytest

import opweave as torch
from tests.operators.test_gradients import check, weighted_gradients
from tests.operators.test_strided import Case

# Each shows two by two elements of a four by four base.
VIEWS = {
    "slice": lambda x: x[1:3, ::2],
    "transpose": lambda x: x.t()[:2, 2:],
    "select": lambda x: x[2].view(2, 2),
    "diagonal": lambda x: x.diagonal().unflatten(0, (2, 2)),
    "unfold": lambda x: x[:, 1].unfold(0, 2, 2),
    "split": lambda x: x.chunk(2)[1].split([1, 2, 1], 1)[1],
    "unbind": lambda x: x.unbind(1)[3].unflatten(0, (2, 2)),
    "t_": lambda x: x[:2, :2].t_(),
}
WRITES = {
    "mul_": lambda view, y: view.mul_(y),
    "add_ twice": lambda view, y: view.add_(y[0]).add_(y, alpha=2),
    "copy_": lambda view, y: view.copy_(y * y),
    "zero_": lambda view, y: view.zero_(),
    "tril_": lambda view, y: view.tril_(),
    "fill_diagonal_": lambda view, y: view.fill_diagonal_(3),
    "square": lambda view, y: view.mul_(view.clone()),
}
BASES = {
    "contiguous": lambda x: x * 2,
    "transposed": lambda x: x.t() * 2,
    "with gaps": lambda x: x.new_empty_strided((4, 4), (9, 2)).copy_(x),
    "constant": lambda x: x.new_ones(4, 4),
}


def check_both_orders(function, dtype=np.float64):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(n, n, 2)).view(np.complex128)[..., 0] for n in (4, 2)]
    arrays = [(each if dtype is np.complex128 else each.real).copy() for each in arrays]
    check(function, arrays, Case)
    check(lambda xs: weighted_gradients(function(xs), xs, True), arrays, Case)


def written(make, show, write):
    def function(inputs):
        base = make(inputs[0])
        earlier, view = base[1:], show(base)
        write(view, inputs[1])
        return [base, view, earlier, earlier * earlier]

    return function


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("show", VIEWS.values(), ids=VIEWS)
def test_a_write_reaches_the_base_and_its_other_views(show, write):
    check_both_orders(written(BASES["contiguous"], show, write))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("show", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("make", BASES.values(), ids=BASES)
def test_any_base(make, show, dtype):
    check_both_orders(written(make, show, WRITES["mul_"]), dtype)


@pytest.mark.parametrize("show", VIEWS.values(), ids=VIEWS)
def test_a_write_to_the_base_reaches_its_views(show):
    def function(inputs):
        base = inputs[0] * 2
        view = show(base)
        base.mul_(inputs[1].repeat(2, 2))
        return [view, view.expand(3, 2, 2)]

    check_both_orders(function)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.t_(),
        lambda x: x.transpose_(0, 1),
        lambda x: x.swapaxes_(0, 1).unsqueeze_(1),
        lambda x: x.unsqueeze_(0).squeeze_(),
        lambda x: x.as_strided_((2, 3), (1, 4), 1),
    ],
)
def test_changing_the_window_in_place(change):
    def function(inputs):
        base = inputs[0] * 2
        row = base[1]
        return [change(base).mul_(inputs[1][0, 0]), row[1:2]]

    check_both_orders(function)


def test_writes_that_would_lose_a_value_are_refused():
    leaf = torch.ones(3, requires_grad=True)
    for target in (leaf, leaf[1:], leaf.split(1)[0]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            target.mul_(2)
    assert leaf.tolist() == [1, 1, 1]
    base = leaf * 2
    with torch.no_grad():
        hidden = base[1:]
    with pytest.raises(RuntimeError, match="no_grad"):
        hidden.mul_(leaf[0])


def test_backward_notices_a_write_to_what_it_saved():
    saved = torch.ones(3, requires_grad=True).exp()
    saved.unbind()[0].zero_()
    with pytest.raises(RuntimeError, match="modified"):
        saved.sum().backward()
