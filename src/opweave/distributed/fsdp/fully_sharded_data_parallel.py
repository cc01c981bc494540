"""Where libraries also look for the class."""

from opweave.distributed.fsdp import FullyShardedDataParallel

__all__ = ["FullyShardedDataParallel"]
