import numpy as np
import pytest

import opweave as torch
from opweave.nn.attention.bias import causal_lower_right, causal_upper_left
from opweave.nn.functional import scaled_dot_product_attention as attend


@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (4, 4), (1, 5), (5, 3)])
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_acts_as_its_triangle(make, queries, keys):
    q, k = torch.randn(1, 2, queries, 4), torch.randn(1, 2, keys, 4)
    diagonal = 0 if make is causal_upper_left else keys - queries
    triangle = torch.tensor(np.tri(queries, keys, diagonal, dtype=bool))
    bias = make(queries, keys)
    torch.testing.assert_close(attend(q, k, k, attn_mask=bias), attend(q, k, k, triangle))
    assert torch.equal(bias, triangle)


def test_a_bias_of_the_wrong_size_is_refused():
    q = torch.randn(1, 1, 3, 4)
    with pytest.raises(RuntimeError):
        attend(q, q, q, causal_upper_left(2, 2))
