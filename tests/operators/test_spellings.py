"""Other ways to write a call that PyTorch takes."""

import pytest

import opweave as torch

V, M, B = torch.tensor([1.0, 2.0]), torch.tensor([[1.0, 2.0], [3.0, 5.0]]), torch.ones(3, 2, 2)
PRODUCTS = {
    "addmm": (M, M, M.T),
    "addmv": (V, M, V),
    "addr": (M, V, V + 1),
    "addbmm": (M, B, B * M),
    "baddbmm": (B, B * M, B),
}


@pytest.mark.parametrize(
    ("name", "keyword", "operands"),
    [
        ("add", "alpha", [M]),
        ("sub", "alpha", [M]),
        ("addcmul", "value", [M, V]),
        ("addcdiv", "value", [M, V]),
    ],
)
def test_a_factor_may_come_before_what_it_scales(name, keyword, operands):
    function = getattr(torch, name)
    expected = function(M, *operands, **{keyword: 3})
    assert function(M, 3, *operands).equal(expected)
    assert function(M, 3, *operands, out=torch.empty(0)).equal(expected)
    assert getattr(M.clone(), f"{name}_")(3, *operands).equal(expected)
    with pytest.raises(RuntimeError):
        getattr(torch.ops.aten, name)(M, 3, *operands)


@pytest.mark.parametrize("name", PRODUCTS)
def test_beta_and_alpha_may_come_before_what_they_scale(name):
    function, (addend, *factors) = getattr(torch, name), PRODUCTS[name]
    expected = function(addend, *factors, beta=2, alpha=3)
    assert function(2, addend, 3, *factors).equal(expected)
    assert getattr(addend.clone(), f"{name}_")(2, 3, *factors).equal(expected)
    assert getattr(addend, name)(2, *factors).equal(function(addend, *factors, beta=2))


def test_none_stands_for_a_list_that_is_empty_by_default():
    assert (torch.amax(M, None).item(), M.amin(dim=None, keepdim=True).tolist()) == (5, [[1]])
    assert M.roll(1, None).equal(M.roll(1))
    with pytest.raises(TypeError):
        M.flip(None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "transform",
    [
        torch.fft.fft2,
        torch.fft.rfft,
        torch.fft.irfft,
        lambda x: torch.stft(x, 2, 1, window=x[0], return_complex=True),
    ],
)
def test_half_precision_is_transformed_in_single_precision(transform, dtype):
    x = M.to(dtype).requires_grad_()
    torch.testing.assert_close(transform(x), transform(M))
    assert torch.autograd.grad(transform(x).abs().sum(), x)[0].dtype is dtype


def test_a_bad_device_lists_the_types_in_the_words_that_libraries_parse():
    with pytest.raises(RuntimeError, match=r"^Expected one of cpu, [a-z, ]+ device type"):
        torch.device("abacus")


def test_a_learned_value_without_its_key_is_refused():
    projections = torch.ones(6, 2), None, None, V, False, 0.0, M, None
    with pytest.raises(AssertionError, match="together"):
        torch.nn.functional.multi_head_attention_forward(M, M, M, 2, 1, *projections)
