"""A name that transformers imports for masks that are built with `vmap`."""

from opweave.core.unsupported import unsupported

TransformGetItemToIndex = unsupported(
    "_dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex"
)
