"""`SchemaCheckMode`: compares what each operator does to memory with what its schema says."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.modes import TorchDispatchMode
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.tensor import Tensor
from opweave.library.results import as_results, shares_memory
from opweave.schema import Parameter


class Mutation(NamedTuple):
    op_name: str
    arg_name: str


class Aliasing(NamedTuple):
    op_name: str
    arg_name: str
    output_number: str


def _snapshot(tensor: Tensor) -> tuple[Any, ...]:
    # Bytes, so that NaN equals itself and -0.0 differs from 0.0.
    data = None if tensor._array is None else tensor._array.tobytes()
    return tensor._shape, tensor.stride(), tensor._offset, tensor._dtype, data


def _overlap(first: Any, second: Any) -> bool:
    return any(shares_memory(a, b) for a in tensors_in([first]) for b in tensors_in([second]))


def _may_alias(first: Parameter, second: Parameter) -> bool:
    a, b = first.declared.annotation, second.declared.annotation
    return bool(a and b and ("*" in a.alias_set + b.alias_set or {*a.alias_set} & {*b.alias_set}))


class SchemaCheckMode(TorchDispatchMode):
    """Raises if an operator writes to an argument, or returns an alias, without declaring it.

    `ops`, `mutated` and `aliasing` list the calls, the writes and the aliases that it has seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset_cache()

    def reset_cache(self) -> None:
        self.ops: list[str] = []
        self.mutated: list[Mutation] = []
        self.aliasing: list[Aliasing] = []

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        values = func._forms.bind(args, kwargs or {})
        before = [[*map(_snapshot, tensors_in([value]))] for value in values]
        self.ops.append(func._schema.name)
        result = func(*args, **(kwargs or {}))
        self._check_writes(func, values, before)
        self._check_aliases(func, values, as_results(func, result))
        return result

    def _check_writes(self, op: OpOverload, values: Sequence[Any], before: list[Any]) -> None:
        written = [values[index] for index in op.written]
        for parameter, value, snapshots in zip(op._schema.arguments, values, before, strict=True):
            if snapshots == [*map(_snapshot, tensors_in([value]))]:
                continue
            if not (parameter.is_write or _overlap(value, written)):
                raise RuntimeError(
                    f"Argument {parameter.name} is not defined as mutable but was mutated by "
                    f"{op._schema}"
                )
            self.mutated.append(Mutation(op._schema.name, parameter.name))

    def _check_aliases(self, op: OpOverload, values: Sequence[Any], results: Sequence[Any]) -> None:
        if Tag.maybe_aliasing_or_mutating in op.tags:
            return
        arguments = list(zip(op._schema.arguments, values, strict=True))
        returns = list(zip(op._schema.returns, results, strict=True))
        for number, (declared, result) in enumerate(returns):
            shared = [parameter for parameter, value in arguments if _overlap(value, result)]
            stated = [each for each in shared if _may_alias(each, declared)]
            if shared and not stated:
                raise RuntimeError(
                    f"Argument {shared[0].name} is not defined to alias output but was aliasing "
                    f"result {number} of {op._schema}"
                )
            self.aliasing += [Aliasing(op._schema.name, x.name, f"output_{number}") for x in stated]
        for (i, first), (j, second) in itertools.combinations(enumerate(returns), 2):
            if _overlap(first[1], second[1]) and not (first[0].alias_info and second[0].alias_info):
                raise RuntimeError(f"Outputs {i} and {j} of {op._schema} alias unexpectedly")
