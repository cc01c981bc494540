"""Lets `len(x)`, `int(size)` and the like keep a size symbolic.

Python insists on a plain number from these built-ins, which would fix the size. So where a trace
finds one doing that, the module's calls of them go to stand-ins until the export ends. Only
direct calls are redirected: `isinstance(n, int)` and `dtype=int` keep their meaning.
"""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import ExitStack
from types import CellType, CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any

from opweave.core.symbolic import Symbolic, SymInt, sym_float, sym_int, sym_max, sym_min, sym_sqrt
from opweave.core.tensor import Tensor
from opweave.export.snapshots import global_names


def _len(value: Any, /) -> Any:
    return value.__len__() if isinstance(value, Tensor) else len(value)


def _conversion(plain: Callable[..., Any], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        is_symbolic = len(args) == 1 and not kwargs and isinstance(args[0], Symbolic)
        return symbolic(args[0]) if is_symbolic else plain(*args, **kwargs)

    return convert


def _extreme(plain: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        values = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
        if len(values) > 1 and not kwargs and all(type(x) in (int, SymInt) for x in values):
            return functools.reduce(symbolic, values)
        return plain(*args, **kwargs)

    return choose


def _isinstance(value: Any, kinds: Any, /) -> bool:
    """What these built-ins give must pass for the plain number."""
    is_symbolic = isinstance(value, Symbolic)
    return isinstance(value, kinds) or (
        is_symbolic and isinstance(value.node.original.kind(), kinds)
    )


def _type(*args: Any, **kwargs: Any) -> Any:
    is_symbolic = len(args) == 1 and isinstance(args[0], Symbolic)
    return args[0].node.original.kind if is_symbolic else type(*args, **kwargs)


class _Matcher(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return _isinstance(value, cls.__base__)


_FIXING = frozenset(("len", "int", "float", "max", "min", "math"))
_STAND_INS: dict[str, Any] = {
    "math": SimpleNamespace(sqrt=_conversion(math.sqrt, sym_sqrt)),
    "isinstance": _isinstance,
    "type": _type,
    **{f"case {kind.__name__}": _Matcher(kind.__name__, (kind,), {}) for kind in (int, float)},
    "len": _len,
    "int": _conversion(int, sym_int),
    "float": _conversion(float, sym_float),
    "max": _extreme(max, sym_max),
    "min": _extreme(min, sym_min),
}


class Site:
    """A module whose code should call the stand-ins."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope = scope

    def __hash__(self) -> int:
        return id(self.scope)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and other.scope is self.scope


def site_of(frame: FrameType) -> Site | None:
    """The site of a frame that asks about a size, if it may be doing so through a built-in."""
    code, is_ours = frame.f_code, str(frame.f_globals.get("__name__")).startswith("opweave.")
    if is_ours or _FIXING.isdisjoint(code.co_names):
        return None
    return Site(frame.f_globals) if frame.f_lasti in _fixing_calls(code) else None


@functools.lru_cache(256)
def _fixing_calls(code: CodeType) -> set[int]:
    """The offsets of the code's calls of those built-ins. A call starts where its name does."""
    steps = list(dis.get_instructions(code))
    places = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in steps]
    loads = (x.opname == "LOAD_GLOBAL" and x.argval in _FIXING for x in steps)
    starts = set(itertools.compress(places, loads))
    return {
        offset
        for (step, after), place in zip(itertools.pairwise(steps), places, strict=False)
        if "CALL" in step.opname and place in starts
        for offset in range(step.offset, after.offset)
    }


def _use(load: dis.Instruction, after: Sequence[dis.Instruction]) -> str | None:
    """The name of the stand-in that would suit this load of a global."""
    if after[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return "math" if (load.argval, after[0].argval) == ("math", "sqrt") else None
    if after[-1].opname == "MATCH_CLASS":
        return f"case {load.argval}"
    starts_a_call = load.arg is not None and load.arg % 2 == 1
    return load.argval if starts_a_call else None


def _redirected(code: CodeType, wanted: Set[str]) -> CodeType:
    names, text = list(code.co_names), bytearray(code.co_code)
    if any(each.removeprefix("case ") in names for each in wanted):
        steps = list(dis.get_instructions(code))
        for place, load in enumerate(steps):
            use = load.opname == "LOAD_GLOBAL" and _use(load, steps[place + 1 : place + 3])
            if use in wanted:
                if (name := f"<{use}>") not in names:
                    names.append(name)
                if (argument := 2 * names.index(name) + text[load.offset + 1] % 2) < 256:
                    text[load.offset + 1] = argument
    constants = (_redirected(x, wanted) if type(x) is CodeType else x for x in code.co_consts)
    return code.replace(co_code=bytes(text), co_names=tuple(names), co_consts=tuple(constants))


def _members(scopes: list[dict[str, Any]]) -> list[FunctionType]:
    """The functions that these modules hold, through their classes, decorators and closures."""
    names = {scope.get("__name__") for scope in scopes}
    pending, seen, found = [x for scope in scopes for x in scope.values()], set(), []
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if (kind := type(value)) is FunctionType:
            found.append(value)
            pending += value.__closure__ or ()
        elif kind in (CellType, staticmethod, classmethod, property):
            pending += gc.get_referents(value)
        elif issubclass(kind, type) and value.__module__ in names:
            pending += vars(value).values()
    return found


class Conversions(ExitStack):
    """Inside `with`, holds the modules that have been redirected."""

    def __init__(self) -> None:
        super().__init__()
        self._sites: set[Site] = set()

    def extend(self, sites: set[Site]) -> bool:
        """Redirect these modules too. Whether any was new, so that the trace should be repeated."""
        if not (scopes := [each.scope for each in sites - self._sites]):
            return False
        self._sites |= sites
        # The collector knows of closures too, but of nothing from before a `gc.freeze()`.
        for function in (*gc.get_referrers(*scopes), *_members(scopes)):
            if type(function) is FunctionType and Site(function.__globals__) in sites:
                self._redirect(function, _STAND_INS.keys())
        return True

    def redirect_type_tests(self, functions: Iterable[FunctionType]) -> None:
        """Let sizes pass for numbers in these. No trace would notice `isinstance(size, int)`."""
        for function in functions:
            names = global_names(function.__code__)
            if not names.isdisjoint(("int", "float", "bool", "Integral", "Real", "Number")):
                self._redirect(function, {"isinstance", "type", "case int", "case float"})

    def _redirect(self, function: FunctionType, names: Set[str]) -> None:
        scope = function.__globals__
        wanted = {name for name in names if scope.get(name.removeprefix("case "), math) is math}
        code = _redirected(function.__code__, wanted)
        if code != function.__code__:
            # These names can't be spelt in source code. They stay, as a closure made now may.
            vars(builtins).update({f"<{name}>": _STAND_INS[name] for name in names})
            self.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
