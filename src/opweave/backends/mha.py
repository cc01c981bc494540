"""The switch for PyTorch's second implementation of `nn.MultiheadAttention`. opweave has one."""

from opweave.core.flags import Flag

_fastpath = Flag("the fast path's switch", True)


def get_fastpath_enabled() -> bool:
    return _fastpath.get()


def set_fastpath_enabled(value: bool) -> None:
    _fastpath.set(value)
