"""`functionalize`: the same results, computed with no write in place.

Tensors that would share memory share a `_Memory`, which holds the current value of their base.
A write computes a new base, through the inverses of the views that lead to the written tensor,
and the other views are made again from it when they are next used.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opweave.core import geometry, pytree
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.functional_mode import FunctionalTensorMode
from opweave.core.dispatch.interpreters import Interpreter, Wrapper, surviving
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import Key
from opweave.core.state import state
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor, memory_id
from opweave.operators.declare.primitive import check_writable
from opweave.operators.declare.variants import check_castable, check_same_shape
from opweave.operators.declare.view import SignFlip, View, Window
from opweave.schema import SchemaKind


class _Memory:
    def __init__(self, value: Tensor) -> None:
        self.value = value
        self.writes = 0
        # For an argument: how it lies in its storage, and the other arguments that lie there too.
        self.window: Tensor = value
        self.neighbours: Sequence[_Memory] = ()


class _Step(NamedTuple):
    """A view operator and its arguments after the first, and what it shows of the storage."""

    op: OpOverload
    args: Sequence[Any]
    window: Window


def _is_same(first: Window, second: Window) -> bool:
    def numbers(window: Window) -> tuple[int, ...]:
        _, shape, strides, offset = window
        return offset, *shape, *(strides or geometry.contiguous_strides(shape))

    if first[0] is not second[0] or len(first[1]) != len(second[1]):
        return False
    return all(known(a == b) for a, b in zip(numbers(first), numbers(second), strict=True))


def _without_detour(steps: tuple[_Step, ...]) -> tuple[_Step, ...]:
    """Each write goes through all steps, so views that lead back to an earlier one are dropped."""
    for end in reversed(range(1, len(steps))):
        # A window doesn't say whether it is detached, or which signs it shows.
        if (view := steps[end].op.declaration).detaches or isinstance(view, SignFlip):
            break
        if _is_same(steps[end - 1].window, steps[-1].window):
            return steps[:end]
    return steps


class FunctionalTensor(Wrapper):
    __slots__ = ("_memory", "_steps", "_writes_seen")
    _memory: _Memory
    _steps: tuple[_Step, ...]
    _writes_seen: int

    def _outlive(self) -> Tensor:
        return self._interpreter.unwrap(self)

    @staticmethod
    def to_functional(tensor: Tensor) -> Tensor:
        """`tensor` as one whose writes the running `FunctionalTensorMode` removes."""
        level = state.interpreters[-1] if state.interpreters else None
        if not isinstance(level, FunctionalizeInterpreter):
            raise AssertionError("to_functional must be called inside a FunctionalTensorMode")
        return tensor if level.owns(tensor) else level.wrap(tensor)

    def from_functional(self) -> Tensor:
        """The tensor's value after the writes so far."""
        level = self._interpreter
        return level.unwrap_tensors(self) if level.is_running else self._outlive()


class FunctionalizeInterpreter(Interpreter):
    """Also the `ctx` of rules registered with `py_functionalize_impl`."""

    transform = TransformType.Functionalize

    def __init__(self, *, copies_views: bool = False, keeps_composites: bool = False) -> None:
        super().__init__()
        self.copies_views, self.keeps_composites = copies_views, keeps_composites

    def wrap(self, tensor: Tensor) -> Tensor:
        wrapper = FunctionalTensor.around(tensor, self)
        wrapper._memory, wrapper._steps, wrapper._writes_seen = _Memory(tensor), (), 0
        return wrapper

    def unwrap(self, tensor: Any) -> Tensor:
        """The current value of a tensor. Call it with this level lowered."""
        if self.owns(tensor) and tensor._writes_seen != tensor._memory.writes:
            tensor._inner = functools.reduce(self._replay, tensor._steps, tensor._memory.value)
            tensor._writes_seen = tensor._memory.writes
        return super().unwrap(tensor)

    def was_written(self, tensor: Any) -> bool:
        return self.owns(tensor) and tensor._memory.writes > 0

    def wrap_tensors(self, values: Any) -> Any:
        return pytree.tree_map_only(Tensor, self.wrap, values)

    def unwrap_tensors(self, values: Any) -> Any:
        with self._below():
            return pytree.tree_map_only(Tensor, self.unwrap, values)

    def functionalize(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _functionalized(function, self.copies_views, self.keeps_composites)

    def redispatch_to_next(self) -> Any:
        return self.lower()

    def replace(self, input_tensor: Any, output_tensor: Tensor) -> None:
        """Give a tensor a new value, which those that share its memory get at `commit_update`."""
        with self._below():
            self.unwrap(input_tensor)
            if self.owns(input_tensor):
                input_tensor._inner = self.unwrap(output_tensor)
            else:  # A write to what the function captured stays.
                input_tensor.copy_(self.unwrap(output_tensor))

    def commit_update(self, tensor: Any) -> None:
        if self.owns(tensor):
            with self._below():
                self._write(tensor, tensor._inner)

    def sync(self, tensor: Tensor) -> None:
        with self._below():
            self.unwrap(tensor)

    def _below(self) -> AbstractContextManager[None]:
        """A rule may be inside `redispatch_to_next` already."""
        return self.lower() if self in state.interpreters else nullcontext()

    def process(self, op: OpOverload, args: Sequence[Any]) -> Any:
        implicit = op.kernels.get(Key.CompositeImplicitAutograd)
        if callable(implicit) and (op.is_view or op.written or not self.keeps_composites):
            return implicit(*args)
        if op.is_view and op.declaration is not None and op.declaration.decomposed is not None:
            return op.declaration.decomposed(*args)
        if op._schema.declared.kind() is SchemaKind.out and Tag.generated in op.tags:
            return op.kernels[Key.CompositeExplicitAutograd](*args)  # type: ignore[operator]
        targets = tensors_in([args[i] for i in op.written])
        with self.lower():
            if op.is_view and self.owns(args[0]):
                return self._view(FunctionalTensor.around(args[0]._inner, self), op, args)
            if targets and all(map(self.owns, targets)):
                return (
                    self._reshape(op, args)
                    if Tag.inplace_view in op.tags
                    else self._mutate(op, args)
                )
            if any(map(self.owns, targets)):
                raise RuntimeError(f"{op} writes to tensors both inside and outside functionalize")
            # What the function captured is not its own, so views of that and writes to it stay.
            result = self._call(op, map_tensors(self.unwrap, args))
            is_captured = op.is_view and op._opname != "lift_fresh"
            return result if is_captured or targets else map_tensors(self.wrap, result)

    def _call(self, op: OpOverload, args: Sequence[Any]) -> Any:
        """Hand a call on unwrapped tensors to the level below."""
        return op.call(args)

    def _replay(self, source: Tensor, step: _Step) -> Tensor:
        op = step.op
        if self.copies_views and (packet := getattr(aten, f"{op._opname}_copy", None)):
            op = getattr(packet, op._overloadname)
        return self._call(op, (source, *step.args))

    def _view(self, result: FunctionalTensor, op: OpOverload, args: Sequence[Any]) -> Tensor:
        if not isinstance(op.declaration, View):
            raise NotImplementedError(f"functionalize can't follow the custom view {op}")
        # The function sees the strides of eager mode, whatever those of the values are.
        source, step = args[0], _Step(op, args[1:], op.declaration.rule(*args))
        result._inner = self._replay(self.unwrap(source), step)
        result._dtype, result._shape, result._strides, result._offset = step.window
        result._memory, result._steps = source._memory, _without_detour((*source._steps, step))
        result._writes_seen = source._memory.writes
        return result

    def _reshape(self, op: OpOverload, args: Sequence[Any]) -> Tensor:
        target = args[0]
        if op.functional is not None and op.functional.is_view:
            return self._view(target, op.functional, args)
        if op.functional is None or op._opname != "resize_" or target.numel():
            raise NotImplementedError("functionalize can resize only an empty tensor")
        target._inner = op.functional.call(map_tensors(self.unwrap, args))
        target._memory.value, target._steps = target._inner, ()
        target._mirror()
        return target

    def _mutate(self, op: OpOverload, args: Sequence[Any]) -> Any:
        schema, values = op._schema.declared, list(map_tensors(self.unwrap, args))
        names = [each.name for each in op._schema.arguments]
        if op.functional is None:
            # With no functional variant, the operator writes to copies that nothing else sees.
            targets = tensors_in([args[index] for index in op.written])
            if op.declaration is None:
                self._check_apart(op, targets, tensors_in(args))
            for index in op.written:
                values[index] = map_tensors(Tensor.clone, values[index])
            results = _as_tuple(op.call(values), len(schema.returns))
            updates: dict[str | None, Any] = {names[index]: values[index] for index in op.written}
        else:
            results = _as_tuple(op.functional.call(values), len(op.functional._schema.returns))
            extra = [each.name for each in schema.unreturned_writes()]
            updates = dict(zip([*schema.aliased_return_names(), *extra], results, strict=True))
        for index in op.written:
            pairs = zip(tensors_in([args[index]]), tensors_in([updates[names[index]]]), strict=True)
            for target, value in pairs:
                self._write(target, value)
        returned = [
            map_tensors(self.wrap, result) if name is None else args[names.index(name)]
            for name, result in zip(schema.aliased_return_names(), results, strict=False)
        ]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _check_apart(self, op: OpOverload, targets: Sequence[Any], tensors: Sequence[Any]) -> None:
        """A custom kernel may read through one argument what it wrote through another."""
        for target in targets:
            related = [x for x in tensors if self.owns(x) and x._memory is target._memory]
            if len(related) > 1 and sum(_overlap(target, each) for each in related) > 1:
                raise NotImplementedError(
                    f"functionalize can't follow {op} when an argument that it writes to overlaps "
                    "another: pass a clone()"
                )

    def _write(self, target: Any, value: Tensor) -> None:
        check_castable(value._dtype, target)
        check_same_shape(value._shape, target)
        check_writable(target)
        memory = target._memory
        value = value if value._dtype is target._dtype else value.to(target._dtype)
        base = memory.value
        if any(step.op._opname == "as_strided" for step in target._steps) and (
            base._offset or geometry.span(base._shape, base._strides) != base.numel()
        ):
            raise NotImplementedError("functionalize can't write through as_strided of a slice")
        sources = list(itertools.accumulate(target._steps[:-1], self._replay, initial=base))
        for source, step in reversed(list(zip(sources, target._steps, strict=False))):
            value = step.op.declaration.invert(source, value, *step.args)
        # The views that were made of the base must be possible again.
        fits = value.stride() == base.stride() and not value._offset
        memory.value = value if fits else aten.copy(base, value)
        memory.writes += 1
        for other in memory.neighbours:
            if other is not memory and _overlap(memory.window, other.window):
                _share_write(memory, other)


def _share_write(written: _Memory, other: _Memory) -> None:
    """Bring an argument up to date after a write to another that overlaps it."""
    if written.window._dtype is not other.window._dtype:
        raise NotImplementedError(
            "functionalize can't write to arguments that overlap in two dtypes"
        )
    windows = [(x._shape, x.stride(), x._offset) for x in (other.window, written.window)]
    length = max(offset + geometry.span(shape, strides) for shape, strides, offset in windows)
    storage = written.value.new_zeros((length,))
    for memory, window in zip((other, written), windows, strict=True):
        storage = aten.as_strided_scatter(storage, memory.value, *window)
    other.value = aten.copy(other.value, storage.as_strided(*windows[0]))
    other.writes += 1


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one base have an element in common."""
    origin = np.empty(1, np.uint8)

    def addresses(view: Tensor) -> Any:
        # NumPy solves this from addresses alone, so the arrays need no memory behind them.
        width = view._dtype.itemsize
        offset, shape = int(view._offset) * width, [*map(int, view._shape), width]
        steps = [*(int(stride) * width for stride in view.stride()), 1]
        return as_strided(as_strided(origin, (offset + 1,), (1,))[offset:], shape, steps)

    return np.shares_memory(addresses(first), addresses(second))


def _memory_id(tensor: Tensor) -> int:
    if isinstance(tensor, FunctionalTensor):
        return id(tensor._memory)
    if isinstance(tensor, Wrapper):
        return _memory_id(tensor._inner)
    return memory_id(tensor)


def _refuse_unshared(written: Sequence[Tensor], arguments: Iterable[Tensor]) -> None:
    """An outer transform's tensors have no storage through which a write could be shared."""
    by_memory: dict[int, list[Tensor]] = {}
    for each in arguments:
        if isinstance(each, Wrapper):
            by_memory.setdefault(_memory_id(each), []).append(each)
    for target in written:
        for other in by_memory.get(_memory_id(target), ()):
            if other is not target and _overlap(target, other):
                raise NotImplementedError(
                    "inside another transform, functionalize can't write to an argument that "
                    "overlaps another: pass their base, and take the views inside the function"
                )


def _as_tuple(result: Any, count: int) -> Sequence[Any]:
    return (result,) if count == 1 else result or ()


def _functionalized(
    func: Callable[..., Any], copies_views: bool, keeps_composites: bool
) -> Callable[..., Any]:
    @functools.wraps(func, updated=())
    def functional(*args: Any, **kwargs: Any) -> Any:
        level = FunctionalizeInterpreter(
            copies_views=copies_views, keeps_composites=keeps_composites
        )
        wrappers: dict[Tensor, Any] = {}

        def wrap_once(tensor: Tensor) -> Tensor:
            return wrappers.setdefault(tensor := surviving(tensor), level.wrap(tensor))

        args, kwargs = pytree.tree_map_only(Tensor, wrap_once, (args, kwargs))
        on_storage: dict[object, list[_Memory]] = {}
        for original, wrapper in wrappers.items():
            if (key := original._storage) is not None:
                wrapper._memory.neighbours = on_storage.setdefault(key, [])
                on_storage[key].append(wrapper._memory)
        try:
            with level:
                result = func(*args, **kwargs)
        finally:
            for neighbours in on_storage.values():
                neighbours.clear()
        result = pytree.tree_map_only(Tensor, surviving, result)
        _refuse_unshared([x for x in wrappers if level.was_written(wrappers[x])], wrappers)
        for original, wrapper in wrappers.items():
            if level.was_written(wrapper):
                if (value := wrapper._memory.value)._shape != original._shape:
                    original.resize_(value._shape)
                original.copy_(value)
            if wrapper._steps:  # such as those of `t_` and `squeeze_`
                original.as_strided_(wrapper._shape, wrapper.stride(), wrapper._offset)
        return result

    return functional


def functionalize(func: Callable[..., Any], *, remove: str = "mutations") -> Callable[..., Any]:
    """A function like `func` that writes in place only at its end, to changed arguments.

    With `remove="mutations_and_views"`, views become copies too.
    """
    if remove not in ("mutations", "mutations_and_views"):
        raise RuntimeError(f"remove is 'mutations' or 'mutations_and_views', not {remove!r}")
    return _functionalized(func, remove == "mutations_and_views", keeps_composites=False)


FunctionalTensorMode.interpreter = FunctionalizeInterpreter
