"""The names of `torch._higher_order_ops`."""

# Each function takes the place of the module that it comes from, as in PyTorch.
from opweave.compat._higher_order_ops.associative_scan import associative_scan
from opweave.compat._higher_order_ops.cond import cond
from opweave.compat._higher_order_ops.scan import scan
from opweave.compat._higher_order_ops.while_loop import while_loop
