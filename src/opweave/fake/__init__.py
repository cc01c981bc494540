"""Fake tensors: sizes, strides and dtypes without data, for tracing."""

from opweave.fake import layer  # noqa: F401
from opweave.fake.mode import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    detect_fake_mode,
    unset_fake_temporarily,
)
from opweave.fake.tensor import FakeTensor, is_fake
from opweave.operators import catalog

# Tracers look `Tensor`'s members up statically.
catalog.load_all()

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "detect_fake_mode",
    "is_fake",
    "unset_fake_temporarily",
]
