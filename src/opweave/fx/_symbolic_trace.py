"""`symbolic_trace`: runs Python code on proxies, and keeps what was done to them as a graph."""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from opweave._interrupts import Undo
from opweave.core import pytree
from opweave.core.dispatch.script_objects import ScriptObject
from opweave.core.tensor import Tensor
from opweave.fx.graph import Graph
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Argument, has_side_effect
from opweave.fx.proxy import Deferred, Proxy, TraceError, TracerBase, proxies_in
from opweave.native.locks import awaited_lock
from opweave.nn.modules import Sequential
from opweave.nn.modules.module import Module
from opweave.nn.parameter import Parameter

# In `concrete_args`, a leaf that is traced after all.
PH: Any = object()
_MISSING = object()
_wrapped: dict[tuple[int, str], dict[str, Any]] = {}
# Tracing patches what all threads share, so traces take turns.
_turn = awaited_lock()
_running: dict[int, Tracer] = {}


def is_fx_tracing() -> bool:
    """Whether this thread is inside `symbolic_trace`."""
    return threading.get_ident() in _running


is_fx_symbolic_tracing = is_fx_tracing


def wrap(fn_or_name: Any) -> Any:
    """Have tracing record the calling module's calls to a global function, and not enter it."""
    if not (isinstance(fn_or_name, str) or hasattr(fn_or_name, "__name__")):
        raise RuntimeError(f"wrap needs a function or its name, not {fn_or_name!r}")
    frame = sys._getframe(1)
    if frame.f_code.co_name != "<module>":
        raise NotImplementedError("wrap must be called at the top level of a module")
    name = fn_or_name if isinstance(fn_or_name, str) else fn_or_name.__name__
    _wrapped[id(frame.f_globals), name] = frame.f_globals
    return fn_or_name


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Any:
        if proxies := proxies_in((args, kwargs)):
            return proxies[0].tracer.create_proxy("call_function", function, args, kwargs)
        return function(*args, **kwargs)

    return record


@has_side_effect
def check_specialized(value: Any, expected: Any, name: str) -> None:
    """Refuse an argument that differs from the one that a graph was traced with."""
    if not (value is expected or (not isinstance(value, Tensor) and value == expected)):
        raise AssertionError(f"{name} was traced as {expected!r}, but is {value!r}")


class Tracer(TracerBase):
    """Traces a module or function. Subclass it to choose which modules stay whole."""

    # Whether work on buffers alone is recorded. Otherwise its result becomes a constant.
    proxy_buffer_attributes = False

    def __init__(
        self,
        autowrap_modules: Iterable[ModuleType] = (math,),
        autowrap_functions: Iterable[Callable[..., Any]] = (),
    ) -> None:
        self._autowrap_modules = tuple(autowrap_modules)
        members = [vars(each).values() for each in self._autowrap_modules]
        self._autowrapped = {
            id(f) for fs in (*members, autowrap_functions) for f in fs if callable(f)
        }
        self.root = Module()
        self._paths: dict[int, str] = {}
        self._indices = defaultdict[str, Iterator[int]](itertools.count)
        self._undo = Undo()
        self._searched: set[int] = set()

    def _set_root(self, root: Module) -> None:
        self.root, self._paths = root, {}
        self._indices.clear()
        for path, module in root.named_modules():
            self._paths[id(module)] = path
            members = {**vars(module), **module._buffers, **module._parameters}
            for name, value in members.items():
                if isinstance(value, Tensor | ScriptObject):
                    self._paths.setdefault(id(value), f"{path}.{name}".removeprefix("."))

    def path_of(self, value: Any, prefix: str) -> str:
        """Where the root holds `value`, which is put there under a new name if it is nowhere."""
        if id(value) not in self._paths:
            names = (f"{prefix}{index}" for index in self._indices[prefix])
            name = self._paths[id(value)] = next(n for n in names if not hasattr(self.root, n))
            vars(self.root)[name] = value
        return self._paths[id(value)]

    def create_arg(self, a: Any) -> Argument:
        if isinstance(a, Tensor | ScriptObject | Module):
            kind = "param" if isinstance(a, Parameter) else "tensor"
            prefix = f"_{kind if isinstance(a, Tensor) else 'object'}_constant"
            return self.create_node("get_attr", self.path_of(a, prefix), (), {})
        return super().create_arg(a)

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        """Whether a call to `m` is one node. By default, so are those to `nn`'s own layers."""
        is_built_in = type(m).__module__.startswith(("opweave.nn.", "opweave.ao.", "torch.nn."))
        return is_built_in and not isinstance(m, Sequential)

    def path_of_module(self, mod: Module) -> str:
        if id(mod) not in self._paths:
            raise NameError(f"{type(mod).__name__} is called, but is not a submodule of the root")
        return self._paths[id(mod)]

    def call_module(
        self,
        m: Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Record a call to a leaf module, or trace through any other."""
        if self.is_leaf_module(m, path := self.path_of_module(m)):
            return self.create_proxy("call_module", path, args, kwargs)
        self._autowrap(getattr(m.forward, "__globals__", {}))
        return forward(*args, **kwargs)

    def _autowrap(self, scope: dict[str, Any]) -> None:
        if id(scope) not in self._searched:
            self._searched.add(id(scope))
            for name, value in list(scope.items()):
                if id(value) in self._autowrapped and not name.startswith("_"):
                    self._undo.set_item(scope, name, _recorded(value))

    def _patch_modules(self) -> None:
        thread, plain_call = threading.get_ident(), Module.__call__

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            forward = functools.partial(plain_call, module)
            if threading.get_ident() != thread:
                return forward(*args, **kwargs)
            return self.call_module(module, forward, args, kwargs)

        self._undo.callback(setattr, Module, "__call__", plain_call)
        Module.__call__ = call  # type: ignore[method-assign, assignment]
        stand_ins: dict[int, Proxy] = {}
        for module in self.root.modules():
            for table in (module._parameters, module._buffers)[: 1 + self.proxy_buffer_attributes]:
                for name, tensor in list(table.items()):
                    if isinstance(tensor, Tensor):
                        make = functools.partial(
                            self.create_proxy, "get_attr", self._paths[id(tensor)], (), {}
                        )
                        proxy = stand_ins.setdefault(id(tensor), Deferred(self, make))
                        self._undo.set_item(table, name, proxy)

    def _argument(self, parameter: inspect.Parameter) -> Proxy:
        name, kind = parameter.name, parameter.kind
        stars = "*" * (kind is parameter.VAR_POSITIONAL) + "**" * (kind is parameter.VAR_KEYWORD)
        default = () if parameter.default is parameter.empty else (parameter.default,)
        proxy = self.proxy(self.create_node("placeholder", stars + name, default, {}, name))
        if kind is parameter.KEYWORD_ONLY:
            proxy.node.meta["keyword_only"] = True
        return proxy

    def _specialized(self, proxy: Any, value: Any, name: str) -> Any:
        def leaf(path: Any, fixed: Any) -> Any:
            if isinstance(fixed, Tensor):
                return fixed
            found = pytree.key_get(proxy, path)
            if fixed is PH:
                return found
            if fixed is None or isinstance(fixed, int | float | str):
                self.create_proxy("call_function", check_specialized, (found, fixed, name), {})
            return fixed

        if isinstance(value, tuple | list | dict):
            length = self.create_proxy("call_function", len, (proxy,), {})
            checked = (length, len(value), f"the length of {name}")
            self.create_proxy("call_function", check_specialized, checked, {})
        return pytree.tree_map_with_path(leaf, value)

    def _run(self, function: Callable[..., Any], concrete: Mapping[str, Any]) -> Any:
        signature = inspect.signature(function)
        if unknown := concrete.keys() - signature.parameters.keys():
            raise RuntimeError(f"concrete_args names {sorted(unknown)}, which are no parameters")
        given: Any = {name: self._argument(p) for name, p in signature.parameters.items()}
        for name, parameter in signature.parameters.items():
            if name in concrete:
                given[name] = self._specialized(given[name], concrete[name], name)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                raise TraceError(f"give the length of *{name} in concrete_args, as (fx.PH, fx.PH)")
            elif parameter.kind is parameter.VAR_KEYWORD:
                given[name] = self._specialized(given[name], {}, name)
        bound = inspect.BoundArguments(signature, given)
        return function(*bound.args, **bound.kwargs)

    def trace(self, root: Any, concrete_args: Mapping[str, Any] | None = None) -> Graph:
        """The graph of a module's `forward`, or of a function. It refers to `self.root`."""
        is_module = isinstance(root, Module)
        function = root.forward if is_module else root
        self._set_root(root if is_module else Module())
        self.graph, self._searched = Graph(), set()
        with _turn, self._undo:
            self._undo.set_item(_running, threading.get_ident(), self)
            self._patch_modules()
            for (_, name), scope in _wrapped.items():
                if (found := scope.get(name, getattr(builtins, name, _MISSING))) is not _MISSING:
                    self._undo.set_item(scope, name, _recorded(found))
            for scope in (getattr(function, "__globals__", {}), *map(vars, self._autowrap_modules)):
                self._autowrap(scope)
            result = self._run(function, concrete_args or {})
            self.create_node("output", "output", (self.create_arg(result),), {})
        return self.graph


def symbolic_trace(root: Any, concrete_args: Mapping[str, Any] | None = None) -> GraphModule:
    """A module that does what `root` does. `concrete_args` fixes arguments, so code may branch."""
    tracer = Tracer()
    graph = tracer.trace(root, concrete_args)
    return GraphModule(tracer.root, graph, getattr(root, "__name__", type(root).__name__))
