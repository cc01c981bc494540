"""Bindings: from a Python call to an overload, its arguments and its keys.

The number of positional arguments and the keywords settle most of which overload is meant. So for
each such *form* of call, one small function is generated on first use. It checks the types of the
overloads that remain, fills in defaults and enters the operator's route. For `x.softmax(1)`:

    def form(v0, v1):
        if isinstance(v0, Tensor) and (c1 := v1 if type(v1) is int else k1(v1)) is not UNFIT:
            keys = state.keys | v0._keys
            ...
            return k2[keys](v0, c1, k3)
        return unmatched(v0, v1)

Callers' keywords never become source text: their values are passed by position.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch import arguments, errors, overrides
from opweave.core.dispatch.arguments import UNFIT
from opweave.core.dispatch.return_types import return_type
from opweave.core.keys import Key
from opweave.core.state import state
from opweave.core.tensor import Tensor
from opweave.schema import ClassType, Parameter

# The number of positional arguments, followed by the keywords if there are any.
CallForm = Any
_SYNONYMS = {
    **dict.fromkeys(("input", "x", "a", "x1"), "self"),
    **{"x2": "other", "axis": "dim", "keepdims": "keepdim"},
}
# Early releases of PyTorch took each factor by position, ahead of what it scales.
_OLD_ORDERS = {
    **dict.fromkeys(("add", "sub"), ("self alpha other",)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("self value tensor1 tensor2",)),
    **{
        name: (f"beta self alpha {operands}", f"beta self {operands}")
        for name, operands in {
            "addmm": "mat1 mat2",
            "addmv": "mat vec",
            "addr": "vec1 vec2",
            "addbmm": "batch1 batch2",
            "baddbmm": "batch1 batch2",
        }.items()
    },
}
_EXACT_TYPES = {"int": "int", "SymInt": "int", "float": "float", "bool": "bool", "Scalar": "float"}


class Style(enum.Enum):
    OPERATOR = enum.auto()  # `ops.aten.add(...)`: the schema and nothing more
    FUNCTION = enum.auto()  # `add(...)`: with synonyms, `out=`, `requires_grad=` and loose sizes
    METHOD = enum.auto()  # `x.add(...)`: likewise, and the first argument is `self`
    SYMBOL = enum.auto()  # `x + y`: a mismatch gives `NotImplemented`
    REFLECTED = enum.auto()  # `y - x`, which Python calls as `x.__rsub__(y)`


class Forms(dict[CallForm, Callable[..., Any]]):
    """The generated functions of one public callable, by the form of the call."""

    __slots__ = ("public", "name", "overloads", "style", "offered_as", "_binders")

    def __init__(
        self, public: Any, name: str, overloads: Callable[[], Iterable[Any]], style: Style
    ) -> None:
        self.public, self.name, self.overloads, self.style = public, name, overloads, style
        # The method that `__torch_function__` gets in place of a symbol, such as `add` for `+`.
        self.offered_as: str | None = None
        self._binders: dict[CallForm, Callable[..., Any]] = {}

    def __missing__(self, form: CallForm) -> Callable[..., Any]:
        parts: Sequence[Any] = form if isinstance(form, tuple) else (form,)
        writer = _FormWriter(self, *parts)
        function = writer.build(dispatching=True)
        if writer.fits:
            self[form] = function
        return function

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments of a call as the kernels would get them."""
        form: CallForm = (len(args), *kwargs)
        if form not in self._binders:
            self._binders[form] = _FormWriter(self, *form).build(dispatching=False)
        bound: tuple[Any, ...] = self._binders[form](*args, *kwargs.values())
        return bound


class _FormWriter:
    def __init__(self, forms: Forms, count: int, *keywords: str) -> None:
        self.forms, self.count, self.keywords = forms, count, keywords
        self.values = [f"v{i}" for i in range(count + len(keywords))]
        self.fits = False
        self.scope: dict[str, Any] = {
            "__name__": __name__,
            "Tensor": Tensor,
            "UNFIT": UNFIT,
            "state": state,
            "keys_of": arguments.keys_of,
            "has_torch_function": overrides.has_torch_function,
            "name_operator": errors.name_operator,
            "overridden": self.overridden,
            "unmatched": self.unmatched,
        }

    def constant(self, value: Any) -> str:
        name = f"k{len(self.scope)}"
        self.scope[name] = value
        return name

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        return values[: self.count], dict(zip(self.keywords, values[self.count :], strict=True))

    def overridden(self, *values: Any) -> Any:
        args, kwargs = self.split(values)
        method = self.forms.offered_as
        public = getattr(Tensor, method) if method else self.forms.public
        return overrides.handle_torch_function(public, values, *args, **kwargs)

    def unmatched(self, *values: Any) -> Any:
        is_symbol = self.forms.style in (Style.SYMBOL, Style.REFLECTED)
        if is_symbol and isinstance(other := values[1], np.ndarray):
            # Or else `==` would compare identities.
            operand = values[0].new_tensor(other, dtype=dtypes.from_numpy(other.dtype))
            return self.forms.public(values[0], operand)
        # A method would raise for an operand of which a symbol leaves the other side to try.
        declines = self.forms.offered_as and not hasattr(type(values[-1]), "__torch_function__")
        if not declines and overrides.has_torch_function(values):
            return self.overridden(*values)
        if is_symbol:
            return NotImplemented
        schemas = [op._schema for op in self.forms.overloads()]
        error = RuntimeError if self.forms.style is Style.OPERATOR else TypeError
        raise error(errors.mismatch_message(self.forms.name, schemas, *self.split(values)))

    def _calls(self) -> Iterator[_Call]:
        """The calls that this form may stand for, in the order in which they are tried."""
        # A tensor without dimensions also fits a number, so overloads that want tensors go first.
        overloads = sorted(self.forms.overloads(), key=_tensor_count, reverse=True)
        for op in overloads:
            for loose in (False, True):
                if (call := _Call(self, op)).match(loose):
                    yield call
        for op in overloads if self.forms.style in (Style.FUNCTION, Style.METHOD) else ():
            for order in _OLD_ORDERS.get(op._opname.removesuffix("_"), ()):
                if (call := _Call(self, op, order.split())).match(False):
                    yield call

    def build(self, *, dispatching: bool) -> Callable[..., Any]:
        listed = "".join(f"{value}, " for value in self.values)
        lines = [f"def form({listed}):"]
        for call in self._calls():
            self.fits = True
            lines.append(f"    if {' and '.join(call.conditions) or 'True'}:")
            body = call.body(listed) if dispatching else [f"return ({call.listed()})"]
            lines += [f"        {line}" for line in body]
        lines.append(f"    return unmatched({listed})")
        exec(compile("\n".join(lines), f"<binding of {self.forms.name}>", "exec"), self.scope)
        function: Callable[..., Any] = self.scope["form"]
        return function


def _tensor_count(op: Any) -> int:
    return sum(each.type.is_tensor_like() and not each.is_out for each in op._schema.arguments)


class _Call:
    """The source text that calls one overload from one form.

    `order` names the positional parameters, where they are not the schema's.
    """

    def __init__(self, writer: _FormWriter, op: Any, order: Sequence[str] = ()) -> None:
        self.writer, self.op, self.style = writer, op, writer.forms.style
        self.parameters: list[Parameter] = op._schema.arguments
        by_name = {each.name: each for each in self.parameters}
        self.places = [by_name[name] for name in order] or [
            each for each in self.parameters if not each.kwarg_only
        ]
        self.conditions: list[str] = []
        self.arguments: list[str] = []
        self.keys = ["state.keys"]
        self.requires_grad: str | None = None

    def match(self, loose: bool) -> bool:
        """Whether the form fits. With `loose`, sizes are given one by one, as in `view(2, 3)`."""
        values, keywords = self.writer.split(self.writer.values)
        given = self._by_position(list(values), loose)
        if given is None or not self._add_keywords(given, keywords):
            return False
        for parameter in self.parameters:
            if parameter.name in given:
                self.arguments.append(self._check(parameter, given[parameter.name]))
            elif parameter.has_default_value():
                self.arguments.append(self.writer.constant(arguments.default_of(parameter)))
            elif self.style is not Style.OPERATOR and str(parameter.type) == "Tensor?":
                self.arguments.append("None")
            else:
                return False
        return True

    def _by_position(self, values: list[str], loose: bool) -> dict[str, str] | None:
        places, given = list(self.places), {}
        if self.style is Style.REFLECTED:
            values.reverse()
        if self.style is Style.METHOD and values and places:
            receiver = next((each for each in places if each.name == "self"), places[0])
            places.remove(receiver)
            given[receiver.name] = values.pop(0)
        if loose:
            takes_sizes = len(places) == 1 and str(places[0].type) in ("int[]", "SymInt[]")
            if not (values and takes_sizes and self.style in (Style.FUNCTION, Style.METHOD)):
                return None
            values = [f"({', '.join(values)},)"]
        if len(values) > len(places):
            return None
        return given | {place.name: value for place, value in zip(places, values, strict=False)}

    def _add_keywords(self, given: dict[str, str], keywords: dict[str, str]) -> bool:
        names = {each.name for each in self.parameters}
        outs = [each.name for each in self.parameters if each.is_out]
        if self.style is not Style.OPERATOR:
            if out := keywords.pop("out", None):
                self._add_outs(given, outs, out)
            if out and outs and "dtype" not in names and (dtype := keywords.pop("dtype", None)):
                self.conditions.append(f"{dtype} in (None, getattr({out}, 'dtype', None))")
            if "pin_memory" in names and (flag := keywords.pop("requires_grad", None)):
                self.conditions.append(f"type({flag}) is bool")
                self.requires_grad = flag
        for keyword, value in keywords.items():
            name = keyword
            if name not in names and self.style is not Style.OPERATOR:
                name = _SYNONYMS.get(keyword, keyword)
            if name not in names or name in given:
                return False
            given[name] = value
        return True

    def _add_outs(self, given: dict[str, str], outs: list[str], out: str) -> None:
        if not outs:
            self.conditions.append(f"{out} is None")
        elif len(outs) == 1:
            given[outs[0]] = out
        else:
            self.conditions.append(
                f"isinstance({out}, (tuple, list)) and len({out}) == {len(outs)}"
            )
            given.update({name: f"{out}[{index}]" for index, name in enumerate(outs)})

    def _check(self, parameter: Parameter, value: str) -> str:
        """Add the test of one argument, and return the text of its converted value."""
        kind, converted = str(parameter.type), f"c{len(self.arguments)}"
        is_tensor = f"isinstance({value}, Tensor)"
        if parameter.name in self.op.number_arguments:
            convert = self.writer.constant(arguments.as_number)
            number = f"{value} if type({value}) is float else {convert}({value})"
            self.conditions.append(
                f"((t{converted} := {is_tensor}) or ({converted} := {number}) is not UNFIT)"
            )
            self.keys.append(f"({value}._keys if t{converted} else {Key.CPU.bit})")
            converted = f"({value} if t{converted} else {converted})"
            return converted
        if kind == "Tensor":
            self.conditions.append(is_tensor)
            self.keys.append(f"{value}._keys")
            return value
        if kind == "Tensor?":
            self.conditions.append(f"({value} is None or {is_tensor})")
            self.keys.append(f"(0 if {value} is None else {value}._keys)")
            return value
        conversion = f"{self.writer.constant(arguments.converter(parameter.type))}({value})"
        if exact := _EXACT_TYPES.get(kind.removesuffix("?")):
            conversion = f"{value} if type({value}) is {exact} else {conversion}"
        elif self.style is not Style.OPERATOR and parameter.default_value in ([], ()):
            conversion = f"() if {value} is None else {conversion}"  # as in `amax(x, None)`
        self.conditions.append(f"({converted} := {conversion}) is not UNFIT")
        if parameter.type.is_tensor_like():
            self.keys.append(f"keys_of(({converted},))")
        elif isinstance(parameter.type.innermost(), ClassType):
            self.keys.append(f"{self.writer.constant(arguments.object_keys)}(({converted},))")
        return converted

    def listed(self) -> str:
        return "".join(f"{argument}, " for argument in self.arguments)

    def body(self, values: str) -> list[str]:
        result = f"{self.writer.constant(self.op.routes)}[keys]({self.listed()})"
        if self.style is not Style.OPERATOR:
            result = self._finished(result)
        lines = [
            f"keys = {' | '.join(self.keys)}",
            f"if keys & {overrides.OVERRIDES} and has_torch_function(({values})):",
            f"    return overridden({values})",
        ]
        if self.op.namespace != "aten":
            return [*lines, f"return {result}"]
        return [
            *lines,
            "try:",
            f"    return {result}",
            "except Exception as error:",
            f"    name_operator(error, {self.writer.constant(self.op._opname)})",
            "    raise",
        ]

    def _finished(self, result: str) -> str:
        """The result as public functions give it: tuples for lists, and names for named results."""
        returns = self.op._schema.returns
        if self.requires_grad:
            return f"{result}.requires_grad_({self.requires_grad})"
        if len(returns) > 1 and all(each.name for each in returns):
            named = return_type(self.op._opname, tuple(each.name for each in returns))
            return f"{self.writer.constant(named)}({result})"
        if len(returns) == 1 and str(returns[0].type) == "Tensor[]":
            return f"tuple({result})"
        return result
