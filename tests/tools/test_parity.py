"""The sweep's verdicts can be trusted: it notices what is wrong, and survives what crashes."""

import numpy as np
import pytest

from tests.interpreters import python
from tools.parity import isolation, report
from tools.parity.comparison import worst_error

EXPECTED = np.array([2, -np.inf, -3e38, 0], np.float32)


@pytest.mark.parametrize(
    ("ours", "error"),
    [
        ({"a": EXPECTED}, 0),
        ({"a": EXPECTED + np.float32(0.5)}, 0.25),
        ({"a": np.array([2, -np.inf, -3e38, np.nan], np.float32)}, np.inf),
        ({"a": np.array([2, 0, -3e38, 0], np.float32)}, np.inf),
        ({"a": EXPECTED.astype(np.float64)}, np.inf),
        ({"a": EXPECTED[None]}, np.inf),
        ({}, np.inf),
    ],
)
def test_masks_hide_no_error(ours, error):
    assert worst_error(ours, {"a": EXPECTED})[0] == error


def test_a_job_that_dies_or_raises_gets_a_verdict(tmp_path):
    source = """
import os, pathlib, runpy, sys
run = runpy.run_path(sys.argv[1])["run_isolated"]
run(lambda: os.kill(os.getpid(), 9), pathlib.Path(sys.argv[2], "dies"), "fails")
run(lambda: 1 / 0, pathlib.Path(sys.argv[2], "raises"), "fails")
"""
    assert python("-c", source, isolation.__file__, tmp_path).returncode == 0
    verdicts = {path.name: isolation.load(path) for path in tmp_path.iterdir()}
    page = report.page({**verdicts, "other": {"status": "unbuilt"}}, "2", "5")
    assert "**0 of the 2 architectures**" in page
    assert "| dies | `The process ended: Killed" in page
    assert "| raises | `ZeroDivisionError" in page
