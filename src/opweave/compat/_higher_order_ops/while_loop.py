"""`while_loop`, under the name that PyTorch gives it."""

from opweave.control_flow import while_loop, while_loop_op
