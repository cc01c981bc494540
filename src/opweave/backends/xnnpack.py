"""XNNPACK, which opweave does not use."""

enabled = False
