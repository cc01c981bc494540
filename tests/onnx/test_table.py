"""Each entry of the operator table against ONNX Runtime, on ordinary values and on hard ones."""

import re
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

import opweave as torch
from opweave.core import pytree
from tests.onnx.expectations import FIRST_OPSETS, REFUSED, SOMETIMES_REFUSED
from tests.onnx.table_calls import (
    REFUSALS,
    as_function,
    export_call,
    slots,
    small_calls,
    usual_dtype,
)
from tests.operators.harness import widened
from tests.operators.table import cases

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = {name: entry for name, entry in cases().items() if small_calls(entry)}
EXPORTED = {
    name: entry
    for name, entry in CASES.items()
    if entry.name not in REFUSED + SOMETIMES_REFUSED and "_foreach_" not in name
}
# ONNX Runtime has no kernel for these in float64.
_NO_FLOAT64 = re.compile(
    "conv|interpolate|upsample|det$|asin|acos|atan|sinh|cosh|angle|grid_sample"
)
# Their results are undefined unless a tensor is sorted.
_SEARCHES = ("searchsorted", "bucketize")


def sprinkled(values, share):
    def change(array, rng):
        return np.where(rng.random(array.shape) < share, rng.choice(values, array.shape), array)

    return change


def changes(dtype):
    if dtype.kind in "fc":
        return {
            "NaN": sprinkled([nan], 0.15),
            "infinities": sprinkled([inf, -inf], 0.15),
            "mostly -inf": sprinkled([-inf], 0.7),
            "zeros": sprinkled([0.0, -0.0], 0.5),
            "ties": lambda array, _: array.round(),
            "large": lambda array, _: array * 30,
        }
    limits = np.iinfo(dtype.numpy)
    return {"extremes": sprinkled([limits.min, limits.max, limits.max // 3], 0.3)}


def assert_alike(found, expected, tolerance, label):
    """Whether a sum with infinities is NaN or infinite depends on its order."""
    assert found.shape == expected.shape, label
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, label)
        return
    found, expected = (np.where(np.isfinite(x), x, nan) for x in (found, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale, err_msg=label)


def check_hard_values(entry, call, program, dtype):
    """They go in the first tensor, as a model's data would. The others may be weights."""
    function, rng = as_function(entry, call), np.random.default_rng(1)
    tolerance = {2: 1e-2, 4: 5e-5, 8: 1e-9}[dtype.to_real().itemsize if dtype.kind in "fc" else 4]
    if entry.seeded or entry.name in _SEARCHES or not slots(call) or slots(call)[0].dtype:
        return
    for label, change in changes(dtype).items():
        first, *rest = (each.array(dtype, rng) for each in slots(call))
        arrays = np.asarray(change(first, rng)).astype(first.dtype), *rest
        try:
            results = function(*(torch.from_numpy(each.copy()) for each in arrays))
        except (RuntimeError, IndexError, ValueError, MemoryError):
            continue
        expected = [each for each in pytree.tree_leaves(results) if each is not None]
        for found, wanted in zip(program(*map(torch.from_numpy, arrays)), expected, strict=False):
            wanted = wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else wanted
            assert_alike(widened(found.numpy()), widened(wanted), tolerance * entry.slack, label)


@pytest.mark.parametrize("name", CASES)
def test_an_entry_exports_or_is_refused_as_expected(name):
    entry = CASES[name]
    call = small_calls(entry)[0]
    if entry.name in REFUSED:
        with pytest.raises(REFUSALS):
            export_call(entry, call, 23)
        return
    try:
        program = export_call(entry, call, FIRST_OPSETS.get(entry.name, 14))
    except REFUSALS:
        assert entry.name in SOMETIMES_REFUSED
    else:
        assert program.verification
        check_hard_values(entry, call, program, usual_dtype(entry))


@pytest.mark.parametrize("name", [name for name, x in EXPORTED.items() if not x.seeded])
def test_an_entry_holds_in_other_dtypes(name):
    """Each is given one float, since most share their lowerings with many others."""
    entry = EXPORTED[name]
    floats = torch.float16, torch.float64, torch.bfloat16
    for dtype in {floats[sum(name.encode()) % 3], torch.int64} & set(entry.dtypes):
        call, opset = small_calls(entry)[0], 21
        program = export_call(entry, call, opset, dtype, verify=False)  # which checks the file
        if dtype is not torch.bfloat16 and not (dtype is floats[1] and _NO_FLOAT64.search(name)):
            check_hard_values(entry, call, program, dtype)


def test_the_page_of_coverage_agrees():
    page = (Path(__file__).parents[2] / "docs" / "onnx-coverage.md").read_text()
    listed = {
        name: section.partition("\n")[0]
        for section in page.split("\n## ")[1:]
        for name in re.findall("`(.+?)`", section)
    }
    expected = {name: f"From opset {FIRST_OPSETS.get(name, 14)}" for name in listed}
    expected |= dict.fromkeys(SOMETIMES_REFUSED, "Only for some arguments")
    assert listed == expected | dict.fromkeys(REFUSED, "Not exported")
