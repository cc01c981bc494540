"""The names of `torch.utils._mode_utils`."""

from opweave.core.keys import Key
from opweave.core.state import changed_keys


def no_dispatch() -> changed_keys:
    """Inside, no mode and no `__torch_dispatch__` sees a call."""
    return changed_keys(exclude=Key.Python.bit)
