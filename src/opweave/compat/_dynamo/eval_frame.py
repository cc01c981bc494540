"""The class by which libraries recognize a compiled module."""

from opweave.core.unsupported import unsupported

OptimizedModule = unsupported("_dynamo.eval_frame.OptimizedModule")
