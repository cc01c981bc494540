"""`associative_scan`, under the name that PyTorch gives it."""

from opweave.control_flow.associative import associative_scan
