"""Branches and loops that depend on data, as operators that a trace can hold."""

from opweave.control_flow.base import ControlFlow
from opweave.control_flow.branching import cond, cond_op
from opweave.control_flow.looping import while_loop, while_loop_op
from opweave.control_flow.scanning import scan, scan_op

__all__ = ["ControlFlow", "cond", "cond_op", "scan", "scan_op", "while_loop", "while_loop_op"]
