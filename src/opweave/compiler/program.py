"""A lowered function, ready to run: tables of native steps, with Python's calls between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from opweave.compiler.arena import plan_arena
from opweave.compiler.ir import (
    Buffer,
    Call,
    Function,
    Launch,
    Ref,
    buffer_of,
    substitute,
    values_in,
)
from opweave.compiler.tensors import conformed, tensor_at
from opweave.core import dtypes, geometry
from opweave.core.keys import AUTOCAST, GRAD_MODE
from opweave.core.state import changed_keys
from opweave.core.storage import allocate
from opweave.core.tensor import Tensor, adopt, shallow_copy
from opweave.native.steps import Step, Steps
from opweave.operators.declare.spec import Spec

# A run keeps two lists with a slot for each buffer outside the arena: values, and their arrays.
_Slots = list[Any]


def below_autograd() -> changed_keys:
    """A traced graph has its casts already, and its gradients are another graph's business."""
    return changed_keys(drop=GRAD_MODE, exclude=AUTOCAST)


def _bytes(count: int) -> Tensor:
    return adopt(allocate((count,), dtypes.uint8.numpy), (count,), dtypes.uint8)


def _array_or_none(value: Any) -> Any:
    return value._array if isinstance(value, Tensor) else None


def _touched(item: Call | Launch) -> list[Any]:
    return [*item.reads, *item.writes] if isinstance(item, Call) else list(item.refs())


def _allocator(buffer: Buffer, shown: Sequence[Any]) -> Callable[[], Tensor]:
    """Makes the buffer's memory, if possible as the very tensor that will be wanted."""
    for ref in shown:
        if ref.fills_buffer:
            is_plain = ref.strides == geometry.contiguous_strides(ref.shape)
            spec = Spec(ref.shape, ref.dtype, None if is_plain else ref.strides)
            return lambda: adopt(spec.allocate(), spec.shape, spec.dtype, spec.strides)
    return partial(_bytes, buffer.nbytes or 0)


class Program:
    """Called with inputs that are laid out as planned, it gives the list of outputs.

    Each call has an arena of its own, so threads may share a program.
    """

    def __init__(self, function: Function) -> None:
        self.inputs, self._captured = function.inputs, function.captured
        self._outputs = list(function.outputs)
        first: dict[Ref, int] = {}
        self._repeats = [
            position
            for position, each in enumerate(self._outputs)
            if type(each) is Ref and first.setdefault(each, position) != position
        ]
        self.kernels = [
            f"python: {item.name}" if isinstance(item, Call) else item.name
            for item in function.body
        ]
        # The inputs have the first slots, and the arena the next.
        self._slots = {buffer_of(x): i for i, x in enumerate(self.inputs) if values_in(x)}
        self._arena = len(self.inputs)
        self._initial: _Slots = [None]
        self._stages: list[Callable[[_Slots, _Slots], None]] = []
        self._offsets: dict[Buffer, int] = {}
        self._plan(function)
        takes_tensors = all(type(each) is Ref for each in self.inputs)
        self._array_of: Any = attrgetter("_array") if takes_tensors else _array_or_none
        self._initial_arrays = list(map(_array_or_none, self._initial))

    def _add_slot(self, buffer: Buffer) -> None:
        if buffer not in self._slots:
            self._slots[buffer] = self._arena + len(self._initial)
            self._initial.append(buffer.constant)

    def _plan(self, function: Function) -> None:
        body, outputs = function.body, values_in(self._outputs)
        lives: dict[Buffer, tuple[int, int]] = {}
        for time, values in enumerate([*map(_touched, body), outputs]):
            for buffer in map(buffer_of, values):
                lives[buffer] = lives[buffer][0] if buffer in lives else time, time
        # The arena is not for memory that may be referred to after its last step, nor for
        # operators that count from the start of a storage.
        exposed: dict[Buffer, list[Any]] = {}
        for item in body:
            if isinstance(item, Call):
                if not item.is_builtin or item.is_view or item.name.startswith("as_strided"):
                    outputs = outputs + item.reads
                for value in item.writes:
                    self._add_slot(buffer_of(value))
        for value in outputs:
            exposed.setdefault(buffer_of(value), []).append(value)
        for buffer in lives:
            if buffer.constant is not None:
                self._add_slot(buffer)
        for ref, _ in self._captured:
            self._add_slot(ref.buffer)
        made: dict[int, list[tuple[int, Any]]] = {}
        for buffer, shown in exposed.items():
            if buffer not in self._slots:
                self._add_slot(buffer)
                entry = self._slots[buffer], _allocator(buffer, shown)
                made.setdefault(lives[buffer][0], []).append(entry)
        ended: dict[int, list[int]] = {}
        for buffer, slot in self._slots.items():
            if slot > self._arena and buffer in lives:
                ended.setdefault(lives[buffer][1], []).append(slot)
        temporary = {buffer: life for buffer, life in lives.items() if buffer not in self._slots}
        self._offsets, self.arena_bytes = plan_arena(temporary)
        for is_call, run in itertools.groupby(range(len(body)), lambda i: type(body[i]) is Call):
            times = list(run)
            dead = [slot for time in times for slot in ended.get(time, ())]
            if is_call:
                self._stages += [partial(self._call, body[t], ended.get(t, ())) for t in times]
            else:
                steps = Steps([self._step(body[time]) for time in times])
                fresh = [entry for time in times for entry in made.get(time, ())]
                self._stages.append(partial(self._walk, steps, fresh, dead))

    def _step(self, launch: Launch) -> Step:
        def passed(value: Any) -> Any:
            if type(value) is Ref:
                slot = self._slots.get(value.buffer, self._arena)
                return value.region(slot, self._offsets.get(value.buffer, 0))
            return self._step(value) if type(value) is Launch else value

        arguments = list(map(passed, launch.arguments))
        return Step(launch.kernel, arguments, passed(launch.fallback), launch.name)

    def _value(self, values: _Slots, wanted: Ref | Buffer) -> Any:
        if isinstance(wanted, Buffer):
            return values[self._slots[wanted]]
        base = values[self._slots.get(wanted.buffer, self._arena)]
        return tensor_at(base, wanted, self._offsets.get(wanted.buffer, 0))

    @staticmethod
    def _walk(steps: Steps, fresh: Any, dead: Any, values: _Slots, arrays: _Slots) -> None:
        for slot, make in fresh:
            values[slot] = tensor = make()
            arrays[slot] = tensor._array
        steps(arrays)
        for slot in dead:
            values[slot] = arrays[slot] = None

    def _call(self, call: Call, dead: Any, values: _Slots, arrays: _Slots) -> None:
        args, kwargs = substitute((call.args, call.kwargs), partial(self._value, values))
        with below_autograd():
            self._keep(call.results, call.target(*args, **kwargs), values, arrays)
        for slot in dead:
            values[slot] = arrays[slot] = None

    def _keep(self, place: Any, result: Any, values: _Slots, arrays: _Slots) -> None:
        if type(place) is Ref:
            slot = self._slots[place.buffer]
            tensor = conformed(result, place)
            arena = values[self._arena]
            if arena is not None and tensor._storage is arena.untyped_storage():
                tensor = conformed(tensor.clone(), place)  # the operator returned its argument
            values[slot], arrays[slot] = tensor, tensor._array
        elif type(place) is Buffer:
            values[self._slots[place]] = result
        elif type(place) is tuple and place:
            for part, each in zip(place, result, strict=True):
                self._keep(part, each, values, arrays)

    def __call__(self, *inputs: Any) -> list[Any]:
        values = [*inputs, *self._initial]
        arrays = [*map(self._array_of, inputs), *self._initial_arrays]
        if self._offsets:
            values[self._arena] = arena = _bytes(self.arena_bytes)
            arrays[self._arena] = arena._array
        for ref, tensor in self._captured:
            self._keep(ref, tensor, values, arrays)
        for stage in self._stages:
            stage(values, arrays)
        outputs: list[Any] = substitute(self._outputs, partial(self._value, values))
        for position in self._repeats:  # such as a tensor and its `detach()`
            outputs[position] = shallow_copy(outputs[position], Tensor)
        return outputs

    def checked(self, *inputs: Any) -> list[Any]:
        """The same, for inputs of any layout."""
        pairs = zip(inputs, self.inputs, strict=True)
        return self(*[conformed(x, ref) if type(ref) is Ref else x for x, ref in pairs])
