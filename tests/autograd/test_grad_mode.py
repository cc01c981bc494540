import threading

import pytest

import opweave as torch


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.no_grad,
        torch.no_grad,
        lambda: torch.inference_mode,
        lambda: torch.set_grad_enabled(False),
    ],
)
def test_modes_decorate_functions_and_each_step_of_generators(make):
    @make()
    def steps():
        yield torch.is_grad_enabled()
        yield torch.is_grad_enabled()

    assert [(inside, torch.is_grad_enabled()) for inside in steps()] == [(False, True)] * 2
    assert make()(torch.is_grad_enabled)() is False and torch.is_grad_enabled()


def test_grad_mode_belongs_to_its_thread():
    seen = []
    with torch.no_grad():
        thread = threading.Thread(target=lambda: seen.append(torch.is_grad_enabled()))
        thread.start()
        thread.join()
        with torch.enable_grad():
            seen.append(torch.is_grad_enabled())
    assert seen == [True, True]


def test_inference_tensors_stay_out_of_autograd():
    weight = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        made, view = weight * 2, weight.view(2)
        made.add_(1)
    assert made.is_inference() and not made.requires_grad and not view.is_inference()
    for misuse in (lambda: made.add_(1), lambda: made * weight, made.requires_grad_):
        with pytest.raises(RuntimeError, match=r"(?i)inference"):
            misuse()
    assert (made.clone() * weight).requires_grad
