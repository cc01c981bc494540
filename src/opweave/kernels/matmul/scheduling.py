"""Sharing tasks so that each thread works through neighbouring ones."""

from __future__ import annotations

from collections.abc import Iterator

from opweave.native import (
    Pointer,
    Value,
    Var,
    check_interrupt,
    i64,
    loop,
    loop_while,
    parallel,
    scratch,
    select,
    thread_count,
)
from opweave.native.math import minimum

_WORDS_APART = 16  # keeps each share's counter in a cache line of its own


def ceil_divide(count: Value, size: Value | int) -> Value:
    return (count + (size - 1)) // size


def useful_threads(work: Value, least: int) -> Value:
    """How many threads can each be given at least `least` of `work`."""
    return select(work < 2 * least, 1, minimum(work // least, thread_count()))


def _claims(shares: Pointer, first: Value, threads: Value) -> Iterator[Value]:
    for turn in loop(first, first + threads):
        share, task = shares + select(turn < threads, turn, turn - threads) * _WORDS_APART, Var(0)

        def claim(share: Pointer = share, task: Var[Value] = task) -> Value:
            task.value = share.atomic_add(1)
            return task.value < share[1]

        with loop_while(claim):
            check_interrupt()
            yield task.value


def workers(tasks: Value, threads: Value) -> Iterator[Iterator[Value]]:
    """Run the body once on each of `threads` threads, giving it a loop over its tasks.

    A thread takes one run of `range(tasks)` in order, then helps with what is left of the others.
    So it can keep what neighbouring tasks share, and prefetch for the next.
    """
    threads = minimum(threads, tasks)
    shares = scratch(i64, threads * _WORDS_APART)
    for thread in loop(threads):
        share = shares + thread * _WORDS_APART
        share[0], share[1] = tasks * thread // threads, tasks * (thread + 1) // threads
    for thread in parallel(threads):
        yield _claims(shares, thread, threads)
