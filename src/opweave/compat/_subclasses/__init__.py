"""The names of `torch._subclasses`."""

from opweave.fake import DynamicOutputShapeException, FakeTensor, FakeTensorMode
