"""The `opt_einsum` package, which `einsum` does not use. It can only be switched off."""

from collections.abc import Iterator
from contextlib import contextmanager

from opweave.backends.properties import ContextProp, PropModule, replace_module
from opweave.core.absent_devices import is_available

__all__ = ["flags", "get_opt_einsum", "is_available", "set_flags"]

enabled: bool
strategy: None


def get_opt_einsum() -> None:
    return None


def set_flags(_enabled: bool | None = None, _strategy: str | None = None) -> tuple[bool, None]:
    if _enabled or _strategy is not None:
        asked = "enabled=True" if _enabled else f"strategy={_strategy!r}"
        raise ValueError(f"can't set {asked}: opweave does not use opt_einsum")
    return False, None


@contextmanager
def flags(enabled: bool | None = None, strategy: str | None = None) -> Iterator[None]:
    set_flags(enabled, strategy)
    yield


class OptEinsumModule(PropModule):
    enabled = ContextProp(is_available, set_flags)
    strategy = ContextProp(lambda: None, lambda strategy: set_flags(None, strategy))


replace_module(__name__, OptEinsumModule)
