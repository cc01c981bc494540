"""Tensors spread over processes. Libraries import the class to find that no tensor is one."""

from opweave.core.unsupported import unsupported
from opweave.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

__all__ = ["DTensor", "Partial", "Placement", "Replicate", "Shard", "distribute_tensor"]

DTensor = unsupported("distributed.tensor.DTensor")
distribute_tensor = unsupported("distributed.tensor.distribute_tensor")
