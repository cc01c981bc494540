import os
import tempfile

import pytest

import opweave as torch
from opweave import native
from tests.core.dispatch.support import fresh_name


def pytest_addoption(parser):
    parser.addoption(
        "--programs", type=int, default=200, help="how many random programs to compile and compare"
    )


def pytest_configure(config):
    """Give the run one kernel cache, which its workers and subprocesses inherit."""
    if "OPWEAVE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="opweave-kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ["OPWEAVE_CACHE_DIR"] = folder.name


@pytest.fixture(params=native.host_targets())
def target(request):
    """Run the test once on each target that this CPU can run."""
    with native.use_target(request.param) as chosen:
        yield chosen


@pytest.fixture
def lib():
    """A library with a namespace of its own."""
    with torch.library._scoped_library(fresh_name(), "DEF") as library:
        yield library
