import pytest

import opweave as torch
from opweave.fx.experimental.proxy_tensor import make_fx
from tests.compiler.graphs import Lambda, kernels_of


def written_through(x, i):
    x[i][i].add_(1)
    return x * 1


def written_under(x, i):
    row = x[:, i]
    x.add_(1)
    return row * 1


def twice(x, i):
    y = x * 2
    return y[i], y[i]


def exported(function):
    example = torch.zeros(2, 2), torch.tensor(0)
    return torch.export.export(Lambda(function), example).module()


@pytest.mark.parametrize("function", [written_through, written_under, twice, lambda x, i: x[i]])
@pytest.mark.parametrize("transform", [torch.compile, torch.func.functionalize, exported])
def test_a_tensor_index_selects_a_view(function, transform):
    def effects(run):
        results = run(x := torch.zeros(2, 2), torch.tensor(1))
        first, *others = results if isinstance(results, tuple) else (results,)
        return [each.tolist() for each in (first.add_(10), x, *others)]

    assert effects(transform(function)) == effects(function)


def test_a_selection_that_is_only_read_stays_native():
    x, i = torch.ones(2, 2), torch.tensor(1)
    report = torch.explain(lambda x, i: (x.exp()[i], x[i] * 2))(x, i)
    assert "1 graph" in str(report) and "eager" not in str(report)


def incremented(x, i):
    x[i] += 1
    x[0, i] *= 3
    x[:, i] -= x[i].sum()
    return x * 1


def carried(x, i):
    x[i - 1] = x[i] * 2 + 1
    x[i] = x[i - 1]
    return x * 1


def stored_elsewhere(x, i):
    x[i - 1] = x[i].add_(1)
    return x * 1


def read_after_storing(x, i):
    row = x[i]
    x[i] += 1
    return row * 1


EXACT, INEXACT = (
    [incremented, carried],
    [written_through, written_under, stored_elsewhere, read_after_storing],
)


@pytest.mark.parametrize("function", EXACT)
def test_a_copy_that_nothing_tells_from_the_view_is_traced(function):
    x, i = torch.randn(2, 2), torch.tensor(1)
    assert not kernels_of(function, x, i)[0].startswith("eager")
    traced = make_fx(function, tracing_mode="fake")(x, i - 1)
    assert traced(x.clone(), i).equal(function(x, i))


@pytest.mark.parametrize("function", INEXACT)
def test_make_fx_refuses_to_lose_a_write(function):
    with pytest.raises(RuntimeError, match="traced as a copy"):
        make_fx(function, tracing_mode="fake")(torch.zeros(2, 2), torch.tensor(1))


@pytest.mark.parametrize("function", EXACT + INEXACT)
def test_a_branch_loses_no_write(function):
    def branching(x, i):
        return torch.cond(i > 0, lambda: function(x.clone(), i), lambda: x * 2)

    x, i = torch.randn(2, 2), torch.tensor(1)
    torch.testing.assert_close(torch.compile(branching)(x, i), branching(x, i))
