import pytest

import opweave as torch
from opweave.nn.attention import SDPAParams, SDPBackend, can_use_flash_attention, sdpa_kernel
from opweave.nn.functional import scaled_dot_product_attention as attend
from opweave.utils._python_dispatch import TorchDispatchMode

MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION


@pytest.fixture
def q():
    return torch.randn(1, 2, 3, 4)


def uses_flash(q):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Watch():
        attend(q, q, q)
    return any("flash" in name for name in seen)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((MATH,), False), ((FLASH,), True), (([MATH, FLASH],), True), (([MATH, FLASH], True), False)],
)
def test_sdpa_kernel_chooses(q, arguments, expected):
    with sdpa_kernel(*arguments):
        assert uses_flash(q) is expected
    assert uses_flash(q)


def test_the_error_says_why_no_kernel_fits(q):
    with sdpa_kernel(FLASH), pytest.raises(RuntimeError, match=r"dropout_p is 0\.5"):
        attend(q, q, q, dropout_p=0.5)


def test_can_use_flash_attention_says_why_not(q):
    assert can_use_flash_attention(SDPAParams(q, q, q, None, 0.0, False))
    with pytest.warns(UserWarning, match="same dtype"):
        assert not can_use_flash_attention(SDPAParams(q, q.double(), q, None, 0.0, False), True)
    with sdpa_kernel(MATH), pytest.warns(UserWarning, match="switched off"):
        assert not can_use_flash_attention(SDPAParams(q, q, q, None, 0.0, False), debug=True)


def test_params_are_read_only(q):
    with pytest.raises(AttributeError):
        SDPAParams(q, q, q, None, 0.0, False, False).dropout = 0.5
