import numpy as np
import pytest

import opweave as torch

SETTINGS = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3, "eps": 1e-3}


def reference(param, grad, mean, square, peak, *, decoupled, amsgrad):
    param, grad = (param * 0.97, -grad) if decoupled else (param, 0.3 * param - grad)
    mean, square = 0.8 * mean + 0.2 * grad, 0.9 * square + 0.1 * grad**2
    peak = np.maximum(peak, square) if amsgrad else peak
    scale = np.sqrt((peak if amsgrad else square) / (1 - 0.9**3)) + 1e-3
    return param - 0.1 * mean / (1 - 0.8**3) / scale, mean, square, peak


def step(tensors, decoupled=True, amsgrad=False, count=3.0, **options):
    run = torch._fused_adamw_ if decoupled else torch._fused_adam_
    lists = [[each] for each in (*tensors, torch.tensor(count))]
    run(*lists, **SETTINGS | options, amsgrad=amsgrad, maximize=True)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "decoupled", "amsgrad"),
    [
        (torch.float32, 1e-5, True, False),
        (torch.float64, 1e-12, False, True),
        (torch.bfloat16, 1e-2, True, True),
    ],
)
def test_fused_adam_matches_numpy_in_any_layout(target, dtype, tolerance, decoupled, amsgrad):
    torch.manual_seed(0)
    layouts = [
        lambda _: torch.rand(()).to(dtype),
        lambda _: torch.rand(0, 3).to(dtype),
        lambda _: torch.rand(40003).to(dtype),
        lambda _: torch.rand(5, 14).to(dtype)[:, ::2],
        lambda index: torch.rand(7, 7).to(dtype).transpose(0, int(index != 1)),
    ]
    for layout in layouts:
        tensors = [layout(index) for index in range(5)]
        before = [each.double().numpy().copy() for each in tensors]
        expected = list(reference(*before, decoupled=decoupled, amsgrad=amsgrad))
        version = tensors[0]._version
        step(tensors, decoupled, amsgrad)
        for found, wanted in zip(tensors, [expected[0], before[1], *expected[1:]], strict=True):
            np.testing.assert_allclose(found.double().numpy(), wanted, tolerance, tolerance)
        assert tensors[0]._version == version + 1


def test_fused_adam_unscales_and_skips_after_an_overflow():
    scaled, plain = ([torch.ones(3) for _ in range(5)] for _ in range(2))
    scaled[1] *= 4
    step(scaled, found_inf=torch.tensor(1.0))
    step(scaled, grad_scale=torch.tensor(4.0), lr=torch.tensor(0.5))
    step(plain, lr=0.5)
    assert [each.tolist() for each in scaled] == [each.tolist() for each in plain]


def test_fused_adam_checks_everything_before_it_writes():
    for bad in (torch.ones(4), torch.ones(3).double(), torch.ones(1).expand(3)):
        tensors = [torch.ones(3), torch.ones(3), bad, torch.ones(3), torch.ones(3)]
        with pytest.raises(RuntimeError):
            step(tensors)
        assert tensors[0].tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="steps start at 1"):
        step([torch.ones(3) for _ in range(5)], count=0.0)


@pytest.mark.parametrize("is_first", [False, True])
def test_fused_sgd_matches_numpy(is_first):
    param, grad, velocity = tensors = torch.rand(3, 5, 14, dtype=torch.float64)[..., ::2].unbind()
    change = 0.3 * param.numpy() - grad.numpy()
    moved = change if is_first else 0.8 * velocity.numpy() + 0.6 * change
    expected = param.numpy() - 0.1 * (change + 0.8 * moved)
    options = {"weight_decay": 0.3, "momentum": 0.8, "lr": 0.1, "dampening": 0.4, "nesterov": True}
    torch._fused_sgd_(*([x] for x in tensors), **options, maximize=True, is_first_step=is_first)
    np.testing.assert_allclose([param.numpy(), velocity.numpy()], [expected, moved], 1e-12, 1e-15)


def test_the_norm_of_each_and_scaling_each_take_any_layout():
    tensors = [torch.rand(()), torch.rand(0, 2), torch.rand(70001), torch.rand(6, 8).T[::2]]
    arrays = [each.double().numpy() for each in tensors]
    norms = [np.sqrt(np.square(each).sum()) for each in arrays]
    np.testing.assert_allclose(torch.ops.aten._norm_of_each(tensors).numpy(), norms, 1e-6)
    torch._foreach_mul_(tensors, torch.tensor(0.5))
    for tensor, array in zip(tensors, arrays, strict=True):
        assert np.array_equal(tensor.numpy(), array / 2)
        assert tensor._version == 1
