"""Graphs as PyTorch pickles them: the source of `forward`, and the imports that it needs."""

from __future__ import annotations

import ast
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import opweave
from opweave.fx.graph import Graph
from opweave.fx.proxy import GraphAppendingTracer, Proxy


def _is_torch(module: str) -> bool:
    return module.partition(".")[0] == "torch"


def import_block(scope: Mapping[str, Any]) -> str | None:
    """Statements that define the globals of generated code, unless one can't be imported."""
    lines = []
    for alias, value in scope.items():
        if isinstance(value, ModuleType):
            lines.append(f"import {'torch' if value is opweave else value.__name__} as {alias}")
            continue
        module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        if getattr(sys.modules.get(module), name, None) is not value or value is None:
            return None
        module, name = opweave.serialization.names.name_in_file(value, name) or (module, name)
        lines.append(f"from {module} import {name} as {alias}")
    return "".join(f"{line}\n" for line in lines)


def _imported(module: str, name: str | None = None) -> Any:
    if not _is_torch(module):
        found = importlib.import_module(module)
        return found if name is None else getattr(found, name)
    if name is None and module != "torch":
        module, _, name = module.rpartition(".")
    return opweave if name is None else opweave.serialization.names.resolve(module, name)


def _globals_of(block: str, used: set[str]) -> dict[str, Any]:
    """Only what is `used`: PyTorch always lists some modules of its own."""
    scope: dict[str, Any] = {}
    for statement in ast.parse(block).body:
        match statement:
            case ast.Import(names=[ast.alias(name=module, asname=alias)]):
                if (bound := alias or module.partition(".")[0]) in used:
                    if not _is_torch(module):
                        importlib.import_module(module)
                    scope[bound] = _imported(module if alias else bound)
            case ast.ImportFrom(module=str(module), names=[ast.alias(name=name, asname=alias)]):
                if (alias or name) in used:
                    scope[alias or name] = _imported(module, name)
            case _:
                exec(ast.unparse(statement), scope)
    return scope


def _path(expression: ast.expr) -> list[str]:
    """The parts of a dotted name. For any other expression, the first is empty."""
    match expression:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=owner, attr=name):
            return [*_path(owner), name]
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name))]):
            return [*_path(owner), name]
    return [""]


class _Reader:
    """Makes a node of each statement. Tracing would instead run the calls that take no input."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope, self.tracer = scope, GraphAppendingTracer(Graph())

    def value(self, expression: ast.expr) -> Any:
        return eval(compile(ast.Expression(expression), "<graph>", "eval"), self.scope)

    def function(self, expression: ast.expr) -> Any:
        first, *rest = path = _path(expression)
        if rest and self.scope.get(first) is opweave and rest[0] != "ops":
            try:
                return self.value(expression)
            except AttributeError:  # It is in one of PyTorch's inner modules.
                return opweave.serialization.names.resolve(".".join(path[:-1]), path[-1])
        return self.value(expression)

    def inputs(self, arguments: ast.arguments) -> None:
        def add(name: str, default: ast.expr | None = None, stars: str = "") -> Proxy:
            args = () if default is None else (self.value(default),)
            self.scope[name] = self.tracer.create_proxy("placeholder", stars + name, args, {}, name)
            return self.scope[name]

        positional = arguments.args[1:]
        missing = [None] * (len(positional) - len(arguments.defaults))
        for each, default in zip(positional, [*missing, *arguments.defaults], strict=True):
            add(each.arg, default)
        if arguments.vararg:
            add(arguments.vararg.arg, stars="*")
        for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            add(each.arg, default).node.meta["keyword_only"] = True
        if arguments.kwarg:
            add(arguments.kwarg.arg, stars="**")

    def result(self, expression: ast.expr, name: str) -> Any:
        create = self.tracer.create_proxy
        if (path := _path(expression))[0] == "self":
            return create("get_attr", ".".join(path[1:]), (), {}, name)
        if not isinstance(expression, ast.Call):
            return self.value(expression)
        args = [self.value(each) for each in expression.args]
        kwargs: dict[str, Any] = {}
        for each in expression.keywords:
            given = self.value(each.value)
            kwargs.update({each.arg: given} if each.arg else given)
        first, *rest = _path(expression.func)
        if first == "self":
            return create("call_module", ".".join(rest), args, kwargs, name)
        if len(rest) == 1 and isinstance(owner := self.scope.get(first), Proxy):
            return create("call_method", rest[0], (owner, *args), kwargs, name)
        return create("call_function", self.function(expression.func), args, kwargs, name)

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Return(value=ast.expr() as value):
                self.tracer.graph.output(self.tracer.create_arg(self.value(value)))
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                self.scope[name] = found = self.result(value, name)
                if isinstance(found, Proxy):
                    found.node.name = name
            case _:
                exec(ast.unparse(statement), self.scope)


def graph_of(source: str, block: str) -> Graph:
    """The graph whose code is `source`."""
    (forward,) = (each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef))
    used = {each.id for each in ast.walk(forward) if isinstance(each, ast.Name)}
    reader = _Reader(_globals_of(block, used))
    reader.inputs(forward.args)
    for statement in forward.body:
        reader.read(statement)
    return reader.tracer.graph
