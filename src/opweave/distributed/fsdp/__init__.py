"""Sharded models. Libraries import the classes to find that no model is one."""

from opweave.core.unsupported import unsupported

CPUOffloadPolicy = unsupported("distributed.fsdp.CPUOffloadPolicy")
FSDPModule = unsupported("distributed.fsdp.FSDPModule")
FullyShardedDataParallel = unsupported("distributed.fsdp.FullyShardedDataParallel")
MixedPrecisionPolicy = unsupported("distributed.fsdp.MixedPrecisionPolicy")
fully_shard = unsupported("distributed.fsdp.fully_shard")
