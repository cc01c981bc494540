"""`Rebuilder`: the function that makes a trace's objects anew, and replays its side effects."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from opweave.capture import values
from opweave.capture.attributes import lacks
from opweave.capture.bytecode.frames import Unread
from opweave.capture.errors import Break
from opweave.capture.rules.objects import BLANK
from opweave.capture.script import Script, listed
from opweave.capture.tracer import Tracer
from opweave.capture.values import ATOMS, SYMBOLIC, is_a
from opweave.fake import FakeTensor

_FUNCTION_FIELDS = (
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
    *("__name__", "__qualname__", "__module__", "__doc__"),
)


def _set_fields(instance: Any, fields: dict[str, Any]) -> None:
    try:
        object.__setattr__(instance, "__dict__", fields)
    except (AttributeError, TypeError):  # A built-in class keeps the dict that it has.
        vars(instance).update(fields)


def _keeps_order(members: set[Any]) -> bool:
    """Whether a set is iterated as it is now after being made anew from its members."""
    items = list(set.__iter__(members))
    return all(a is b for a, b in zip(set(items), items, strict=True))


class Rebuilder(Script):
    """Its function takes `held`, which the guards read, and `outputs`, which the graph gave."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self.held: dict[str, int] = {}
        self.outputs: list[Any] = []
        self._made: dict[int, tuple[str, Any]] = {}
        # Objects are made first and filled afterwards, since they may refer to each other.
        self._unfilled: list[Callable[[], None]] = []
        self._last: list[str] = []

    def _hold(self, variable: str) -> str:
        return f"held[{self.held.setdefault(variable, len(self.held))}]"

    def name(self, value: Any) -> str:
        """An expression for what a value of the trace is in a real call."""
        if type(value) in ATOMS:
            return self.literal(value)
        if id(value) not in self._made:
            self._made[id(value)] = self._make(value), value
        return self._made[id(value)][0]

    def names(self, items: Any) -> str:
        return listed([self.name(each) for each in items])

    def _make(self, value: Any) -> str:
        tracer, kind = self._tracer, type(value)
        if kind is Unread:
            return self._hold(value.source.name)
        if (handle := tracer.handles.get(id(value)) or tracer.original(value)) is not None:
            return self._hold(handle.source.name)
        if kind in SYMBOLIC and value.node.hint is not None:
            return self._hold(tracer.guards.formula(value.node.expr))
        if kind is FakeTensor or kind in SYMBOLIC:
            self.outputs.append(value)
            return f"outputs[{len(self.outputs) - 1}]"
        if (
            values.is_constant(value)
            or is_a(value, values.PINNED)
            or values.is_builtin_function(value)
        ):
            return self.constant(value)
        return self.assign(self._construction(value))

    def _construction(self, value: Any) -> str:
        kind, constant = type(value), self.constant
        if kind is tuple:
            return self.names(value)
        if kind is slice:
            return f"slice{self.names((value.start, value.stop, value.step))}"
        if kind is MethodType:
            return f"{constant(MethodType)}{self.names((value.__func__, value.__self__))}"
        if kind is super:
            return f"super{self.names((value.__thisclass__, value.__self__))}"
        if kind is partial:
            keywords = ", ".join(
                f"{self.name(k)}: {self.name(v)}" for k, v in value.keywords.items()
            )
            made = (
                f"{constant(partial)}(*{self.names((value.func, *value.args))}, **{{{keywords}}})"
            )
        elif kind is FunctionType:
            code, scope = constant(value.__code__), constant(value.__globals__)
            closure = self.name(value.__closure__)
            made = f"{constant(FunctionType)}({code}, {scope}, None, None, {closure})"
        elif kind is CellType:
            made = f"{constant(CellType)}()"
        elif (base := values.builtin_base(kind)) is tuple:
            made = f"tuple.__new__({constant(kind)}, {self.names(tuple.__iter__(value))})"
        elif base in BLANK and (base is not set or _keeps_order(value)):
            made = f"{constant(base.__new__)}({constant(kind)})"
        else:
            born = self._tracer.births.get(id(value), (value, 0))[1]
            raise Break(f"a {kind.__name__} outlives the graph", step=born)
        self._unfilled.append(partial(self._fill, value))
        return made

    def _fill(self, value: Any) -> None:
        kind, name = type(value), self.name(value)
        if kind is FunctionType:
            for field in _FUNCTION_FIELDS:
                self.lines.append(f"{name}.{field} = {self.name(getattr(value, field))}")
            return
        if kind is CellType:
            if not lacks(vars(CellType)["cell_contents"], value):
                self.lines.append(f"{name}.cell_contents = {self.name(value.cell_contents)}")
            return
        if is_a(value, dict):
            base: Any = OrderedDict if is_a(value, OrderedDict) else dict
            for key, item in base.items(value):
                self._call(base.__setitem__, value, key, item)
        elif is_a(value, (list, set)):
            base = list if is_a(value, list) else set
            self._call(list.extend if base is list else set.update, value, (*base.__iter__(value),))
        if kind.__dictoffset__:
            fields = object.__getattribute__(value, "__dict__")
            self._last.append(f"{self.constant(_set_fields)}{self.names((value, fields))}")
        for base in kind.__mro__:
            if base is defaultdict or not values.is_builtin(base):
                for slot in vars(base).values():
                    if type(slot) is MemberDescriptorType and not lacks(slot, value):
                        self._call(slot.__set__, value, slot.__get__(value))

    def _call(self, function: Any, *args: Any) -> None:
        self.lines.append(f"{self.constant(function)}{self.names(args)}")

    def finish(self, result: Any) -> Callable[..., Any]:
        returned = self.name(result)
        effects = [f"{self.constant(f)}{self.names(args)}" for f, *args in self._tracer.effects]
        while self._unfilled:
            self._unfilled.pop()()
        self.lines += [*self._last, *effects, f"return {returned}"]
        return self.function("rebuild", "held, outputs")
