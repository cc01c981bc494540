import pytest

import opweave as torch
from opweave import func
from opweave.fx.experimental.proxy_tensor import make_fx


@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x[0]), lambda x: (x[1], x.t()), lambda x: (x[0], x[1]), lambda x: (x, x.t())],
)
def test_arguments_that_share_memory_see_each_others_writes(views):
    def program(a, b):
        before = b * 1
        a.add_(1)
        b[0].mul_(3)
        return before, a * 1, b * 1

    eager, functional = torch.arange(6.0).view(2, 3), torch.arange(6.0).view(2, 3)
    wanted, found = program(*views(eager)), func.functionalize(program)(*views(functional))
    assert [y.tolist() for y in (*found, functional)] == [y.tolist() for y in (*wanted, eager)]


def test_a_change_of_shape_in_place_reaches_the_argument():
    x = torch.arange(2.0).view(1, 2)
    func.functionalize(lambda x: x.t_().add_(1))(x)
    assert x.tolist() == [[1], [2]]


def test_views_that_lead_back_do_not_make_later_writes_longer():
    def program(x, rounds):
        for _ in range(rounds):
            x = x.view(3, 2).t().add_(1).t().view(2, 3)
            x[0] *= 2
        return x * 1

    def traced(rounds):
        return make_fx(func.functionalize(lambda x: program(x, rounds)))(torch.ones(2, 3))

    short, long = traced(3), traced(12)
    assert len(long.graph.nodes) < 5 * len(short.graph.nodes)
    assert long(torch.ones(2, 3)).tolist() == program(torch.ones(2, 3), 12).tolist()


@pytest.mark.parametrize("outer", [func.vmap, func.grad, func.functionalize])
def test_inside_a_transform_only_arguments_that_overlap_are_refused(outer):
    def reading(rows, call):
        def run(x):
            y = x * 1
            return call(lambda a, b: (a.add_(1), b * 2)[1].sum())(y[:2], y[rows]) + y.sum()

        return outer(run)(torch.ones(4, 4))

    assert torch.equal(reading(slice(2, 4), func.functionalize), reading(slice(2, 4), lambda f: f))
    with pytest.raises(NotImplementedError, match="overlaps"):
        reading(slice(1, 3), func.functionalize)
