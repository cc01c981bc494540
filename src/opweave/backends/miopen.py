"""MIOpen, which is absent. Its flag is only kept."""

from contextlib import AbstractContextManager
from typing import Any

from opweave.backends.properties import PropModule, assign, flag_attribute, replace_module
from opweave.core.flags import Flag, scoped

_is_immediate = Flag("miopen.immediate", False)
immediate: bool


def set_flags(_immediate: bool | None = None) -> tuple[Any, ...]:
    return assign({_is_immediate: _immediate})


def flags(immediate: bool | None = False) -> AbstractContextManager[None]:
    return scoped({_is_immediate: immediate})


class MiopenModule(PropModule):
    immediate = flag_attribute(_is_immediate)


replace_module(__name__, MiopenModule)
