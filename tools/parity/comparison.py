"""When two sets of results agree."""

from __future__ import annotations

import numpy as np

Arrays = dict[str, np.ndarray]

TOLERANCES = {
    "outputs": 1e-4,
    "gradients": 1e-3,
    "generation": 1e-4,
    "training outputs": 1e-4,
    "training gradients": 1e-3,
    "bfloat16 types": 1e-4,  # These are text, which is equal or not.
}
# A gradient that is zero in exact arithmetic, such as a key bias's, is rounding noise. So none is
# measured against less than this share of the model's largest.
GRADIENT_FLOOR = 1e-3
# Larger values are masks, and would hide every error beside them.
MASKED = 1e8


def _magnitude(array: np.ndarray) -> float:
    if array.dtype.kind == "U":
        return 0
    sizes = abs(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))
    return float(sizes.max(initial=0, where=sizes < MASKED))


def _error(ours: np.ndarray, theirs: np.ndarray, floor: float) -> float:
    """The largest difference, relative to the largest expected value."""
    if theirs.dtype.kind not in "fc":
        return 0 if np.array_equal(ours, theirs) else np.inf
    ordinary = abs(theirs) < np.float64(MASKED)
    if not np.allclose(ours[~ordinary], theirs[~ordinary], rtol=1e-3, equal_nan=True):
        return np.inf
    difference = float(abs(ours[ordinary] - theirs[ordinary]).max(initial=0))
    if np.isnan(difference):
        return np.inf
    return difference / max(_magnitude(theirs), floor, 1e-30)


def worst_error(ours: Arrays, theirs: Arrays, floor_share: float = 0) -> tuple[float, str]:
    """The largest relative error among the arrays, and words for it."""
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        return np.inf, f"only one side has {unmatched[0]}"
    floor = floor_share and floor_share * max(map(_magnitude, theirs.values()), default=0)
    worst = (0.0, "")
    for name, expected in theirs.items():
        actual = ours[name]
        if expected.dtype.kind == "U" and not np.array_equal(actual, expected):
            return np.inf, f"{name} is {actual}, not {expected}"
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            kinds = [f"{array.dtype}{list(array.shape)}" for array in (actual, expected)]
            return np.inf, f"{name} is {kinds[0]}, not {kinds[1]}"
        error = _error(actual, expected, floor)
        worst = max(worst, (error, f"{name} is off by {error:.1e}"))
    return worst


def shares_of_tolerance(
    ours: dict[str, Arrays], theirs: dict[str, Arrays]
) -> dict[str, tuple[float, str]]:
    """For each kind of result that both have, the worst error over its tolerance, and words."""
    shares = {}
    for kind, tolerance in TOLERANCES.items():
        if kind in theirs and kind in ours:
            floor = GRADIENT_FLOOR if "gradients" in kind else 0
            error, words = worst_error(ours[kind], theirs[kind], floor)
            shares[kind] = error / tolerance, words
    return shares
