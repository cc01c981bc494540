import numpy as np
import pytest

import opweave
from opweave import nn


def test_the_loss_agrees_with_the_whole_distribution():
    opweave.manual_seed(0)
    layer = nn.AdaptiveLogSoftmaxWithLoss(16, 10, [3, 6], div_value=2)
    input, targets = 4 * opweave.randn(10, 16), opweave.arange(10)
    with opweave.no_grad():
        everything, (output, loss) = layer.log_prob(input), layer(input, targets)
        np.testing.assert_allclose(layer(input[7], targets[7]).output, output[7], rtol=1e-5)
    np.testing.assert_allclose(everything.exp().sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(output, everything.diagonal(), rtol=1e-5)
    np.testing.assert_allclose(loss, -output.mean())
    assert layer.predict(input).equal(everything.argmax(1))
    with pytest.raises(RuntimeError, match="from 1 to 10"):
        layer(input, targets + 1)


@pytest.mark.parametrize("cutoffs", [[], [0], [3, 3], [10], [2.5]])
def test_bad_cutoffs_are_refused(cutoffs):
    with pytest.raises(ValueError, match="cutoffs"):
        nn.AdaptiveLogSoftmaxWithLoss(16, 10, cutoffs)
