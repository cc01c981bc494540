"""Registering a module's parameters, buffers and children, and finding them as attributes."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

from opweave.core.portable import Portable
from opweave.core.tensor import Tensor
from opweave.nn.parameter import Buffer, Parameter

Hook = Callable[..., Any]
HookTable = OrderedDict[int, Any]
TABLES = ("_parameters", "_buffers", "_modules")
# Called as `hook(module, name, member)` by every module; each may return another member.
registration_hooks: dict[str, HookTable] = {table: OrderedDict() for table in TABLES}


class Shortcut:
    """Stands on a class for a member's name, sparing `module.name` a failed lookup.

    It reads the module's table every time, so libraries may write to the tables directly. When
    it finds nothing, or is inherited, the lookup goes on as though it were not there.
    """

    __slots__ = ("owner", "table", "name")

    def __init__(self, owner: type, table: str, name: str) -> None:
        self.owner, self.table, self.name = owner, table, name

    def __get__(self, module: Any, owner: type) -> Any:
        if owner is self.owner and module is not None:
            fields = module.__dict__
            if self.table in fields and self.name in (members := fields[self.table]):
                return members[self.name]
        return getattr(super(self.owner, owner if module is None else module), self.name)


class Members(Portable):
    """The three tables of a module, behind ordinary attribute syntax."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    # False for containers, whose members' names are data.
    _has_shortcuts: ClassVar[bool] = True

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. `None` reserves the name, and is left out of `parameters()`."""
        self._check_member("_parameters", name, param, Parameter, "Parameter")
        if param is not None and param.grad_fn is not None:
            raise ValueError(f"parameter '{name}' must be a leaf, not the result of an operation")
        self._store_member("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. Only a persistent buffer is in `state_dict()`."""
        self._check_member("_buffers", name, tensor, Tensor, "Tensor")
        self._store_member("_buffers", name, tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: "Members | None") -> None:
        """Add a child."""
        self._check_member("_modules", name, module, Members, "Module")
        self._store_member("_modules", name, module)

    def register_module(self, name: str, module: "Members | None") -> None:
        """Add a child, as `add_module` does."""
        self.add_module(name, module)

    def _require_tables(self, name: str) -> None:
        if "_modules" not in self.__dict__:
            raise AttributeError(f"cannot assign '{name}' before Module.__init__() call")

    def _check_member(self, table: str, name: str, value: Any, kind: type, noun: str) -> None:
        self._require_tables(name)
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name can't be empty or contain \".\", got {name!r}")
        if name not in self.__dict__[table] and hasattr(self, name):
            raise KeyError(f"attribute '{name}' already exists")
        _check_kind(name, value, kind, noun)

    def _store_member(self, table: str, name: str, value: Any) -> None:
        for hook in registration_hooks[table].values():
            if (replacement := hook(self, name, value)) is not None:
                value = replacement
        self.__dict__[table][name] = value
        owner = type(self)
        if name in owner.__dict__ or not (owner._has_shortcuts and name.isidentifier()):
            return
        inherited = (base.__dict__[name] for base in owner.__mro__ if name in base.__dict__)
        if owner.__getattr__ is _find_member and all(type(each) is Shortcut for each in inherited):
            type.__setattr__(owner, name, Shortcut(owner, table, name))

    def _vacate(self, name: str, keep: str) -> None:
        """Free a name for a member of the table `keep`, where it retains its position."""
        self._require_tables(name)
        self.__dict__.pop(name, None)
        self._non_persistent_buffers_set.discard(name)
        for table in TABLES:
            if table != keep and name in self.__dict__[table]:
                del self.__dict__[table][name]

    def __getattr__(self, name: str) -> Any:
        fields = self.__dict__
        for table in TABLES:
            if table in fields and name in fields[table]:
                return fields[table][name]
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self.__dict__
        is_tensor = isinstance(value, Tensor)
        if is_tensor and isinstance(value, Parameter):
            self._vacate(name, keep="_parameters")
            self.register_parameter(name, value)
        elif name in fields.get("_parameters", ()):
            _check_kind(name, value, Parameter, "Parameter")
            self.register_parameter(name, value)
        elif isinstance(value, Members):
            self._vacate(name, keep="_modules")
            self._store_member("_modules", name, value)
        elif name in fields.get("_modules", ()):
            _check_kind(name, value, Members, "Module")
            self._store_member("_modules", name, value)
        elif is_tensor and isinstance(value, Buffer):
            self.register_buffer(name, value, value.persistent)
        elif name in fields.get("_buffers", ()):
            self.register_buffer(name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        for table in TABLES:
            if name in self.__dict__.get(table, ()):
                del self.__dict__[table][name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        names = {*self.__dict__, *self._parameters, *self._buffers, *self._modules}
        for base in type(self).__mro__:
            names.update(name for name, each in vars(base).items() if type(each) is not Shortcut)
        return sorted(name for name in names if not name[0].isdigit())


_find_member = Members.__getattr__


def _check_kind(name: str, value: Any, kind: type, noun: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"cannot assign '{type(value).__name__}' as '{name}' ({noun} or None expected)"
        )
