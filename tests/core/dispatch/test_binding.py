import pickle

import numpy as np
import pytest

import opweave as torch


def test_sizes_may_be_loose_listed_or_named():
    x = torch.zeros(6)
    shapes = (
        x.view(2, 3),
        x.view((2, 3)),
        x.view([np.int64(2), torch.tensor(3)]),
        x.view(size=(2, 3)),
    )
    assert {each.shape for each in shapes} == {(2, 3)}


def test_numpy_style_keywords():
    assert torch.sum(input=torch.ones(2, 3), axis=1, keepdims=True).tolist() == [[3], [3]]


def test_a_tensor_without_dimensions_picks_the_tensor_overload():
    assert torch.max(torch.tensor([1, -1]), torch.tensor(0)).tolist() == [1, 0]


def test_out_none_means_no_out():
    assert torch.neg(torch.ones(1), out=None).item() == -1


def test_factories_take_requires_grad():
    assert torch.ones(2, requires_grad=True).requires_grad
    with pytest.raises(TypeError):
        torch.neg(torch.ones(2), requires_grad=True)


def test_named_results_unpack_print_and_pickle():
    found = torch.tensor([[1, 5]]).max(1)
    values, indices = pickle.loads(pickle.dumps(found))
    assert (found.values.item(), values.item(), indices.item()) == (5, 5, 1)
    assert isinstance(found, torch.return_types.max)
    assert repr(found).startswith("torch.return_types.max(\nvalues=")


@pytest.mark.parametrize("keyword", ["dims", "x); raise SystemExit #", "from"])
def test_a_mismatch_lists_what_was_given_and_expected(keyword):
    with pytest.raises(TypeError, match=r"(?s)softmax\(\).*Tensor.*=int.*aten::softmax"):
        torch.ones(2).softmax(**{keyword: 0})


def test_symbols_defer_to_the_other_operand():
    class Other:
        def __radd__(self, tensor):
            return "mine"

    assert torch.ones(1) + Other() == "mine"
    assert (torch.ones(1) == None) is False  # noqa: E711


def test_symbols_take_numpy_arrays():
    assert (torch.tensor([1, 2]) == np.array([2, 1])[::-1]).tolist() == [True, True]


def test_errors_name_the_operator_that_was_called_and_the_values():
    with pytest.raises(RuntimeError, match=r"^reshape\(\): shape '\[4\]' .* size 6$"):
        torch.zeros(6).reshape(4)


def test_a_device_argument_and_the_default_device_choose_the_backend():
    with torch.device("meta"):
        assert torch.ones(2).is_meta and torch.tensor([]).is_meta
        assert torch.ones(2, device="cpu").is_cpu
    assert torch.ones_like(torch.ones(2, device="meta"), device="cpu").tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="cuda"):
        torch.ones(2, device="cuda")
    with pytest.raises(NotImplementedError, match="sparse_coo"):
        torch.ones(2, layout=torch.sparse_coo)
