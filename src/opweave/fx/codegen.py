"""Writes a graph as a Python function.

Only checked identifiers and the `repr` of built-in values become source text. Everything else
reaches the function through its globals.
"""

from __future__ import annotations

import builtins
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import opweave
from opweave.core import devices, dtypes, pytree
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.tensor import Tensor
from opweave.fx.naming import Namespace, is_plain_name, name_for, qualified_name
from opweave.fx.node import Node

BINARY = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.matmul: "@",
    operator.lshift: "<<",
    operator.rshift: ">>",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
}
COMPARISONS = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
UNARY: dict[Any, str] = {operator.neg: "-", operator.pos: "+", operator.invert: "~"}
_INFIX: dict[Any, str] = BINARY | COMPARISONS
_MODULES = {"torch": opweave, "operator": operator, "math": math}
_SYMBOLIC = (SymInt, SymFloat, SymBool)


class PythonCode(NamedTuple):
    src: str
    globals: dict[str, Any]


class TreeSignature(NamedTuple):
    """How a graph with flat inputs and outputs is called with trees of them."""

    names: tuple[str, ...]
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec


def _resolves(path: str, value: Any) -> bool:
    first, *rest = parts = path.split(".")
    found = _MODULES.get(first) if rest else getattr(builtins, first, None)
    for name in rest:
        found = getattr(found, name, None)
    return found is value and all(map(is_plain_name, parts))


def _annotation(node: Node) -> str:
    value: Any = node.meta.get("val", node.meta.get("tensor_meta"))
    if isinstance(value, _SYMBOLIC):
        return f": {f'Sym({value})'!r}"
    if isinstance(value, Tensor) or hasattr(value, "memory_format"):
        text = f"{value.dtype.name}[{', '.join(map(str, value.shape))}]"
        for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")):
            text = short + text.removeprefix(long) if text.startswith(long) else text
        return f": {text!r}"
    return ""


class Writer:
    def __init__(self, nodes: Sequence[Node], root: str, verbose: bool) -> None:
        if not is_plain_name(root):
            raise ValueError(f"{root!r} can't name the root module")
        self.nodes, self.root, self.verbose = nodes, root, verbose
        self.namespace = Namespace([root])
        self.names = {node: self.namespace.create_name(node.name) for node in nodes}
        self.globals: dict[str, Any] = dict(_MODULES)
        self._spelled: dict[int, str] = {}

    def constant(self, value: Any, hint: str = "constant") -> str:
        if id(value) not in self._spelled:
            name = self._spelled[id(value)] = self.namespace.create_name(f"_{hint}")
            self.globals[name] = value
        return self._spelled[id(value)]

    def function(self, target: Any) -> str:
        if id(target) not in self._spelled:
            name = qualified_name(target)
            for path in (name, f"torch.nn.functional.{name.rpartition('.')[2]}"):
                if _resolves(path, target):
                    self._spelled[id(target)] = path
                    break
        return self.constant(target, name_for(target))

    def value(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Node):
            if value not in self.names:
                raise RuntimeError(f"{value} is used, but is not in the graph")
            return self.names[value]
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind is tuple:
            return f"({self.listed(value)}{',' * (len(value) == 1)})"
        if kind is list:
            return f"[{self.listed(value)}]"
        if kind is dict:
            return f"{{{', '.join(f'{self.value(k)}: {self.value(v)}' for k, v in value.items())}}}"
        if kind is slice:
            return f"slice({self.listed((value.start, value.stop, value.step))})"
        if isinstance(value, tuple):
            return f"{self.function(kind)}({self.listed(value)})"
        if kind is devices.device:
            return f"torch.device({str(value)!r})"
        is_enum = isinstance(value, dtypes.dtype | devices.layout | devices.memory_format)
        if is_enum and _resolves(str(value), value):
            return str(value)
        return "..." if value is ... else self.constant(value)

    def listed(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> str:
        parts = [self.value(each) for each in args]
        for key, value in (kwargs or {}).items():
            is_plain = is_plain_name(key)
            parts.append(
                f"{key}={self.value(value)}" if is_plain else f"**{self.value({key: value})}"
            )
        return ", ".join(parts)

    def operand(self, value: Any) -> str:
        text = self.value(value)
        return f"({text})" if text[0] == "-" else text

    def attribute(self, owner: str, path: Sequence[str]) -> str:
        for name in path:
            owner = f"{owner}.{name}" if is_plain_name(name) else f"getattr({owner}, {str(name)!r})"
        return owner

    def receiver(self, value: Any) -> str:
        return self.value(value) if isinstance(value, Node) else f"({self.value(value)})"

    def expression(self, node: Node) -> str:
        target, args, kwargs = node.target, node.args, node.kwargs
        if node.op == "get_attr":
            return self.attribute(self.root, target.split("."))
        if node.op == "call_module":
            return f"{self.attribute(self.root, target.split('.'))}({self.listed(args, kwargs)})"
        if node.op == "call_method":
            method = self.attribute(self.receiver(args[0]), [target])
            return f"{method}({self.listed(args[1:], kwargs)})"
        if inspect.isbuiltin(target) and not kwargs:
            if target in _INFIX and len(args) == 2:
                return f"{self.operand(args[0])} {_INFIX[target]} {self.operand(args[1])}"
            if target in UNARY and len(args) == 1:
                return UNARY[target] + self.operand(args[0])
            if target is operator.getitem and len(args) == 2:
                return f"{self.receiver(args[0])}[{self.value(args[1])}]"
            if target is getattr and len(args) == 2 and isinstance(args[1], str):
                return self.attribute(self.receiver(args[0]), args[1:])
        return f"{self.function(target)}({self.listed(args, kwargs)})"

    def parameters(self, inputs: Sequence[Node]) -> tuple[list[str], list[str]]:
        """The function's parameters, and the lines that hand them to their nodes."""
        parameters, lines = [], []
        used = {self.root, "float", "slice", "getattr", *self.globals, *self._spelled.values()}
        used.update(self.names.values())
        has_default = is_keyword_only = False
        for node in inputs:
            own, wanted = self.names[node], node.target.lstrip("*")
            stars = "*" * min(len(node.target) - len(wanted), 2)
            # Callers may pass it by the target's name, if that hides nothing which the code needs.
            name = wanted if is_plain_name(wanted) and wanted not in used else own
            used.add(name)
            lines += [f"{own} = {name}"] * (name != own)
            text = stars + name + (_annotation(node) if self.verbose else "")
            if not (stars or is_keyword_only) and (
                node.meta.get("keyword_only") or (has_default and not node.args)
            ):
                parameters.append("*")
                is_keyword_only = True
            is_keyword_only |= bool(stars)
            has_default |= bool(node.args)
            parameters.append(f"{text}={self.value(node.args[0])}" if node.args else text)
        return parameters, lines

    def body(self, trees: TreeSignature | None) -> list[str]:
        last_use = {used: node for node in self.nodes for used in node.all_input_nodes}
        lines = []
        for node in self.nodes:
            if node.op == "output":
                result = self.value(node.args[0] if node.args else None)
                if trees is not None:
                    result = f"{self.constant(trees.out_spec, 'out_spec')}.unflatten({result})"
                lines.append(f"return {result}")
            elif node.op != "placeholder":
                name = self.names[node] + (_annotation(node) if self.verbose else "")
                dead = [each for each in node.all_input_nodes if last_use[each] is node]
                dead += [node] * (not node.users)
                released = "".join(f"{self.value(each)} = " for each in dead)
                ending = f";  {released}None" if dead and not self.verbose else ""
                lines.append(f"{name} = {self.expression(node)}{ending}")
        return lines

    def write(self, trees: TreeSignature | None) -> PythonCode:
        inputs, lines = [each for each in self.nodes if each.op == "placeholder"], self.body(trees)
        if trees is None:
            parameters, opening = self.parameters(inputs)
        else:
            parameters = [self.namespace.create_name(name) for name in trees.names]
            flat = ", ".join(self.names[each] for each in inputs)
            spec = self.constant(trees.in_spec, "in_spec")
            opening = [
                f"[{flat}] = {spec}.flatten_up_to(({''.join(f'{p}, ' for p in parameters)}))"
            ]
        head = f"def forward({', '.join([self.root, *parameters])}):"
        return PythonCode(
            "\n    ".join([head, *opening, *(lines or ["pass"])]) + "\n", self.globals
        )
