"""`classes.<namespace>.<Name>`: the subclasses of `ScriptObject`, by the names that schemas use."""

from types import SimpleNamespace as _SimpleNamespace

from opweave.core.dispatch.namespaces import ops as _ops
from opweave.core.dispatch.script_objects import script_classes as _script_classes

load_library = _ops.load_library
loaded_libraries = _ops.loaded_libraries


def __getattr__(namespace: str) -> _SimpleNamespace:
    members = {
        name.removeprefix(f"{namespace}."): kind
        for name, kind in _script_classes.items()
        if name.startswith(f"{namespace}.")
    }
    if not members:
        raise AttributeError(f"no script class is in the namespace {namespace!r}")
    return _SimpleNamespace(**members)
