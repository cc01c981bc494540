"""The Python signatures of a public function, from its schemas, for `help` and the type stubs."""

from __future__ import annotations

from inspect import Parameter, Signature
from typing import Any

from opweave import schema
from opweave.core.dispatch import arguments
from opweave.core.dispatch.binding import Forms, Style

_TYPES = {
    **{name: name for name in ("Tensor", "int", "float", "bool", "str", "Generator")},
    **{"SymInt": "int", "Scalar": "Number", "ScalarType": "dtype", "Device": "device | str"},
    **{"Layout": "layout", "MemoryFormat": "memory_format"},
}


class Text(str):
    """An annotation or a default that shows without quotes."""

    __repr__ = str.__str__


def _union(*annotations: str) -> Text:
    members = dict.fromkeys(each for text in annotations for each in text.split(" | "))
    return Text(" | ".join(sorted(members, key="None".__eq__)))


def _annotation(kind: schema.Type) -> Text:
    if isinstance(kind, schema.OptionalType):
        return _union(_annotation(kind.elem), "None")
    if isinstance(kind, schema.ListType):
        item = _annotation(kind.elem)
        listed = f"Sequence[{item.replace(' | ', '|')}]"
        return _union(item, listed) if kind.size else Text(listed)
    return Text(_TYPES.get(str(kind), "Any"))


def _parameter(op: Any, declared: schema.Parameter) -> Parameter:
    name = {"self": "input", "from": "from_"}.get(declared.name, declared.name)
    annotation = _annotation(declared.type)
    if declared.name in op.number_arguments:
        annotation = _union(annotation, "Number")
    default = arguments.default_of(declared) if declared.has_default_value() else Parameter.empty
    kind = Parameter.KEYWORD_ONLY if declared.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    return Parameter(name, kind, default=default, annotation=annotation)


def _result(returns: list[schema.Parameter]) -> Text:
    if len(returns) == 1:
        is_list = str(returns[0].type) == "Tensor[]"
        return Text("tuple[Tensor, ...]" if is_list else _annotation(returns[0].type))
    if returns and all(each.name for each in returns):
        return Text(f"({', '.join(each.name for each in returns)})")
    return Text(f"tuple[{', '.join(_annotation(x.type) for x in returns)}]" if returns else "None")


def _keyword(name: str, annotation: str, default: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Text(annotation))


def _overload_signatures(op: Any, is_method: bool, has_out: bool) -> list[Signature]:
    declared = list(op._schema.arguments)
    first = []
    if is_method:
        receiver = next((each for each in declared if each.name == "self"), declared[0])
        if str(receiver.type) != "Tensor":
            return []
        declared.remove(receiver)
        first = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
    positional = [_parameter(op, each) for each in declared if not each.kwarg_only]
    keywords = [_parameter(op, each) for each in declared if each.kwarg_only]
    if any(each.name == "pin_memory" for each in declared):
        keywords.append(_keyword("requires_grad", "bool", False))
    if has_out and not is_method:
        outs = "Tensor" if len(op._schema.returns) == 1 else "Sequence[Tensor]"
        keywords.append(_keyword("out", f"{outs} | None", None))
    forms = [positional]
    if [str(each.type) for each in declared if not each.kwarg_only] in (["int[]"], ["SymInt[]"]):
        loose = Parameter(positional[0].name, Parameter.VAR_POSITIONAL, annotation=Text("int"))
        forms.append([loose])
    result = _result(op._schema.returns)
    return [Signature([*first, *each, *keywords], return_annotation=result) for each in forms]


def signatures(forms: Forms) -> list[Signature]:
    """One for each way to call. Overloads that differ only in the type of one argument share it."""
    overloads = list(forms.overloads())
    plain = [op for op in overloads if not any(each.is_out for each in op._schema.arguments)]
    is_method, has_out = forms.style is not Style.FUNCTION, len(plain) < len(overloads)
    found: list[Signature] = []
    for op in plain:
        for signature in _overload_signatures(op, is_method, has_out):
            for index, earlier in enumerate(found):
                if merged := _merged(earlier, signature):
                    found[index] = merged
                    break
            else:
                found.append(signature)
    return found


def _merged(first: Signature, second: Signature) -> Signature | None:
    if (list(first.parameters), first.return_annotation) != (
        list(second.parameters),
        second.return_annotation,
    ):
        return None
    pairs = list(zip(first.parameters.values(), second.parameters.values(), strict=True))
    different = [(x, y) for x, y in pairs if x != y]
    if len(different) > 1 or any((x.kind, x.default) != (y.kind, y.default) for x, y in different):
        return None
    return first.replace(
        parameters=[
            x if x == y else x.replace(annotation=_union(x.annotation, y.annotation))
            for x, y in pairs
        ]
    )


class LazySignature(Signature):
    """A function's longest signature. Its schemas are parsed only if somebody looks at it."""

    __slots__ = ("_forms",)
    _forms: Forms

    @classmethod
    def of(cls, forms: Forms) -> LazySignature:
        signature = cls.__new__(cls)
        signature._forms = forms
        return signature

    def __getattr__(self, name: str) -> Any:
        if name not in Signature.__slots__:
            raise AttributeError(f"'Signature' object has no attribute {name!r}")
        longest = max(signatures(self._forms), key=lambda each: len(each.parameters))
        self.__init__(  # type: ignore[misc]
            list(longest.parameters.values()), return_annotation=longest.return_annotation
        )
        return getattr(self, name)
