"""Objects whose pickles have PyTorch's attributes, of today and of its older releases."""

from collections.abc import Mapping
from typing import Any, ClassVar


def defaults(**values: object) -> Mapping[str, object]:
    return values


class Portable:
    """Pickles its `__dict__`, adjusted as its class declares."""

    # What PyTorch stores, and we compute as properties or do without.
    _derived_fields: ClassVar[tuple[str, ...]] = ()
    # What older pickles lack, with the value that gives their behaviour.
    _later_fields: ClassVar[Mapping[str, object]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {name: getattr(self, name) for name in self._derived_fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({k: v for k, v in state.items() if k not in self._derived_fields})
        for name, value in self._later_fields.items():
            if not hasattr(self, name):
                self.__dict__[name] = value
