"""The classes of results that have named parts, such as `return_types.max`."""

from typing import Any

from opweave.core.dispatch.namespaces import find_packet
from opweave.core.dispatch.return_types import return_type


def __getattr__(name: str) -> Any:
    packet = find_packet("aten", name)
    for op in packet._overloads.values() if packet else ():
        fields = tuple(each.name for each in op._schema.returns)
        if len(fields) > 1 and all(fields):
            return return_type(name, fields)
    raise AttributeError(f"no operator {name!r} returns named results")
