import gc
import os

import pytest

import opweave as torch
from opweave import native
from tests.core.dispatch.support import fresh_name


def pytest_addoption(parser):
    parser.addoption(
        "--programs", type=int, default=200, help="how many random programs to compile and compare"
    )


def pytest_configure(config):
    """Give the tests a kernel cache of their own, which workers and subprocesses inherit."""
    os.environ.setdefault("OPWEAVE_CACHE_DIR", str(config.rootpath / ".kernel_cache"))
    # Earlier tests' garbage, such as a session of ONNX Runtime, would hang the child that freed it.
    os.register_at_fork(after_in_child=gc.freeze)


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
