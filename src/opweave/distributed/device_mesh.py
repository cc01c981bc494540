"""Grids of ranks, which libraries import and opweave lacks."""

from opweave.core.unsupported import unsupported

DeviceMesh = unsupported("distributed.device_mesh.DeviceMesh")
init_device_mesh = unsupported("distributed.device_mesh.init_device_mesh")
