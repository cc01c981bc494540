"""Reads an operator's schema from a function's annotations."""

from __future__ import annotations

import builtins
import inspect
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable
from typing import Any

from opweave.core import devices, dtypes
from opweave.core.dispatch.script_objects import ScriptObject
from opweave.core.dispatch.tags import Tag
from opweave.core.generator import Generator
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.tensor import Tensor
from opweave.library.libraries import Tags, listed_tags
from opweave.schema.types import CLASS_PREFIX

_NAMES: dict[Any, str] = {
    **{Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"},
    **{SymInt: "SymInt", SymFloat: "float", SymBool: "bool"},
    **{dtypes.dtype: "ScalarType", devices.device: "Device", Generator: "Generator"},
    **{devices.layout: "Layout", devices.memory_format: "MemoryFormat"},
}
_NUMBERS = {int, float, bool, complex, SymInt, SymFloat, SymBool}


class _Reader:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.title = getattr(function, "__name__", repr(function))
        # A module may import these names for type checkers only.
        usual = {**vars(typing), "torch": sys.modules["opweave"], "Tensor": Tensor}
        self.scope = usual | vars(builtins) | getattr(inspect.unwrap(function), "__globals__", {})

    def error(self, problem: str) -> ValueError:
        return ValueError(f"can't infer a schema for {self.title}: {problem}")

    def evaluated(self, annotation: Any, subject: str) -> Any:
        if annotation is inspect.Parameter.empty:
            raise self.error(f"{subject} must have a type annotation")
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        try:
            return typing.get_type_hints(holder, self.scope)["value"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise self.error(f"{subject} has the unsupported type {annotation!r}") from error

    def type_text(self, kind: Any, subject: str) -> str:
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if origin in (typing.Union, types.UnionType):
            required = [each for each in parts if each is not types.NoneType]
            mark = "?" * (len(required) < len(parts))
            if len(required) == 1:
                return self.type_text(required[0], subject) + mark
            if {int, float} <= set(required) <= _NUMBERS:
                return f"Scalar{mark}"
        elif origin in (list, abc.Sequence) and len(parts) == 1:
            if "[" not in (element := self.type_text(parts[0], subject)):
                return f"{element}[]"
        elif isinstance(kind, type):
            if kind in _NAMES:
                return _NAMES[kind]
            if issubclass(kind, ScriptObject) and hasattr(kind, "_script_name"):
                return CLASS_PREFIX + kind._script_name
        raise self.error(
            f"{subject} has the unsupported type {kind}. Use Tensor, int, float, bool, str, dtype, "
            "device, or a list or an optional of one"
        )

    def default_text(self, value: Any, subject: str) -> str:
        if isinstance(value, str | devices.device):
            return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
        if isinstance(value, dtypes.dtype | devices.layout | devices.memory_format):
            return str(value).removeprefix("torch.")
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.default_text(each, subject) for each in value)}]"
        if value is None or type(value) in (bool, int, float):
            return repr(value)
        raise self.error(f"{subject} has the unsupported default {value!r}")

    def returns(self, annotation: Any) -> tuple[list[str], bool]:
        """The types of the results, and whether they come as a tuple."""
        kind = self.evaluated(annotation, "the result")
        if kind is types.NoneType:
            return [], False
        is_tuple = typing.get_origin(kind) is tuple
        kinds = typing.get_args(kind) if is_tuple else [kind]
        return [self.type_text(each, "the result") for each in kinds], is_tuple


def _returned_writes(
    reader: _Reader, tags: list[Tag], written: dict[inspect.Parameter, str], first: str
) -> list[str] | None:
    """The annotated returns of an operator that is tagged as returning what it writes."""
    if Tag.out in tags:
        if not written or any(each.kind is not each.KEYWORD_ONLY for each in written):
            raise reader.error(
                "with Tag.out, it must write to keyword-only arguments and no others"
            )
    elif Tag.inplace in tags:
        if [each.name for each in written] != [first]:
            raise reader.error("with Tag.inplace, it must write to its first argument and no other")
    else:
        return None
    return list(written.values())


def infer_schema(
    prototype_function: Callable[..., Any],
    /,
    *,
    mutates_args: str | Iterable[str],
    op_name: str | None = None,
    tags: Tags = (),
) -> str:
    """The schema of an annotated function that writes to the arguments named in `mutates_args`.

    With `mutates_args="unknown"`, it is taken to write to every tensor.
    """
    reader, signature = _Reader(prototype_function), inspect.signature(prototype_function)
    if isinstance(mutates_args, str) and mutates_args != "unknown":
        raise reader.error(f"mutates_args is 'unknown' or a list of names, not {mutates_args!r}")
    named = set() if isinstance(mutates_args, str) else set(mutates_args)
    if strangers := named - signature.parameters.keys():
        raise reader.error(f"mutates_args names {sorted(strangers)}, which are not parameters")
    texts: list[str] = []
    written: dict[inspect.Parameter, str] = {}
    for index, (name, parameter) in enumerate(signature.parameters.items()):
        subject = f"the parameter {name}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise reader.error(f"{subject} is {parameter.kind.description}")
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        text = reader.type_text(reader.evaluated(parameter.annotation, subject), subject)
        if text.startswith("Tensor") and (name in named or mutates_args == "unknown"):
            text = text.replace("Tensor", f"Tensor(a{index}!)")
            written[inspect.Parameter(name, parameter.kind)] = text
        elif name in named:
            raise reader.error(f"{subject} is in mutates_args, but only tensors can be written to")
        has_default = parameter.default is not parameter.empty
        default = f"={reader.default_text(parameter.default, subject)}" if has_default else ""
        texts.append(f"{text} {name}{default}")
    results, is_tuple = reader.returns(signature.return_annotation)
    first = next(iter(signature.parameters), "")
    if (aliased := _returned_writes(reader, listed_tags(tags), written, first)) is not None:
        if results != ["Tensor"] * len(aliased):
            raise reader.error(f"it must return the {len(aliased)} tensors that it writes to")
        results = aliased
    returns = ", ".join(results)
    if len(results) != 1:
        returns = f"({returns})"
    elif is_tuple:
        returns = f"(({returns}))"
    return f"{op_name or ''}({', '.join(texts)}) -> {returns}"
