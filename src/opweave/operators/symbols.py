"""Python's operators and conversions on tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opweave.core.dispatch.binding import Style
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.public import add_method, bind, tensor_method
from opweave.core.tensor import Tensor

_COMMUTATIVE = {
    "add": "add",
    "mul": "mul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_ORDERED = {
    "sub": "sub",
    "div": "div",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "matmul": "matmul",
}
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}
# The symbols that `__torch_function__` gets as methods in PyTorch: `x + y` as `Tensor.add`.
_OFFERED_AS_METHODS = {
    *("add", "radd", "iadd", "sub", "isub", "mul", "rmul", "imul", "truediv", "itruediv"),
    *("mod", "imod", "pow", "ipow", "matmul", "neg", "pos", "abs", "ne", "lt", "le", "gt", "ge"),
}


def _add(symbol: str, operator: str, style: Style) -> None:
    method: Any = bind(operator, f"__{symbol}__", style)
    if symbol in _OFFERED_AS_METHODS:
        method._forms.offered_as = operator
    add_method(method.__name__, method)


for _symbol, _operator in (_COMMUTATIVE | _ORDERED).items():
    _add(_symbol, _operator, Style.SYMBOL)
    _add(f"r{_symbol}", _operator, Style.REFLECTED if _symbol in _ORDERED else Style.SYMBOL)
    if _symbol != "matmul":
        _add(f"i{_symbol}", f"{_operator}_", Style.SYMBOL)
for _symbol in ("eq", "ne", "lt", "le", "gt", "ge"):
    _add(_symbol, _symbol, Style.SYMBOL)
for _symbol, _operator in _UNARY.items():
    _add(_symbol, _operator, Style.METHOD)


def _only_value(tensor: Tensor) -> Any:
    if tensor.numel() != 1:
        raise ValueError(
            f"only one element tensors can be converted to Python scalars, not {tensor.shape}"
        )
    return tensor.item()


@tensor_method
def __bool__(self: Tensor) -> bool:
    if (count := self.numel()) != 1:
        amount = "more than one value" if count else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
    return bool(self.item())


@tensor_method
def __int__(self: Tensor) -> int:
    return int(_only_value(self))


@tensor_method
def __float__(self: Tensor) -> float:
    return float(_only_value(self))


@tensor_method
def __complex__(self: Tensor) -> complex:
    return complex(_only_value(self))


@tensor_method
def __index__(self: Tensor) -> int:
    if self._dtype.kind not in "iub" or self.numel() != 1:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(self.item())


@tensor_method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self._shape:
        raise TypeError("iteration over a 0-d tensor")
    if self.requires_grad:  # one node joins the gradients, where each `select` would pad its own
        return iter(self.unbind())
    return (self.select(0, index) for index in range(self._shape[0]))


@tensor_method
def __reversed__(self: Tensor) -> Any:
    return aten.flip(self, [0]) if self._shape else self


@tensor_method
def __contains__(self: Tensor, element: Any) -> bool:
    if not isinstance(matches := self == element, Tensor):
        raise RuntimeError(f"a tensor holds numbers, not {type(element).__name__}")
    return bool(aten.any(matches))
