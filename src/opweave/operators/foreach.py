"""The `_foreach_` operators: a single-tensor operator, applied along lists."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators.declare import composite
from opweave.operators.optimizers import are_plain_floats

_UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 "
    "neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"
)
# For each overload, its arguments after `self`.
_BINARY = {"Scalar": "Scalar scalar", "List": "Tensor[] other", "ScalarList": "Scalar[] scalars"}
_ALPHA = ", *, Scalar alpha=1"
_PAIR = "Tensor[] tensor1, Tensor[] tensor2"
_WEIGHTED_PAIR = {
    "Scalar": f"{_PAIR}, Scalar value=1",
    "ScalarList": f"{_PAIR}, Scalar[] scalars",
    "Tensor": f"{_PAIR}, Tensor scalars",
}


def _rows(tensors: list[Tensor], *operands: Any) -> Iterable[tuple[Any, ...]]:
    """The arguments of each call. An operand that is no list goes to all of them."""
    if not tensors:
        raise RuntimeError("the tensor list must have at least one tensor")
    columns: list[Iterable[Any]] = []
    for operand in operands:
        is_list = isinstance(operand, list | tuple)
        if is_list and len(operand) != len(tensors):
            raise RuntimeError(
                f"the lists must have one length, but have {len(tensors)} and {len(operand)}"
            )
        if isinstance(operand, Tensor) and operand._shape:
            raise RuntimeError(f"a tensor operand must be 0-d, not of sizes {list(operand._shape)}")
        columns.append(operand if is_list else repeat(operand, len(tensors)))
    return zip(tensors, *columns, strict=True)


def _scaled_at_once(name: str, tensors: list[Tensor], operand: Any, alpha: Any = 1) -> bool:
    """Add or multiply by one number in a single call, if nothing could tell the difference."""
    if isinstance(operand, Tensor):
        is_lone = not operand._shape and not any(each is operand for each in tensors)
        operand = operand.item() if is_lone and are_plain_floats([operand, *tensors]) else None
    elif not are_plain_floats(tensors):
        return False
    if type(operand) not in (int, float) or type(alpha) is not int or alpha != 1:
        return False
    aten._scale_each_.default(tensors, *((1.0, operand) if name == "add_" else (operand, -0.0)))
    return True


def _apply(name: str, keyword: str | None, *args: Any) -> list[Tensor] | None:
    """Run the twin `name`, which takes the last argument by `keyword` if the call has one."""
    if name in ("add_", "mul_") and _scaled_at_once(name, *args):
        return None
    twin = getattr(Tensor, name)
    if keyword == "value" and isinstance(args[-1], Tensor):
        args = (*args[:-1], args[-1].tolist())
    if keyword is None or len(args) < 3:
        results = [twin(*row) for row in _rows(*args)]
    else:
        results = [twin(*row[:-1], **{keyword: row[-1]}) for row in _rows(*args)]
    return None if name.endswith("_") else results


def _declare(
    name: str, overloads: dict[str, str], *, twin: str | None = None, keyword: str | None = None
) -> None:
    """Declare the operator that writes to its list, and the one that returns a new list."""
    for suffix, own, result in (("", "Tensor[]", "Tensor[]"), ("_", "Tensor(a!)[]", "()")):
        schemas = [
            f"_foreach_{name}{suffix}{overload and '.'}{overload}"
            f"({own} self{rest and ', '}{rest}) -> {result}"
            for overload, rest in overloads.items()
        ]
        body = partial(_apply, f"{twin or name}{suffix}", keyword)
        composite(*schemas, out=False, alone=True)(body)


for _name in _UNARY.split():
    _declare(_name, {"": ""})
for _name in ("mul", "div"):
    _declare(_name, _BINARY | {"Tensor": "Tensor other"})
for _name in ("clamp_min", "clamp_max"):
    _declare(_name, _BINARY)
for _name in ("addcmul", "addcdiv"):
    _declare(_name, _WEIGHTED_PAIR, keyword="value")
_declare("maximum", _BINARY, twin="clamp_min")
_declare("minimum", _BINARY, twin="clamp_max")
_declare("sub", _BINARY | {"List": f"Tensor[] other{_ALPHA}"}, keyword="alpha")
_declare(
    "add",
    _BINARY | {"List": f"Tensor[] other{_ALPHA}", "Tensor": f"Tensor other{_ALPHA}"},
    keyword="alpha",
)
_declare(
    "pow",
    {"Scalar": "Scalar exponent", "List": "Tensor[] exponent", "ScalarList": "Scalar[] exponent"},
)
_declare(
    "lerp",
    {
        "Scalar": "Tensor[] tensors1, Scalar weight",
        "List": "Tensor[] tensors1, Tensor[] weights",
        "ScalarList": "Tensor[] tensors1, Scalar[] weight",
    },
)
composite("_foreach_zero_(Tensor(a!)[] self) -> ()", out=False)(partial(_apply, "zero_", None))
composite(
    "_foreach_copy_(Tensor(a!)[] self, Tensor[] src, bool non_blocking=False) -> ()", out=False
)(partial(_apply, "copy_", None))
composite("_foreach_max(Tensor[] self) -> Tensor[]", out=False)(partial(_apply, "max", None))


@composite("_foreach_pow.ScalarAndTensor(Scalar self, Tensor[] exponent) -> Tensor[]", out=False)
def powers_of_number(self: complex, exponent: list[Tensor]) -> list[Tensor]:
    return [aten.pow(self, each) for (each,) in _rows(exponent)]


@composite(
    "_foreach_norm.Scalar(Tensor[] self, Scalar ord=2, ScalarType? dtype=None) -> Tensor[]",
    out=False,
)
def norms(self: list[Tensor], ord: float, dtype: Any) -> list[Tensor]:
    return [aten.linalg_vector_norm(each, ord, dtype=dtype) for (each,) in _rows(self)]
