"""Low-rank compression of gradients, which libraries import and opweave lacks."""

from opweave.core.unsupported import unsupported

PowerSGDState = unsupported("distributed.algorithms.ddp_comm_hooks.powerSGD_hook.PowerSGDState")
batched_powerSGD_hook = unsupported(
    "distributed.algorithms.ddp_comm_hooks.powerSGD_hook.batched_powerSGD_hook"
)
powerSGD_hook = unsupported("distributed.algorithms.ddp_comm_hooks.powerSGD_hook.powerSGD_hook")
