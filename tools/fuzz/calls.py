"""Calls of every built-in overload, with arguments that fit its schema and little else.

Random arguments seldom get past an operator's checks. So most cases spoil a valid call: one that
an entry of the tests' operator table makes, directly, in a composite or in its backward pass.
"""

from __future__ import annotations

import functools
from random import Random
from typing import Any

import numpy as np

import opweave as torch
from opweave.core.dispatch.arguments import default_of, tensors_in
from opweave.core.dispatch.overload import OpOverload
from opweave.operators import catalog
from opweave.operators.declare.declaration import declared
from opweave.utils._python_dispatch import TorchDispatchMode
from tests.operators.harness import Sample, samples
from tests.operators.table import Entry, T, call, cases
from tools.fuzz.values import MOST_ELEMENTS, Operand, invent, map_leaves, reshape_together, spoil

_TUNED_WEIGHT = 12
# The values of one call, by the names of the arguments.
Arguments = dict[str, Any]

_ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8}
_SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0.0, "weight_decay": 0.1, "maximize": False}
_QKV = T(1, 2, 13, 5), T(1, 2, 70, 5), T(1, 2, 70, 6)
# The kernels that the table's small calls miss, or that have the most ways to go wrong.
_TUNED = {
    "conv1d": [call(T(2, 4, 21), T(4, 1, 3), T(4), 1, 1, 1, 4), call(T(2, 3, 40), T(7, 3, 5))],
    "conv2d": [
        call(T(1, 32, 14, 15), T(32, 32, 3, 3), None, 1, 1),
        call(T(2, 5, 9, 19), T(5, 1, 3, 3), T(5), 2, 1, 1, 5),
        call(T(5, 3, 8, 9), T(10, 3, 3, 3), T(10), 1, 1),
        call(T(2, 3, 9, 19), T(7, 3, 3, 2), T(7), 2, 1, 2),
    ],
    "conv3d": [call(T(1, 4, 3, 5, 6), T(4, 1, 2, 3, 3), None, 1, 1, 1, 4)],
    "conv_transpose2d": [call(T(2, 4, 5, 9), T(4, 3, 3, 3), None, 2, 1, 1, 2)],
    "nn.functional.scaled_dot_product_attention": [
        call(*_QKV, is_causal=True),
        call(*_QKV, T(1, 1, 13, 70, dtype=torch.bool)),
        call(T(1, 4, 3, 17), T(1, 2, 19, 17), T(1, 2, 19, 17), T(3, 19), enable_gqa=True),
    ],
    "nn.functional.linear": [call(T(13, 21), T(37, 21), T(37)), call(T(3, 35), T(19, 35))],
    "bmm": [call(T(2, 13, 21), T(2, 21, 37)), call(T(2, 13, 21), T(2, 21, 3))],
    "_fused_adam_": [
        call(*[[T(3, 19, low=1)]] * 5, [T(low=1)], **_ADAM, amsgrad=True, maximize=False)
    ],
    "_fused_sgd_": [call(*[[T(3, 19)]] * 3, **_SGD, nesterov=True, is_first_step=False)],
    "_weight_int8pack_mm": [
        call(T(rows, 35), T(19, 35, dtype=torch.int8), T(19)) for rows in (1, 3, 13)
    ],
    "rand": [call(70, 70)],
    "randperm": [call(5000)],
}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[OpOverload, list[Arguments]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        bound = list(func._forms.bind(args, kwargs or {}))
        if all(x._array is not None and not x.is_quantized for x in tensors_in(bound)):
            names = [each.name for each in func._schema.arguments]
            values = map_leaves(Operand.like, bound, torch.Tensor)
            self.calls.setdefault(func, []).append(dict(zip(names, values, strict=True)))
        return func(*args, **(kwargs or {}))


@functools.lru_cache(1)
def _valid_calls(subject: str) -> dict[OpOverload, list[Arguments]]:
    entry: Entry = _entries()[subject]
    dtype = torch.float32 if torch.float32 in entry.dtypes else entry.dtypes[0]
    chosen: list[Sample] = samples(entry, [dtype])
    chosen = [
        each for each in chosen if all(x.size <= MOST_ELEMENTS for x in each.arrays)
    ] or chosen[:1]
    with _Recorder() as recorder:
        for sample in chosen:
            with torch.inference_mode():  # here a mode sees composites whole
                sample.run(sample.tensors())
            sample.run_with_backward()
    return recorder.calls


@functools.cache
def _entries() -> dict[str, Entry]:
    tuned = {
        name: Entry(name, None, calls, orders=not name.startswith("_"))
        for name, calls in _TUNED.items()
    }
    return cases() | {f"tuned-{name}": entry for name, entry in tuned.items()}


@functools.cache
def _overloads(family: str) -> list[OpOverload]:
    packets = [getattr(torch.ops.aten, name, None) for name in (family, f"{family}_")]
    return [getattr(each, name) for each in packets if each for name in each.overloads()]


def _completed(op: OpOverload, known: Arguments, rng: Random) -> list[Any]:
    values = []
    for each in op._schema.arguments:
        if each.name in known and _fits(each.type, known[each.name]):
            values.append(known[each.name])
        elif each.is_out and isinstance(like := known.get("self"), Operand):
            out = like._replace(shape=(0,)) if rng.random() < 0.6 else like
            values.append([out] if each.type.is_list_like() else out)
        elif each.has_default_value() and rng.random() < 0.7:
            values.append(map_leaves(None, default_of(each)))
        else:
            values.append(invent(each.type, rng))
    return values


def _fits(kind: Any, value: Any) -> bool:
    if value is None:
        return kind.is_nullable()
    if kind.is_list_like():
        return isinstance(value, list)
    return not isinstance(value, list) and isinstance(value, Operand) == kind.is_tensor_like()


class Calls:
    """Neighbouring cases share a subject: an entry of the table, or an operator by itself."""

    def __init__(self, seed: int, cases_per_subject: int) -> None:
        catalog.load_all()
        np.seterr(all="ignore")
        tuned = [name for name in _entries() if name.startswith("tuned-")]
        self.seed, self.subjects = seed, [*_entries(), *sorted(declared), *tuned * _TUNED_WEIGHT]
        self._cases_per_subject = cases_per_subject
        Random(seed).shuffle(self.subjects)

    def _valid_call(self, subject: str, rng: Random) -> tuple[OpOverload, Arguments]:
        calls = _valid_calls(subject) if subject in _entries() else {}
        if not calls:
            family = subject if subject in declared else rng.choice(sorted(declared))
            return rng.choice(_overloads(family)), {}
        # Every backward pass has its products and views, which have entries of their own.
        weights = [8 if "backward" in str(op) or op._opname in subject else 1 for op in calls]
        (op,) = rng.choices(list(calls), [8, *weights[1:]])
        known = rng.choice(calls[op])
        if rng.random() < 0.25:
            op = rng.choice(_overloads(op._opname.removesuffix("_")) or [op])
        return op, known

    def spoiled(self, number: int) -> tuple[OpOverload, list[Any], Random]:
        """An operator, its arguments with `Operand`s for tensors, and a source of choices."""
        rng = Random(f"{self.seed} {number}")
        subject = self.subjects[number // self._cases_per_subject % len(self.subjects)]
        op, known = self._valid_call(subject, rng)
        values, kinds = _completed(op, known, rng), [each.type for each in op._schema.arguments]
        for _ in range(rng.choice((1, 1, 2, 3)) if values else 0):
            if rng.random() < 0.45:
                values = reshape_together(values, rng)
            else:
                place = rng.randrange(len(values))
                values[place] = spoil(kinds[place], values[place], rng)
        return op, values, rng
