"""Finds the names under `torch` that a syntax tree uses, through its imports and scopes."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_ROOTS = {"torch": "torch", "opweave": "torch", "torchgen": "torchgen"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FORGIVEN_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}
# What a module or a notebook has without binding it.
_PREDEFINED = {*vars(builtins), "display", "get_ipython", "In", "Out"}
_DEVICES = {"cuda", "mps", "xpu", "cudnn", "accelerator"}
# The types of variables are unknown, so only methods that no other common type has are looked for.
_DISTINCTIVE_METHODS = {
    *("to_sparse", "to_sparse_coo", "to_sparse_csr", "to_sparse_csc", "to_sparse_bsr"),
    *("to_sparse_bsc", "is_coalesced", "crow_indices", "ccol_indices", "sparse_mask"),
    *("sparse_resize_", "to_mkldnn", "to_padded_tensor", "record_stream", "chalf"),
    *("refine_names", "align_to", "align_as"),
}


class Use(NamedTuple):
    line: int
    column: int
    name: str
    guarded: bool
    # For a name from one of several star imports: what else it may be.
    alternatives: tuple[str, ...] = ()


class _Binding(NamedTuple):
    line: int
    # The dotted name that was imported, the expression that was assigned, or None for any other.
    value: str | ast.expr | None


@dataclass
class _Scope:
    parent: _Scope | None = None
    is_class: bool = False
    bindings: dict[str, list[_Binding]] = field(default_factory=dict)

    def bind(self, name: str, line: int, value: str | ast.expr | None = None) -> None:
        self.bindings.setdefault(name, []).append(_Binding(line, value))

    def nested(self, is_class: bool) -> _Scope:
        return _Scope(self.parent if self.is_class else self, is_class)

    def resolve(self, node: ast.expr) -> str | None:
        """The name under `torch` that an expression stands for."""
        scope: _Scope | None = self
        attributes: list[str] = []
        followed = set()
        while node not in followed:
            followed.add(node)
            if isinstance(node, ast.Attribute):
                attributes.append(node.attr)
                node = node.value
                continue
            if not isinstance(node, ast.Name):
                break
            while scope and node.id not in scope.bindings:
                scope = scope.parent
            value = scope and _value_at(scope.bindings[node.id], node.lineno, scope is self)
            if not isinstance(value, ast.expr):
                return ".".join([value, *reversed(attributes)]) if value else None
            node = value
        return None


def _value_at(bindings: list[_Binding], line: int, is_local: bool) -> str | ast.expr | None:
    if len(bindings) == 1:
        return bindings[0].value
    earlier = [each for each in bindings if each.line < line and is_local]
    value = max(earlier or bindings, key=lambda each: each.line).value
    return value if isinstance(value, str) else None  # An assignment may be one of two branches.


def _under_torch(module: str) -> str | None:
    top, dot, rest = module.partition(".")
    return _ROOTS[top] + dot + rest if top in _ROOTS else None


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[ast.alias, str | None]]:
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield alias, _under_torch(alias.name)
        else:
            name = f"{node.module}.{alias.name}".removesuffix(".*")
            yield alias, None if node.level else _under_torch(name)


def _is_probe(test: ast.expr) -> bool:
    """Whether a condition holds only where a name or an accelerator exists."""
    match test:
        case ast.BoolOp(ast.And(), values):
            return any(map(_is_probe, values))
        case ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING" | "is_cuda"):
            return True
        case ast.Call(ast.Name("hasattr"), [ast.Name("torch") | ast.Attribute(), _]):
            return ast.unparse(test.args[0]).partition(".")[0] == "torch"
        case ast.Call(ast.Attribute(ast.Attribute(attr=device), "is_available")):
            return device in _DEVICES
        case ast.Compare(_, [ast.Eq()], [ast.Constant(str(device))]):
            return device in _DEVICES
    return False


def _forgives(handler: ast.ExceptHandler) -> bool:
    caught = ast.walk(handler.type) if handler.type else ()
    names = {each.id for each in caught if isinstance(each, ast.Name)}
    return bool(names & _FORGIVEN_ERRORS) and not isinstance(handler.body[-1], ast.Raise)


def _guarded_children(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.If(test, body) if _is_probe(test):
            return [*body]
        case ast.IfExp(test, body) if _is_probe(test):
            return [body]
        case ast.BoolOp(ast.And(), [first, *rest]) if _is_probe(first):
            return [*rest]
        case ast.Try(body, handlers) if any(map(_forgives, handlers)):
            return [*body]
    return []


def _walk(tree: ast.Module) -> Iterator[tuple[ast.AST, _Scope, bool]]:
    """Each node, parents first, with its scope and whether a guard covers it."""
    pending: list[tuple[ast.AST, _Scope, bool]] = [(tree, _Scope(), False)]
    while pending:
        node, scope, guarded = pending.pop()
        yield node, scope, guarded
        children, covered = list(ast.iter_child_nodes(node)), set(_guarded_children(node))
        inner, inside = scope, set[ast.AST]()
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            inner = scope.nested(isinstance(node, ast.ClassDef))
            inside.update(node.body if isinstance(node.body, list) else [node.body])
        elif isinstance(node, _COMPREHENSIONS):
            inner, inside = scope.nested(False), set(children)
        if isinstance(node, _FUNCTIONS):
            for each in ast.iter_child_nodes(node.args):
                if isinstance(each, ast.arg):
                    inner.bind(each.arg, 0)
        pending += [
            (child, inner if child in inside else scope, guarded or child in covered)
            for child in children
        ]


def _bind_names(nodes: list[tuple[ast.AST, _Scope, bool]]) -> None:
    handled = set()
    for node, scope, _ in nodes:
        match node:
            case ast.Import() | ast.ImportFrom():
                for alias, name in _imports(node):
                    if isinstance(node, ast.Import) and not alias.asname:
                        name = name and name.partition(".")[0]
                    scope.bind(alias.asname or alias.name.partition(".")[0], node.lineno, name)
            case ast.Assign([ast.Name() as target], value):
                handled.add(target)
                # `torch = None` is what programs do when the import fails.
                if not (isinstance(value, ast.Constant) and value.value is None):
                    scope.bind(target.id, node.lineno, value)
            case ast.Name(name, ast.Store()) if node not in handled:
                scope.bind(name, node.lineno)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                scope.bind(name, node.lineno)


def _starred(nodes: list[tuple[ast.AST, _Scope, bool]]) -> list[str]:
    """The modules that unbound names come from. None are known after another library's `*`."""
    stars = sorted(
        (-node.lineno, name or "")
        for node, _, _ in nodes
        if isinstance(node, ast.ImportFrom)
        for alias, name in _imports(node)
        if alias.name == "*"
    )
    return [name for _, name in stars] if all(name for _, name in stars) else []


def _bound_anywhere(nodes: list[tuple[ast.AST, _Scope, bool]]) -> set[str]:
    """Also by `global`, `except`, `match` and the like, which scopes don't follow."""
    names = {
        node.id
        for node, _, _ in nodes
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    }
    fields = (getattr(node, each, None) for node, _, _ in nodes for each in ("name", "rest"))
    return names | {each for each in fields if isinstance(each, str)}


def find_uses(tree: ast.Module) -> Iterator[Use]:
    nodes = list(_walk(tree))
    _bind_names(nodes)
    imports_torch = any(
        name
        for node, _, _ in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for _, name in _imports(node)
    )
    if not imports_torch:
        return
    if starred := _starred(nodes):
        used = {node.id for node, _, _ in nodes if isinstance(node, ast.Name)}
        module = nodes[0][1]
        for free in used - _bound_anywhere(nodes) - _PREDEFINED - module.bindings.keys():
            if not free.startswith("_"):
                module.bind(free, 0, f"*.{free}")
    prefixes = set()
    for node, scope, guarded in nodes:
        name = None
        match node:
            case ast.Import() | ast.ImportFrom():
                for alias, imported in _imports(node):
                    if imported:
                        yield Use(alias.lineno, alias.col_offset, imported, guarded)
            case ast.Attribute(holder, attribute, ast.Load()):
                name = None if node in prefixes else scope.resolve(node)
                prefixes.add(holder)
                if attribute in _DISTINCTIVE_METHODS and not scope.resolve(node):
                    line = node.end_lineno or node.lineno
                    yield Use(line, node.col_offset, f"torch.Tensor.{attribute}", guarded)
            case ast.Name(ctx=ast.Load()) if node not in prefixes:
                name = scope.resolve(node)
            case ast.Call(ast.Name("getattr"), [holder, ast.Constant(str(attribute))]):
                name = (name := scope.resolve(holder)) and f"{name}.{attribute}"
        if name and isinstance(node, ast.expr):
            first, *others = [name.replace("*", x, 1) for x in starred if name[0] == "*"] or [name]
            yield Use(node.lineno, node.col_offset, first, guarded, tuple(others))
