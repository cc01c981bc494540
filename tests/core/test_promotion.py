import pytest

import opweave as torch


def vector(dtype):
    return torch.zeros(1, dtype=dtype)


def point(dtype):
    return torch.zeros((), dtype=dtype)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (vector(torch.uint8), vector(torch.int8), torch.int16),
        (vector(torch.int64), vector(torch.float16), torch.float16),
        (vector(torch.bfloat16), vector(torch.float16), torch.float32),
        (vector(torch.float64), vector(torch.complex64), torch.complex128),
        (vector(torch.bool), vector(torch.uint8), torch.uint8),
        (vector(torch.int32), point(torch.int64), torch.int32),
        (vector(torch.float32), point(torch.float64), torch.float32),
        (vector(torch.int32), point(torch.float64), torch.float64),
        (vector(torch.float32), point(torch.complex128), torch.complex64),
        (vector(torch.int8), 1000, torch.int8),
        (vector(torch.bool), 1, torch.int64),
        (vector(torch.int64), 0.5, torch.float32),
        (vector(torch.bfloat16), 0.5, torch.bfloat16),
        (vector(torch.float64), 1j, torch.complex128),
        (point(torch.float16), 0.5, torch.float16),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_result_type(first, second, expected):
    assert torch.result_type(first, second) is expected
    assert (first * second).dtype is (second * first).dtype is expected


def test_storage_only_types_refuse_to_mix():
    for other in (torch.uint32, torch.float8_e5m2):
        with pytest.raises(RuntimeError, match="no common type"):
            torch.promote_types(torch.int64, other)


def test_the_default_dtype_decides_for_python_floats():
    integers = torch.ones(1, dtype=torch.int64)
    assert (integers / 2).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (integers / 2).dtype is torch.tensor(0.5).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_in_place_results_must_keep_their_category():
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.ones(1, dtype=torch.int64).mul_(0.5)
