import numpy as np
import pytest

import opweave as torch


def orthogonalized(matrix):
    """The iteration acts on each singular value by itself."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(
    ("shape", "adjust", "gain"),
    [((3, 5), None, 1), ((8, 2), "original", 2), ((2, 9), "match_rms_adamw", 0.6)],
)
def test_steps(shape, adjust, gain, nesterov):
    param, expected, average = torch.ones(shape), np.ones(shape), 0
    options = {"momentum": 0.8, "nesterov": nesterov, "ns_steps": 2, "adjust_lr_fn": adjust}
    optimizer = torch.optim.Muon([param], lr=0.5, **options)
    for grad in np.random.default_rng(0).normal(size=(3, *shape)):
        param.grad, average = torch.tensor(grad).float(), 0.8 * average + 0.2 * grad
        optimizer.step()
        direction = 0.2 * grad + 0.8 * average if nesterov else average
        expected = expected * 0.95 - 0.5 * gain * orthogonalized(direction)
    np.testing.assert_allclose(param.numpy(), expected, atol=0.04)  # bfloat16
    assert list(optimizer.state[param]) == ["momentum_buffer"]


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3,), {}), ((2, 2), {"ns_steps": 100}), ((2, 2), {"adjust_lr_fn": "other"})],
)
def test_bad_arguments(shape, options):
    with pytest.raises(ValueError, match="Invalid"):
        torch.optim.Muon([torch.ones(shape)], **options)
