"""The interpreter behind `vmap`: tensors with a hidden first dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.interpreters import Interpreter, Wrapper
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.generator import Generator, default_generator
from opweave.core.keys import Key
from opweave.core.tensor import Tensor
from opweave.operators.declare.batching import Batch


class BatchedTensor(Wrapper):
    __slots__ = ()

    def _mirror(self) -> None:
        super()._mirror()
        self._shape = self._shape[1:]
        self._strides = self._strides[1:] if self._strides else None

    def _outlive(self) -> Tensor:
        raise RuntimeError("a tensor escaped from a function that vmap mapped: return it instead")


class VmapInterpreter(Interpreter):
    transform = TransformType.Vmap

    def __init__(self, size: int, randomness: str) -> None:
        super().__init__()
        self._size, self._randomness = size, randomness

    def batch_size(self) -> int:
        return self._size

    def randomness(self) -> str:
        return self._randomness

    def wrap(self, tensor: Tensor) -> Tensor:
        return BatchedTensor.around(tensor, self)

    def stacked(self, tensor: Tensor) -> Tensor:
        """The value of `tensor` for each example. Call it with this level lowered."""
        if self.owns(tensor):
            return self.unwrap(tensor)
        return tensor.expand((self._size, *tensor._shape))

    def process(self, op: OpOverload, args: Sequence[Any]) -> Any:
        is_random = Tag.nondeterministic_seeded in op.tags
        is_mapped = any(map(self.owns, tensors_in(args)))
        implicit = op.kernels.get(Key.CompositeImplicitAutograd)
        # A composite may draw random numbers without saying so, unless it is built in.
        if not (is_mapped or is_random or (implicit and op.declaration is None)):
            with self.lower():
                return op.call(args)
        rule = op.declaration and is_mapped and not is_random and op.declaration.batching_for(op)
        if rule and (result := self._apply(rule, op, args)) is not NotImplemented:
            return result
        if callable(implicit):
            return implicit(*args)
        if op.declaration is not None and not is_random:
            if Tag.inplace_view in op.tags:
                return self._change_window(op, args)
            if op.written and callable(body := op.kernels.get(Key.CompositeExplicitAutograd)):
                return body(*args)
            if op.declaration.decomposed is not None and not op.written:
                return op.declaration.expanded(*args)
        return self._loop(op, args, is_random)

    def _check_writes(self, op: OpOverload, args: Sequence[Any]) -> None:
        if not all(map(self.owns, tensors_in([args[i] for i in op.written]))):
            raise RuntimeError(
                "vmap: a value that differs between examples can't be written in place to a tensor "
                "that is not mapped. Use the out-of-place operator, or make the tensor with "
                "new_zeros() of a mapped one."
            )

    def _apply(self, rule: Callable[..., Any], op: OpOverload, args: Sequence[Any]) -> Any:
        self._check_writes(op, args)
        with self.lower():
            # An alias, in case the mapped tensor is also used as it is.
            plain = {id(each) for each in tensors_in(args)}
            inners = {
                id(x): aten.alias(x._inner) if id(x._inner) in plain else x._inner
                for x in tensors_in(args)
                if isinstance(x, Wrapper) and self.owns(x)
            }
            batch = Batch(op, self._size, list(inners.values()), args)
            result = rule(batch, *map_tensors(lambda x: inners.get(id(x), x), args))
        if result is NotImplemented:
            return result
        return args[0] if op.written else map_tensors(self.wrap, result)

    def _change_window(self, op: OpOverload, args: Sequence[Any]) -> Any:
        self._check_writes(op, args)
        if op.functional is None or not op.functional.is_view:
            raise RuntimeError("vmap does not support resizing or setting a mapped tensor")
        args[0]._inner = op.functional.call(args)._inner
        args[0]._mirror()
        return args[0]

    def _loop(self, op: OpOverload, args: Sequence[Any], is_random: bool) -> Any:
        """Run the operator once for each example: right for any operator, and slow."""
        if is_random and self._randomness == "error":
            raise RuntimeError(
                "vmap: a random operator was called with randomness='error': choose 'same' or "
                "'different'"
            )
        if is_random and self._randomness == "same" and not any(map(self.owns, tensors_in(args))):
            with self.lower():
                return op.call(args)
        if Tag.data_dependent_output in op.tags:
            raise RuntimeError("vmap: a mapped tensor has no one value to give to Python")
        self._check_writes(op, args)
        source = next((each for each in args if isinstance(each, Generator)), default_generator)
        seed = source.get_state() if is_random and self._randomness == "same" else None
        results = []
        with self.lower():
            for index in range(max(self._size, 1)):
                if seed is not None:
                    source.set_state(seed)
                results.append(op.call(map_tensors(partial(self._example, index), args)))
            if op.written and len(op._schema.returns) == 1 and op._schema.returns[0].is_write:
                return args[op.written[0]]
            return self._joined(results)

    def _example(self, index: int, tensor: Tensor) -> Tensor:
        if not self.owns(tensor):
            return tensor
        # An empty batch runs once on a stand-in, to learn the shapes of the results.
        inner = self.unwrap(tensor)
        return inner.select(0, index) if self._size else inner.new_ones(tensor._shape)

    def _joined(self, results: Sequence[Any]) -> Any:
        if isinstance(first := results[0], list | tuple):
            return type(first)(map(self._joined, zip(*results, strict=True)))
        if isinstance(first, Tensor):
            if any(each._shape != first._shape for each in results):
                raise RuntimeError("vmap: the shape of the result differs between examples")
            return self.wrap(aten.stack(list(results)).narrow(0, 0, self._size))
        if any(each != first for each in results):
            raise RuntimeError("vmap: a result that is not a tensor differs between examples")
        return first
