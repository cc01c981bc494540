"""Holds what users' kernels return to what their schemas promise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.core.dispatch.arguments import UNFIT, converter, tensors_in
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.symbolic import SymBool
from opweave.core.tensor import Tensor
from opweave.schema import Type


def as_results(op: OpOverload, result: Any) -> Sequence[Any]:
    """One value for each of the schema's returns."""
    return (result,) if len(op._schema.returns) == 1 else result or ()


def from_results(results: Sequence[Any]) -> Any:
    """The reverse of `as_results`."""
    return results[0] if len(results) == 1 else tuple(results) or None


def returned_arguments(op: OpOverload) -> list[int | None]:
    """For each return, the position of the written argument that it is."""
    names = [each.name for each in op._schema.arguments]
    owners = op._schema.declared.aliased_return_names()
    return [
        names.index(owner) if owner and result.is_write else None
        for owner, result in zip(owners, op._schema.returns, strict=True)
    ]


def _described(value: Any) -> str:
    if isinstance(value, list | tuple):
        kinds = ", ".join(type(each).__name__ for each in value[:8])
        return f"a {type(value).__name__} of length {len(value)} ({kinds})"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _fitted(kind: Type, value: Any) -> Any:
    # `None` is how a kernel leaves a tensor undefined, such as a gradient that nobody needs.
    if (value is None and str(kind) == "Tensor") or isinstance(value, SymBool):
        return value
    fitted = converter(kind)(value)
    return list(fitted) if type(fitted) is tuple and kind.is_list_like() else fitted


def checked(op: OpOverload, kernel: Kernel) -> Kernel:
    """`kernel`, with its results checked against the schema and put in the dispatcher's form."""
    kinds = [each.type for each in op._schema.returns]
    one_tensor = [*map(str, kinds)] == ["Tensor"]

    def checking(*args: Any) -> Any:
        result = kernel(*args)
        if one_tensor and isinstance(result, Tensor):
            return result
        values = (result,) if len(kinds) == 1 else () if result is None else result
        if isinstance(values, list | tuple) and len(values) == len(kinds):
            fitted = [*map(_fitted, kinds, values)]
            if not any(each is UNFIT for each in fitted):
                return from_results(fitted)
        raise RuntimeError(
            f"a kernel returned {_described(result)}, which does not fit the schema {op._schema}"
        )

    return checking


def shares_memory(first: Tensor, second: Tensor) -> bool:
    if first is second or (first._storage is not None and first._storage is second._storage):
        return True
    # A trip through NumPy gives the same bytes a second storage.
    has_data = first._array is not None and second._array is not None
    return has_data and np.may_share_memory(first._array, second._array)


def without_aliases(op: OpOverload, kernel: Kernel) -> Kernel:
    """`kernel`, refusing results that share memory in a way that the schema does not state."""
    owners = returned_arguments(op)

    def checking(*args: Any) -> Any:
        result, seen = kernel(*args), tensors_in(args)
        for owner, value in zip(owners, as_results(op, result), strict=True):
            if owner is not None:
                if value is not args[owner]:
                    name = op._schema.arguments[owner].name
                    raise RuntimeError(f"{op.name()} must return its argument {name!r} itself")
                continue
            for tensor in tensors_in(value if type(value) is tuple else [value]):
                if any(shares_memory(tensor, other) for other in seen):
                    raise RuntimeError(
                        f"a result of {op.name()} may not alias an input or another result: "
                        "return a clone() of it"
                    )
                seen.append(tensor)
        return result

    return checking
