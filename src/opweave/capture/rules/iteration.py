"""Iterators, and the built-in functions that consume or combine them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from functools import partial
from types import GeneratorType
from typing import Any

from opweave.capture import values
from opweave.capture.bytecode import primitives
from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break
from opweave.capture.rules.operations import index, truth
from opweave.capture.tracer import Tracer, method_rule, rule
from opweave.capture.values import ATOMS, is_a
from opweave.core.symbolic import SymInt, sym_max, sym_min
from opweave.fake import FakeTensor


def _is_native(tracer: Tracer, value: Any) -> bool:
    """Whether a value is a built-in iterator, which the trace may then advance."""
    if not (values.is_builtin(type(value)) and hasattr(type(value), "__next__")):
        return False
    if id(value) in tracer.handles:
        raise Break("an iterator from outside the graph is used", routine=True)
    return True


@rule(iter)
def _iter(tracer: Tracer, iterable: Any) -> Any:
    if type(iterable) in ATOMS or _is_native(tracer, iterable):
        return iter(iterable)
    if type(iterable) is FakeTensor and not tracer.is_patched(iterable, "__iter__"):
        return iter(tracer.do(tracer.attribute(iterable, "unbind"), 0))
    if (method := tracer.special(iterable, "__iter__")) is not NULL:
        return tracer.do(method)
    if tracer.member(tracer.type_of(iterable), "__getitem__") is NULL:
        raise TypeError(f"{tracer.type_of(iterable).__name__!r} object is not iterable")
    return _by_index(tracer, iterable)


def _by_index(tracer: Tracer, sequence: Any) -> Iterator[Any]:
    for position in itertools.count():
        try:
            item = tracer.do(operator.getitem, sequence, position)
        except (IndexError, StopIteration):
            return
        yield item


@rule(next)
def _next(tracer: Tracer, iterator: Any, *default: Any) -> Any:
    if _is_native(tracer, iterator):
        tracer.changing(iterator)
        return next(iterator, *default)
    if (method := tracer.special(iterator, "__next__")) is NULL:
        raise TypeError(f"{tracer.type_of(iterator).__name__!r} object is not an iterator")
    try:
        return tracer.do(method)
    except StopIteration:
        if not default:
            raise
    return default[0]


@method_rule(GeneratorType)
def _generator_method(tracer: Tracer, method: Any, generator: Any, *args: Any) -> Any:
    _is_native(tracer, generator)
    tracer.changing(generator)
    return method(generator, *args)


@rule(primitives.take)
def _take(tracer: Tracer, iterator: Any, count: int | None) -> list[Any]:
    return primitives.take(tracer.iterate(iterator), count)


@rule(reversed)
def _reversed(tracer: Tracer, sequence: Any) -> Any:
    if type(sequence) in ATOMS or is_a(sequence, tuple):
        return reversed(sequence)
    if type(sequence) is FakeTensor and not tracer.is_patched(sequence, "__reversed__"):
        return tracer.record(reversed, (sequence,), {})
    if (method := tracer.special(sequence, "__reversed__")) is not NULL:
        return tracer.do(method)
    positions = reversed(range(index(tracer, tracer.do(len, sequence))))
    return map(partial(tracer.do, operator.getitem, sequence), positions)


def _over_iterables(function: Any, tracer: Tracer, *iterables: Any, **options: Any) -> Any:
    fill = {"fillvalue": options.pop("fillvalue")} if "fillvalue" in options else {}
    return function(*map(tracer.iterate, iterables), **fill, **tracer.plain(options))


def _over_first(function: Any, tracer: Tracer, iterable: Any, *args: Any, **options: Any) -> Any:
    return function(tracer.iterate(iterable), *tracer.plain(args), **tracer.plain(options))


def _with_function(function: Any, tracer: Tracer, each: Any, *iterables: Any) -> Any:
    return function(tracer.callback(each), *map(tracer.iterate, iterables))


def _with_test(function: Any, tracer: Tracer, test: Any, iterable: Any) -> Any:
    def passes(item: Any) -> bool:
        return truth(tracer, item if test is None else tracer.do(test, item))

    return function(passes, tracer.iterate(iterable))


_ADAPTERS: dict[Any, tuple[Any, ...]] = {
    _over_iterables: (zip, itertools.chain, itertools.product, itertools.zip_longest),
    _over_first: (
        *(enumerate, itertools.islice, itertools.cycle, itertools.pairwise),
        *(itertools.combinations, itertools.permutations),
    ),
    _with_function: (map,),
    _with_test: (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile),
}
for _adapter, _functions in _ADAPTERS.items():
    for _function in _functions:
        rule(_function)(partial(_adapter, _function))


@rule(vars(itertools.chain)["from_iterable"])
def _chain_from(tracer: Tracer, kind: type, iterables: Any) -> Any:
    return itertools.chain.from_iterable(map(tracer.iterate, tracer.iterate(iterables)))


@rule(itertools.repeat)
def _repeat(tracer: Tracer, item: Any, *times: Any) -> Any:
    return itertools.repeat(item, *tracer.plain(times))


@rule(itertools.accumulate)
def _accumulate(tracer: Tracer, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    combine = tracer.callback(operator.add if func is None else func)
    return itertools.accumulate(tracer.iterate(iterable), combine, initial=initial)


@rule(functools.reduce)
def _reduce(tracer: Tracer, function: Any, iterable: Any, *initial: Any) -> Any:
    return functools.reduce(tracer.callback(function), tracer.iterate(iterable), *initial)


@rule(sum)
def _sum(tracer: Tracer, iterable: Any, /, start: Any = 0) -> Any:
    items = list(tracer.iterate(iterable))
    kinds = {tracer.type_of(each) for each in (*items, start)}
    # Python may add floats more exactly than one by one.
    if (float in kinds and len(items) > 2 and kinds <= ATOMS) or type(start) in (str, bytes):
        return sum(tracer.plain(items), tracer.plain(start))
    return _reduce(tracer, operator.add, items, start)


@rule(math.prod)
def _product(tracer: Tracer, iterable: Any, /, *, start: Any = 1) -> Any:
    return _reduce(tracer, operator.mul, iterable, start)


@rule(all)
def _all(tracer: Tracer, iterable: Any) -> bool:
    return all(truth(tracer, each) for each in tracer.iterate(iterable))


@rule(any)
def _any(tracer: Tracer, iterable: Any) -> bool:
    return any(truth(tracer, each) for each in tracer.iterate(iterable))


def _extreme(
    beats: Any, symbolic: Any, tracer: Tracer, *args: Any, key: Any = None, default: Any = NULL
) -> Any:
    items = list(tracer.iterate(args[0] if len(args) == 1 else args))
    if not items:
        if default is NULL or len(args) != 1:
            raise Break("min or max is given nothing")
        return default
    if key is None and all(type(each) in (int, SymInt) for each in items):
        return functools.reduce(symbolic, items)
    best = best_rank = NULL
    for item in items:
        rank = item if key is None else tracer.do(key, item)
        if best is NULL or truth(tracer, tracer.do(beats, rank, best_rank)):
            best, best_rank = item, rank
    return best


rule(max)(partial(_extreme, operator.gt, sym_max))
rule(min)(partial(_extreme, operator.lt, sym_min))


@rule(sorted)
def sort(tracer: Tracer, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    def rank(item: Any) -> Any:
        return tracer.plain(item if key is None else tracer.do(key, item))

    return sorted(tracer.iterate(iterable), key=rank, reverse=truth(tracer, reverse))
