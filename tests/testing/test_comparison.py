import math

import numpy as np
import pytest

import opweave as torch
from opweave.testing import assert_close


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [(torch.float16, 1e-3, 3e-3), (torch.float32, 1e-5, 2e-5), (torch.float64, 1e-7, 3e-7)],
)
def test_default_tolerances(dtype, near, far):
    assert_close(torch.ones(2, dtype=dtype) + near, torch.ones(2, dtype=dtype))
    with pytest.raises(AssertionError, match="2 / 2"):
        assert_close(torch.ones(2, dtype=dtype) + far, torch.ones(2, dtype=dtype))


def test_the_message_locates_the_worst_element():
    with pytest.raises(AssertionError, match=r"(?s)2.0 at index \(0, 1\).*\['a'\]\[0\]"):
        assert_close({"a": [np.array([[1.0, 3.0]])]}, {"a": [np.array([[1.5, 1.0]])]})


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (math.nan, math.nan),
        (math.inf, 1e308),
        (1e308, math.inf),
        (2**62 + 1, 2**62),
        (1, 1.0),
        (True, False),
        (None, 0),
        ([1], [1, 2]),
        ({"a": 1}, {"b": 1}),
        (np.ones(2), np.ones((1, 2))),
        (np.ones(2), np.ones(2, np.float32)),
    ],
)
def test_differences_are_found(actual, expected):
    with pytest.raises(AssertionError, match=r"^custom"):
        assert_close(actual, expected, msg=lambda text: f"custom {text}")


def test_checks_can_be_relaxed():
    assert_close([math.nan, math.inf], (math.nan, math.inf), equal_nan=True)
    assert_close(torch.ones(2), torch.ones(2, dtype=torch.int64), check_dtype=False)
    assert_close(10, 11, rtol=0, atol=1)
    with pytest.raises(AssertionError, match="stride"):
        assert_close(torch.ones(2, 2).T, torch.ones(2, 2), check_stride=True)


def test_misuse_is_no_assertion_error():
    with pytest.raises(TypeError):
        assert_close(torch.ones(()), 1.0)
    with pytest.raises(ValueError, match="atol"):
        assert_close(1, 1, rtol=0)
