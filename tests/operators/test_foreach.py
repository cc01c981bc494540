import pytest

import opweave as torch
from opweave.operators.foreach import _UNARY


def tensors(*values):
    return [torch.tensor([float(each)]) for each in values]


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "expected"),
    [
        ("add", [1], {}, [3, 5]),
        ("add", [[1, 2]], {}, [3, 6]),
        ("add", [tensors(1, 2)], {"alpha": 3}, [5, 10]),
        ("add", [torch.tensor(2.0)], {"alpha": 2}, [6, 8]),
        ("sub", [tensors(1, 2)], {"alpha": 2}, [0, 0]),
        ("mul", [torch.tensor(2.0)], {}, [4, 8]),
        ("div", [[2, 8]], {}, [1, 0.5]),
        ("pow", [2], {}, [4, 16]),
        ("maximum", [3], {}, [3, 4]),
        ("minimum", [tensors(1, 5)], {}, [1, 4]),
        ("clamp_max", [[1, 5]], {}, [1, 4]),
        ("lerp", [tensors(4, 0), 0.5], {}, [3, 2]),
        ("addcmul", [tensors(1, 2), tensors(3, 4)], {"value": 2}, [8, 20]),
        ("addcdiv", [tensors(1, 2), tensors(2, 4), torch.tensor([2.0, 4.0])], {}, [3, 6]),
    ],
)
def test_both_variants(name, args, kwargs, expected):
    values = tensors(2, 4)
    results = getattr(torch, f"_foreach_{name}")(values, *args, **kwargs)
    getattr(torch, f"_foreach_{name}_")(values, *args, **kwargs)
    assert [each.item() for each in results] == [each.item() for each in values] == expected


@pytest.mark.parametrize("name", _UNARY.split())
def test_unary_is_its_twin(name):
    (value,) = tensors(0.5)
    assert getattr(torch, f"_foreach_{name}")([value])[0] == getattr(torch, name)(value)


def test_the_irregular_ones():
    values = [torch.tensor([3.0, -4.0])]
    assert (torch._foreach_norm(values)[0], torch._foreach_max(values)[0]) == (5, 3)
    assert torch._foreach_pow(2, values)[0].tolist() == [8, 1 / 16]
    torch._foreach_copy_(values, tensors(7))
    assert values[0].tolist() == [7, 7]
    torch._foreach_zero_(values)
    assert values[0].tolist() == [0, 0]


def test_gradients_flow_through_both_variants():
    leaf = torch.tensor([3.0], requires_grad=True)
    squares = torch._foreach_mul([leaf], [leaf])
    torch._foreach_mul_(squares, 2)
    squares[0].backward()
    assert leaf.grad == 12


def test_lists_of_unequal_length_change_nothing():
    values = tensors(1, 2)
    with pytest.raises(RuntimeError, match="2 and 1"):
        torch._foreach_add_(values, tensors(1))
    assert values[0] == 1
