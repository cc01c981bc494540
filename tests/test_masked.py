import numpy as np
import pytest

import opweave

VALUES = np.random.default_rng(0).standard_normal((3, 5))
MASK = np.array([1, 0, 1, 1, 0], bool)


@pytest.mark.parametrize("name", opweave.masked.__all__)
def test_a_mask_is_as_if_the_rest_were_absent(name):
    x, mask = opweave.from_numpy(np.where(MASK, VALUES, np.nan)), opweave.from_numpy(MASK)
    result = getattr(opweave.masked, name)(x, 1, mask=mask)
    expected = getattr(opweave, name)(x[:, mask], 1)
    np.testing.assert_allclose(result[:, mask] if result.ndim == 2 else result, expected)
