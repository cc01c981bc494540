"""Keeps what a recipe makes of some weights for as long as those stay as they are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

from opweave.compiler.hoisting import Recipe
from opweave.compiler.ir import Buffer, Call, Ref, buffer_of, substitute
from opweave.compiler.program import below_autograd
from opweave.compiler.tensors import conformed, tensor_at
from opweave.core import flags
from opweave.core.tensor import Tensor
from opweave.native.fingerprint import digest
from opweave.native.locks import renewed_lock

# Preparing costs about as much as this many calls gain by it.
_CALLS_TO_REPAY = 8
# After this many preparations in a row that were not repaid, the weights count as restless.
_MOST_WASTED = 3

_array = attrgetter("_array")
# By how they were made, so that programs for other sizes share them.
_results: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
# Threads whose first calls come together would each make a copy of the weights.
_cooking = renewed_lock()


def is_watchable(value: Any) -> bool:
    """Whether every write to it would be noticed."""
    return isinstance(value, Tensor) and not value.untyped_storage()._watched().borrowers


class _Cook:
    """Makes a recipe's results, except those that exist already."""

    def __init__(self, recipe: Recipe, weights: Sequence[Tensor]) -> None:
        self.recipe = recipe
        self.values: dict[Buffer, Tensor] = {}
        self.keys: dict[Buffer, Any] = {}
        for ref, tensor in zip(recipe.sources.values(), weights, strict=True):
            self.values[ref.buffer] = tensor
            watch = tensor.untyped_storage()._watched()
            if watch.borrowers:  # it may have been written to since any earlier call
                watch.changed()
            self.keys[ref.buffer] = watch.stamp, tensor.const_data_ptr()
        for call in recipe.calls:
            key = digest(
                repr((call.target, substitute((call.args, call.kwargs), self._key))).encode()
            )
            for place, made in enumerate(call.writes):
                self.keys[buffer_of(made)] = key, place, made[1:] if type(made) is Ref else None

    def _key(self, ref: Ref) -> Any:
        if ref.buffer.constant is None:
            return self.keys[ref.buffer], *ref[1:]
        return digest(self._tensor(ref)._array.tobytes()), *ref[1:3]

    def _tensor(self, ref: Ref) -> Tensor:
        constant = ref.buffer.constant
        return tensor_at(self.values[ref.buffer] if constant is None else constant, ref)

    def _run(self, call: Call) -> None:
        args, kwargs = substitute((call.args, call.kwargs), self._tensor)
        made = call.target(*args, **kwargs)
        pairs = [(call.results, made)]
        if type(call.results) is tuple:
            pairs = list(zip(call.results, made, strict=True))
        for ref, tensor in pairs:
            if ref is not None:
                self.values[ref.buffer] = conformed(tensor, ref)

    def results(self) -> list[Tensor]:
        wanted = self.recipe.results
        for buffer in wanted:
            if (found := _results.get(self.keys[buffer])) is not None:
                self.values[buffer] = found
        needed, kept = set(wanted), set(wanted)
        schedule: list[tuple[Call, set[Buffer]]] = []  # with what each is the last to read
        for call in reversed(self.recipe.calls):
            if any(x in needed and x not in self.values for x in map(buffer_of, call.writes)):
                schedule.append((call, set(map(buffer_of, call.reads)) - needed))
                needed.update(schedule[-1][1])
        with below_autograd():
            for call, dead in reversed(schedule):
                self._run(call)
                for buffer in dead - kept:
                    self.values.pop(buffer, None)
        return [_results.setdefault(self.keys[buffer], self.values[buffer]) for buffer in wanted]


class _Entry:
    """The state of one set of weights. It ends when any of them is written to, lent or freed."""

    def __init__(self, weights: Sequence[Tensor], on_end: Callable[[_Entry], None]) -> None:
        self.calls, self.results, self._on_end = 0, list[Tensor](), on_end
        self._watches = {each.untyped_storage()._watched() for each in weights}
        end = partial(_end, weakref.ref(self))
        self._arrays = [weakref.ref(each._array, end) for each in weights]
        for watch in self._watches:
            watch.listeners[id(self)] = end

    def __del__(self) -> None:
        for watch in self._watches:
            watch.listeners.pop(id(self), None)


def _end(reference: weakref.ref[_Entry], *_: Any) -> None:
    if (entry := reference()) is not None:
        entry._on_end(entry)


class _Entries(dict[tuple[int, ...], _Entry]):
    """By the identities of the weights' arrays."""

    wasted = 0

    @property
    def patience(self) -> int:
        """The calls that new weights must last before they are prepared."""
        return _CALLS_TO_REPAY if self.wasted >= _MOST_WASTED else 0

    def add(self, key: tuple[int, ...], weights: Sequence[Tensor]) -> _Entry:
        owner = weakref.ref(self)

        def remove(entry: _Entry) -> None:
            if (entries := owner()) is not None and entries.pop(key, None) is entry:
                was_wasted = entry.calls < entries.patience + _CALLS_TO_REPAY
                entries.wasted = entries.wasted + 1 if was_wasted else 0

        entry = self[key] = _Entry(weights, remove)
        return entry


class Prepared:
    """Calls `program` with the recipe's results after its inputs.

    Weights that keep changing, or that others can write to unseen, go to `plain`, which reads
    them in place. That rounds differently, so in deterministic mode they are prepared all the same.
    """

    def __init__(self, program: Any, recipe: Recipe, plain: Any) -> None:
        self._program = self._latest = program
        self._recipe, self._plain = recipe, plain
        self._entries = _Entries()
        positions = list(recipe.sources)
        self._weights: Any = itemgetter(*positions) if len(positions) > 1 else None

    @property
    def kernels(self) -> list[str]:
        return list(self._latest.kernels)

    def __call__(self, *inputs: Any) -> Any:
        pick = self._weights
        weights = pick(inputs) if pick else [inputs[i] for i in self._recipe.sources]
        key = tuple(map(id, map(_array, weights)))
        entry = self._entries.get(key)
        if entry is None and all(map(is_watchable, weights)):
            entry = self._entries.add(key, weights)
        if entry is not None:
            entry.calls += 1
        if not (results := entry and entry.results):
            is_steady = entry is not None and entry.calls > self._entries.patience
            if not (is_steady or flags.deterministic.get()):
                self._latest = self._plain
                return self._plain(*inputs)
            with _cooking:
                results = _Cook(self._recipe, weights).results()
            if entry is not None:
                entry.results = results
        self._latest = self._program
        return self._program(*inputs, *results)
