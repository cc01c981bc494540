import numpy as np
import pytest

import opweave as torch


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (7, 2), (6, 2), (2, 2, 2), (0, 0)])
def test_fill_diagonal(shape, wrap):
    expected = np.zeros(shape)
    np.fill_diagonal(expected, 5, wrap)
    assert torch.zeros(shape).fill_diagonal_(5, wrap).tolist() == expected.tolist()


def test_fill_diagonal_needs_a_matrix_or_a_cube():
    for shape in [(3,), (2, 3, 2)]:
        with pytest.raises(RuntimeError, match="equal size"):
            torch.zeros(shape).fill_diagonal_(1)


def test_triangles_clear_infinities_and_match_their_decompositions():
    x = torch.full((2, 3), torch.inf)
    assert x.triu(1).tolist() == [[0, torch.inf, torch.inf], [0, 0, torch.inf]]
    for op in (torch.ops.aten.tril.default, torch.ops.aten.triu.default):
        assert op.declaration.decomposed(x, 1).tolist() == op(x, 1).tolist()
