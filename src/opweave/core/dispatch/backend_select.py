"""The `BackendSelect` layer: a `device` argument chooses the backend of a call.

Every call passes it, so storages hear of writes here too.
"""

from __future__ import annotations

from typing import Any

from opweave.core import devices
from opweave.core.dispatch.aliasing import watching_writes
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import BACKENDS, Key


def _selecting(op: OpOverload, keys: int) -> Kernel | None:
    names = [each.name for each in op._schema.arguments]
    if "device" not in names:
        return None
    position = names.index("device")
    kind = str(op._schema.arguments[position].type)
    if kind != "Device?" and (kind != "Device" or keys & BACKENDS):
        return None
    layout = names.index("layout") if "layout" in names else None

    def kernel(*args: Any) -> Any:
        if layout is not None and args[layout] not in (None, devices.strided):
            raise NotImplementedError(f"opweave has only strided tensors, not {args[layout]}")
        if (place := args[position]) is None:
            if keys & BACKENDS:
                return op.routes[keys](*args)
            place = devices.get_default_device()
            args = (*args[:position], place, *args[position + 1 :])
        return op.routes[keys & ~BACKENDS | devices.backend_key(place)](*args)

    return kernel


def _build(op: OpOverload, keys: int) -> Kernel | None:
    kernel = _selecting(op, keys)
    if op.written and op.kernels.keys() != {Key.CompositeImplicitAutograd}:
        return watching_writes(op, kernel or op.routes[keys])
    return kernel


register_fallback(Key.BackendSelect.bit, Layer(_build))
