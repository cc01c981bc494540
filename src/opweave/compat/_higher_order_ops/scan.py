"""`scan`, under the name that PyTorch gives it."""

from opweave.control_flow import scan, scan_op
