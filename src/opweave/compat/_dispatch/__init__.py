"""The names of `torch._dispatch`."""
