"""What transformers imports for tensors that are spread over processes."""

from opweave.core.unsupported import unsupported

compute_local_shape_and_global_offset = unsupported(
    "distributed.tensor._utils.compute_local_shape_and_global_offset"
)
