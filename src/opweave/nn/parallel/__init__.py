"""Wrappers that spread a model's work over devices or processes."""

from opweave.nn.parallel.data_parallel import DataParallel
from opweave.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]
