"""A generated function. Only the `repr` of a plain string or integer becomes part of its text."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


class Script:
    def __init__(self, scope: dict[str, Any] | None = None) -> None:
        self.lines: list[str] = []
        self._scope = dict(scope or {})
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        """The name under which the function finds this very object."""
        if id(value) not in self._names:
            name = self._names[id(value)] = f"k{len(self._scope)}"
            self._scope[name] = value
        return self._names[id(value)]

    def is_constant(self, name: str, value: Any) -> bool:
        """Whether `name` stands for this object. Unlike `constant`, it keeps nothing alive."""
        return self._names.get(id(value)) == name

    def literal(self, value: Any) -> str:
        """An expression for a value that is equal to this one."""
        kind = type(value)
        if value is None or kind in (str, bool) or (kind is int and abs(value) < 1 << 64):
            return repr(value)
        return self.constant(value)

    def assign(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def function(self, name: str, parameters: str) -> Callable[..., Any]:
        """The function whose body is `lines`. The first of them is its line 2."""
        text = "\n    ".join([f"def {name}({parameters}):", *self.lines])
        exec(compile(text, f"<capture {name}>", "exec"), self._scope)
        function: Callable[..., Any] = self._scope.pop(name)
        return function


def listed(expressions: Iterable[str]) -> str:
    """The text of a tuple."""
    return f"({''.join(f'{each}, ' for each in expressions)})"
