from operator import add

import numpy as np
import pytest

from opweave.kernels import scan


@pytest.mark.parametrize(("combine", "dtype"), [(np.add, np.float32), (np.multiply, np.float16)])
def test_large_scans_round_only_their_results(target, combine, dtype):
    x = np.random.default_rng(0).uniform(0.9, 1.1, (37, 131, 5)).astype(dtype).transpose(2, 1, 0)
    for axis in (0, 1, -1):
        found = scan.accumulate(combine, x, axis, x.dtype)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, combine.accumulate(x, axis, float), np.finfo(dtype).eps)


def test_scans_are_vector_code_on_arm():
    lines = scan.scan_columns.assembly("neon", add, 0.0, np.dtype(np.float32), 16).splitlines()
    assert any("fadd" in line and ".2d" in line for line in lines)
