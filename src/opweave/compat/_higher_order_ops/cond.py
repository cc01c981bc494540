"""`cond`, under the name that PyTorch gives it."""

from opweave.control_flow import cond, cond_op
