import pytest

import opweave as torch


def test_questions_about_tensors():
    x = torch.ones(2, 3)
    assert torch.is_tensor(x) and not torch.is_tensor(x.numpy())
    assert torch.is_floating_point(x) and torch.is_signed(x) and not torch.is_complex(x)
    assert torch.numel(input=x) == 6
    assert torch.is_same_size(x, x.long()) and not x.is_same_size(x.t())
    assert torch.is_nonzero(torch.ones(1)) and not torch.zeros(()).is_nonzero()
    with pytest.raises(RuntimeError, match="ambiguous"):
        torch.is_nonzero(x)
    with pytest.raises(TypeError, match="list"):
        torch.numel([1])


@pytest.mark.parametrize(
    ("check", "error"),
    [
        (torch._check, RuntimeError),
        (torch._check_index, IndexError),
        (torch._check_value, ValueError),
    ],
)
def test_checks_build_their_message_only_on_failure(check, error):
    check(True, lambda: 1 / 0)
    with pytest.raises(error, match="too long"):
        check(False, lambda: "too long")
    with pytest.raises(TypeError, match="bool"):
        check(1)


def test_assert_and_size_check():
    with pytest.raises(AssertionError, match="empty"):
        torch._assert(torch.tensor(False), "empty")
    with pytest.raises(RuntimeError):
        torch._check_is_size(5, max=4)


def test_a_check_of_every_element():
    torch._check_tensor_all(torch.tensor([True, True]))
    with pytest.raises(ValueError, match="mixed"):
        torch._check_tensor_all_with(ValueError, torch.tensor([True, False]), lambda: "mixed")
    with pytest.raises(TypeError, match="float32"):
        torch._check_tensor_all(torch.ones(2))


def test_methods_that_are_functions_too():
    with torch.inference_mode():
        tensor = torch.ones(1)
    assert (torch.get_device(tensor), torch.is_inference(tensor)) == (-1, True)
