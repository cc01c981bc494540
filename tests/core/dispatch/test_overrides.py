import pytest

import opweave as torch
from opweave.overrides import TorchFunctionMode


class Tagged(torch.Tensor):
    pass


class Narrower(Tagged):
    pass


def test_results_keep_the_most_derived_class_and_their_graph():
    leaf = torch.ones(2, requires_grad=True)
    result = torch.cat([leaf.as_subclass(Tagged) * 3, torch.ones(1).as_subclass(Narrower)])
    assert type(result) is Narrower and type(result[0]) is Narrower
    result.sum().backward()
    assert leaf.grad.tolist() == [3, 3]


def test_any_type_may_take_over_a_function():
    class Spy:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return NotImplemented if func is torch.neg else (func, len(args), kwargs)

    assert torch.add(torch.ones(1), Spy(), alpha=2) == (torch.add, 2, {"alpha": 2})
    assert torch.stack([Spy()]) == (torch.stack, 1, {})
    with pytest.raises(TypeError, match="no implementation found for 'neg'"):
        torch.neg(Spy())


def test_a_mode_sees_public_calls_and_not_their_insides():
    seen = []

    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Log():
        torch.ones(2, 2).reshape(4)
    assert seen == [torch.ones, torch.Tensor.reshape]


def test_symbols_are_offered_as_their_methods_and_still_let_the_other_side_try():
    seen = []

    class Logging(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Other:
        def __radd__(self, tensor):
            return "reflected"

    x = torch.ones(1)
    with Logging():
        results = [x + 1, 2 * x, -x, 3 - x]
        assert x + Other() == "reflected"
    assert seen == [torch.Tensor.add, torch.Tensor.mul, torch.Tensor.neg, torch.Tensor.__rsub__]
    assert [y.item() for y in results] == [2, 2, -1, 2]


def test_named_results_keep_their_names_and_the_subclass():
    assert type(torch.ones(2).as_subclass(Tagged).max(0).values) is Tagged


def test_wrap_torch_function_offers_the_chosen_arguments():
    class Taking:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    first = torch.overrides.wrap_torch_function(lambda a, b: [a])(lambda a, b: "own")
    assert (first(Taking(), 1), first(1, Taking())) == (first, "own")
