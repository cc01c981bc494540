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
    map_numbers,
    substitute,
    values_in,
)
from opweave.compiler.tensors import conformed, tensor_at
from opweave.compiler.varying import Numbers, Varying
from opweave.core import dtypes, geometry
from opweave.core.keys import AUTOCAST, GRAD_MODE
from opweave.core.state import changed_keys
from opweave.core.storage import allocate
from opweave.core.tensor import Tensor, adopt, shallow_copy
from opweave.native.steps import Region, Step, Steps, Variable
from opweave.operators.declare.spec import Spec

_NO_NUMBERS = Numbers((), ())


class _Run:
    """One call. Each buffer outside the arena has a slot for its value, and one for its array."""

    __slots__ = ("values", "arrays", "numbers", "specs")

    def __init__(self, values: list[Any], arrays: list[Any], numbers: Numbers) -> None:
        self.values, self.arrays, self.numbers = values, arrays, numbers
        self.specs: Sequence[Spec] = ()

    def filled(self, tree: Any) -> Any:
        values = self.numbers.values
        return map_numbers(tree, lambda number: values[number.slot]) if values else tree

    def free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.values[slot] = self.arrays[slot] = None


def below_autograd() -> changed_keys:
    """A traced graph has its casts already, and its gradients are another graph's business."""
    return changed_keys(drop=GRAD_MODE, exclude=AUTOCAST)


def _array_or_none(value: Any) -> Any:
    return value._array if isinstance(value, Tensor) else None


def _touched(item: Call | Launch) -> list[Any]:
    return [*item.reads, *item.writes] if isinstance(item, Call) else list(item.refs())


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
        self._numbers = self._slots[function.numbers] if function.numbers else None
        self._initial: list[Any] = [None]
        self._stages: list[Callable[[_Run], None]] = []
        # The layouts of what a call allocates, and the tensors that some slots hold.
        self._layouts: dict[Any, tuple[int, Any]] = {}
        self._held = {each.buffer: each for each in self.inputs if type(each) is Ref}
        self._offsets: dict[Buffer, int] = {}
        self._plan(function)
        takes_tensors = all(type(each) is Ref or each is function.numbers for each in self.inputs)
        self._array_of: Any = attrgetter("_array") if takes_tensors else _array_or_none
        self._specs = None if function.numbers else self._filled_specs(_Run([], [], _NO_NUMBERS))
        # Most outputs are just what their slots hold.
        self._direct = [
            self._slots[x.buffer] if type(x) is Ref and self._held.get(x.buffer) is x else -1
            for x in self._outputs
        ]
        self._indirect = [position for position, slot in enumerate(self._direct) if slot < 0]
        self._initial_arrays = list(map(_array_or_none, self._initial))

    def _add_slot(self, buffer: Buffer) -> None:
        if buffer not in self._slots:
            self._slots[buffer] = self._arena + len(self._initial)
            self._initial.append(buffer.constant)

    def _layout(self, shape: Any, dtype: dtypes.dtype, strides: Any = None) -> int:
        key = dtype, map_numbers((shape, strides), self._variable)
        return self._layouts.setdefault(key, (len(self._layouts), (shape, dtype, strides)))[0]

    def _layout_of(self, buffer: Buffer, shown: Sequence[Ref]) -> int:
        """How to make the buffer's memory: if possible, as the very tensor that will be wanted."""
        for ref in shown:
            if ref.fills_buffer:
                self._held[buffer] = ref
                is_plain = ref.strides == geometry.contiguous_strides(ref.shape)
                return self._layout(ref.shape, ref.dtype, None if is_plain else ref.strides)
        return self._layout((buffer.nbytes or 0,), dtypes.uint8)

    def _filled_specs(self, run: _Run) -> list[Spec]:
        return [Spec(*run.filled(layout)) for _, layout in self._layouts.values()]

    def _variable(self, number: Varying) -> Variable:
        if self._numbers is None or not number.owner.is_open:
            raise TypeError(f"no call gives the value of {number}")
        return Variable(number.slot)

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
                if item.may_keep_arguments:
                    outputs = outputs + item.reads
                for value in () if item.is_in_place else item.writes:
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
                entry = self._slots[buffer], self._layout_of(buffer, shown)
                made.setdefault(lives[buffer][0] if buffer.nbytes else -1, []).append(entry)
        if -1 in made:  # no step need fill these
            self._stages.append(partial(self._walk, lambda *_: None, made[-1], ()))
        ended: dict[int, list[int]] = {}
        for buffer, slot in self._slots.items():
            if slot > self._arena and buffer in lives:
                ended.setdefault(lives[buffer][1], []).append(slot)
        temporary = {buffer: life for buffer, life in lives.items() if buffer not in self._slots}
        self._offsets, self.arena_bytes = plan_arena(temporary)
        self._arena_layout = self._layout((self.arena_bytes,), dtypes.uint8)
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
                region = value.region(slot, self._offsets.get(value.buffer, 0))
                if self._numbers is None:
                    return region
                return Region._make(map_numbers((*region,), self._variable))
            if type(value) is Varying:
                return self._variable(value)
            return self._step(value) if type(value) is Launch else value

        arguments = list(map(passed, launch.arguments))
        return Step(launch.kernel, arguments, passed(launch.fallback), launch.name)

    def _value(self, run: _Run, wanted: Ref | Buffer) -> Any:
        if isinstance(wanted, Buffer):
            return run.values[self._slots[wanted]]
        base = run.values[self._slots.get(wanted.buffer, self._arena)]
        return tensor_at(base, wanted, run.filled(self._offsets.get(wanted.buffer, 0)))

    @staticmethod
    def _walk(steps: Any, fresh: Any, dead: Any, run: _Run) -> None:
        values, arrays, specs = run.values, run.arrays, run.specs
        for slot, layout in fresh:
            spec = specs[layout]
            arrays[slot] = array = spec.allocate()
            values[slot] = adopt(array, spec.shape, spec.dtype, spec.strides)
        steps(arrays, run.numbers._array)
        run.free(dead)

    def _call(self, call: Call, dead: Any, run: _Run) -> None:
        args, kwargs, results = run.filled((call.args, call.kwargs, call.results))
        given: list[Any] = []

        def value(wanted: Ref | Buffer) -> Any:
            given.append(self._value(run, wanted))
            return given[-1]

        args, kwargs = substitute((args, kwargs), value)
        with below_autograd():
            made = call.target(*args, **kwargs)
            if not call.is_in_place:
                self._keep(results, made, run, () if call.may_keep_arguments else given)
        run.free(dead)

    def _keep(self, place: Any, result: Any, run: _Run, reused: Sequence[Any] = ()) -> None:
        """`reused` has the tensors whose memory later steps may write to."""
        if type(place) is Ref:
            slot = self._slots[place.buffer]
            tensor = conformed(result, place)
            storage = tensor._storage
            for each in reused:
                if each is tensor or (
                    storage is not None and storage is getattr(each, "_storage", None)
                ):
                    tensor = conformed(tensor.clone(), place)  # the operator returned its argument
                    break
            run.values[slot], run.arrays[slot] = tensor, tensor._array
        elif type(place) is Buffer:
            run.values[self._slots[place]] = result
        elif type(place) is tuple and place:
            for part, each in zip(place, result, strict=True):
                self._keep(part, each, run, reused)

    def __call__(self, *inputs: Any) -> list[Any]:
        values = [*inputs, *self._initial]
        arrays = [*map(self._array_of, inputs), *self._initial_arrays]
        run = _Run(values, arrays, _NO_NUMBERS if self._numbers is None else inputs[self._numbers])
        run.specs = self._specs or self._filled_specs(run)
        if self._offsets:
            shape = run.specs[self._arena_layout].shape
            arrays[self._arena] = arena = allocate(shape, dtypes.uint8.numpy)
            values[self._arena] = adopt(arena, shape, dtypes.uint8)
        for ref, tensor in self._captured:
            self._keep(ref, tensor, run)
        for stage in self._stages:
            stage(run)
        outputs = [values[slot] for slot in self._direct]
        for position in self._indirect:
            wanted = run.filled(self._outputs[position])
            outputs[position] = substitute(wanted, partial(self._value, run))
        for position in self._repeats:  # such as a tensor and its `detach()`
            outputs[position] = shallow_copy(outputs[position], Tensor)
        return outputs

    def checked(self, *inputs: Any) -> list[Any]:
        """The same, for inputs of any layout."""
        run = _Run([], [], _NO_NUMBERS if self._numbers is None else inputs[self._numbers])
        pairs = zip(inputs, run.filled(self.inputs), strict=True)
        return self(*[conformed(x, ref) if type(ref) is Ref else x for x, ref in pairs])
