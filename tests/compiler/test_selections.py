import pytest

import opweave as torch
from tests.compiler.graphs import Lambda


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
