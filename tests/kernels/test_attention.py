import ml_dtypes
import numpy as np
import pytest

from opweave.kernels.attention import attention, attention_backward
from opweave.kernels.attention.backward import backward_kernel
from opweave.kernels.attention.decode import decode_kernel
from opweave.kernels.attention.forward import forward_kernel

FLOAT32 = np.dtype(np.float32)
LOWEST = np.finfo(np.float32).min


def weights(query, key, mask, causal, scale):
    """The softmax of the scores in float64, and their logsumexp."""
    key = key.repeat(query.shape[1] // key.shape[1], 1)
    scores = query.astype(float) @ key.astype(float).swapaxes(2, 3) * scale
    if mask is not None:
        scores = (
            np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(float)
        )
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    peak[peak == -np.inf] = 0
    powers = np.exp(scores - peak)
    total = powers.sum(-1, keepdims=True)
    total[total == 0] = 1
    return powers / total, (peak + np.log(total))[..., 0]


def check(query, key, value, mask=None, causal=False, scale=0.3, tolerance=2e-5):
    out, logsumexp = attention(query, key, value, mask, causal, scale)
    shares, wanted = weights(query, key, mask, causal, scale)
    values = value.astype(float).repeat(query.shape[1] // key.shape[1], 1)
    assert out.dtype == query.dtype
    np.testing.assert_allclose(out.astype(float), shares @ values, atol=tolerance)
    np.testing.assert_allclose(logsumexp, wanted, atol=tolerance, rtol=1e-6)
    grad = np.cos(out * 100)
    gradients = attention_backward(grad, query, key, value, mask, causal, scale, out, logsumexp)
    grad, group = grad.astype(float), query.shape[1] // key.shape[1]
    slopes = grad @ values.swapaxes(2, 3)
    slopes = shares * (slopes - (shares * slopes).sum(-1, keepdims=True)) * scale
    per_head = (
        slopes @ key.astype(float).repeat(group, 1),
        slopes.swapaxes(2, 3) @ query.astype(float),
        shares.swapaxes(2, 3) @ grad,
    )
    for found, parts, size in zip(gradients, per_head, (1, group, group), strict=True):
        wanted = sum(parts[:, member::size] for member in range(size))
        bound = tolerance * np.abs(wanted).max(initial=5)
        np.testing.assert_allclose(found.astype(float), wanted, atol=bound)


def scrambled(rng, shape, dtype=np.float32):
    """Random numbers with their axes in a random order in memory, usually the features last."""
    order = [*rng.permutation(3), 3] if rng.random() < 0.8 else rng.permutation(4)
    array = rng.standard_normal([shape[axis] for axis in order]).astype(dtype)
    return array.transpose(np.argsort(order))


def random_problem(rng, dtype=np.float32):
    batch, key_heads, group = rng.integers(1, 3, 3)
    queries = rng.choice([1, 3, 9, 16, 33, 70, 150])
    keys = rng.choice([1, 7, 16, 64, 65, 150])
    features, value_features = rng.choice([1, 5, 16, 40], 2)
    return (
        scrambled(rng, (batch, key_heads * group, queries, features), dtype),
        scrambled(rng, (batch, key_heads, keys, features), dtype),
        scrambled(rng, (batch, key_heads, keys, value_features), dtype),
    )


def random_mask(rng, query, key, dtype=np.float32):
    full = (*query.shape[:3], key.shape[2])
    shape = [size if rng.random() < 0.7 else 1 for size in full][rng.integers(3) :]
    low, high = np.sort(rng.integers(0, shape[-1] + 1, 2))
    keep = (np.arange(shape[-1]) >= low) & (np.arange(shape[-1]) <= high)
    keep = keep & (rng.random(shape) < rng.choice([0.5, 1]))
    if dtype is bool:
        return keep
    bias = rng.standard_normal(shape) * rng.integers(2)
    return np.where(keep, bias, rng.choice([-np.inf, LOWEST])).astype(dtype)


def test_random_problems_with_additive_masks(target):
    rng = np.random.default_rng(0)
    for _ in range(80):
        query, key, value = random_problem(rng)
        check(query, key, value, random_mask(rng, query, key), bool(rng.integers(2)))


@pytest.mark.parametrize(
    ("dtype", "mask_dtype", "tolerance"),
    [
        (np.float32, None, 2e-5),
        (np.float32, bool, 2e-5),
        (np.float64, np.float64, 1e-12),
        (ml_dtypes.bfloat16, np.float32, 2e-2),
    ],
)
def test_dtypes(dtype, mask_dtype, tolerance):
    rng = np.random.default_rng(1)
    for _ in range(30):
        query, key, value = random_problem(rng, dtype)
        mask = mask_dtype and random_mask(rng, query, key, mask_dtype)
        check(query, key, value, mask, bool(rng.integers(2)), tolerance=tolerance)


def test_long_sequences_are_split_among_tasks():
    rng = np.random.default_rng(2)
    check(*(scrambled(rng, (1, 2, 900, 8)) for _ in range(3)), causal=True)


@pytest.mark.parametrize("queries", [2, 20])
def test_nan_stays_in_its_row(queries):
    query, key = np.ones((1, 1, queries, 4), np.float32), np.ones((1, 1, 70, 4), np.float32)
    query[0, 0, 1, 2] = np.nan
    out, _ = attention(query, key, key, None, False, 1.0)
    assert np.isnan(out[0, 0, 1]).all()
    np.testing.assert_allclose(np.delete(out, 1, 2), 1, rtol=1e-6)


@pytest.mark.parametrize("queries", [0, 2, 20])
@pytest.mark.parametrize(("keys", "features"), [(0, 4), (3, 0), (3, 4)])
def test_empty_sizes(queries, keys, features):
    query = np.ones((2, 2, queries, features), np.float32)
    check(query, np.ones((2, 1, keys, features), np.float32), np.ones((2, 1, keys, 3), np.float32))


def test_output_is_laid_out_like_the_query():
    fused = np.ones((2, 9, 3, 4, 8), np.float32)
    out, _ = attention(*fused.transpose(2, 0, 3, 1, 4), None, False, 1.0)
    assert out.swapaxes(1, 2).flags.c_contiguous


@pytest.mark.parametrize(
    ("key", "value", "mask"),
    [
        ((2, 4, 5, 7), (2, 4, 5, 8), (5,)),
        ((2, 4, 5, 8), (2, 4, 6, 8), (1,)),
        ((2, 3, 5, 8), (2, 3, 5, 8), (5,)),
        ((2, 0, 5, 8), (2, 0, 5, 8), (5,)),
        ((3, 4, 5, 8), (3, 4, 5, 8), (5,)),
        ((2, 4, 5, 8), (2, 4, 5, 8), (2, 5)),
    ],
)
def test_shapes_that_disagree_are_refused(key, value, mask):
    arrays = (np.ones(shape, np.float32) for shape in ((2, 4, 9, 8), key, value, mask))
    with pytest.raises(ValueError, match=r"agree|divide|broadcast"):
        attention(*arrays, False, 1.0)


@pytest.mark.parametrize("family", [forward_kernel, decode_kernel, backward_kernel])
def test_arm_code_uses_vector_multiply_adds(family):
    assert "fmla" in family.assembly("neon", FLOAT32, None)


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_padded_keys_are_never_multiplied(dtype):
    rng = np.random.default_rng(3)
    query, key, value = (scrambled(rng, (1, 2, 200, 8)) for _ in range(3))
    keep = np.broadcast_to((np.arange(200) >= 16) & (np.arange(200) < 96), (200, 200)).copy()
    mask = keep if dtype is bool else np.where(keep, 0, LOWEST).astype(dtype)
    expected, _ = attention(query, key, value, mask, False, 0.3)
    key[:, :, ~keep[0]] = value[:, :, ~keep[0]] = np.nan
    found = attention(query, key, value, mask, False, 0.3)
    np.testing.assert_array_equal(found[0], expected)
    gradients = attention_backward(query, query, key, value, mask, False, 0.3, *found)
    assert all(np.isfinite(each).all() for each in gradients)


@pytest.mark.parametrize("seed", range(40))
def test_a_hidden_key_has_no_effect_whatever_it_holds(seed):
    rng = np.random.default_rng(seed)
    query, key, value = random_problem(rng)
    keep, bad = rng.random((query.shape[2], key.shape[2])) < 0.6, rng.integers(key.shape[2])
    keep[:, bad - 1] = True
    masks = keep, *(np.where(keep, 0.5, low).astype(FLOAT32) for low in (-np.inf, LOWEST)), None
    mask = masks[seed % 4]
    sees = (np.tri(*keep.shape, dtype=bool) if mask is None else keep)[:, bad]

    def results():
        operands = query, key, value, mask, mask is None, 0.3
        out, logsumexp = attention(*operands)
        return out, attention_backward(np.ones_like(out), *operands, out, logsumexp)[0]

    expected, number = results(), rng.choice([np.nan, np.inf])
    value[:, :, bad] = number
    if rng.random() < 0.5:
        key[:, :, bad] = number
    for found, wanted in zip(results(), expected, strict=True):
        np.testing.assert_allclose(found[:, :, ~sees], wanted[:, :, ~sees], atol=2e-5)
        assert not np.isfinite(found[:, :, sees]).any()
