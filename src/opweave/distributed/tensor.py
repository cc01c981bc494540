"""Tensors spread over processes. Libraries import the class to find that no tensor is one."""

from opweave.core.unsupported import unsupported

DTensor = unsupported("distributed.tensor.DTensor")
