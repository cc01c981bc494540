"""The Mersenne Twister and a shuffle, for large draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    cast,
    current_target,
    i64,
    kernel,
    loop,
    loop_while,
    math,
    require,
    u32,
    vectors,
    when,
)

WORDS = 624
_LAG = 397
_AHEAD = 16  # swaps between asking for a cache line and needing it


def _twisted(word: Value, following: Value, lagged: Value) -> Value:
    joined = word & 0x80000000 | following & 0x7FFFFFFF
    return lagged ^ joined >> 1 ^ (joined & 1) * 0x9908B0DF


def _tempered(word: Value) -> Value:
    word = word ^ word >> 11
    word = word ^ word << 7 & 0x9D2C5680
    word = word ^ word << 15 & 0xEFC60000
    return word ^ word >> 18


def _renew(words: Pointer, lanes: int) -> None:
    """Words depend on new ones 227 places back, which is further than any vector reaches."""
    turn = WORDS - _LAG
    for start, stop, lag in ((0, turn, _LAG), (turn, WORDS - 1, -turn)):
        for index, mask in vectors(stop - start, lanes):
            here = words + start + index
            here.store(_twisted(*[(here + step).load(lanes, mask) for step in (0, 1, lag)]), mask)
    words[WORDS - 1] = _twisted(words[WORDS - 1], words[0], words[_LAG - 1])


@kernel
def draw_words(element: np.dtype[Any]) -> None:
    """Fill `out` and advance `state`, which is the words and then the index of the next one.

    A 64-bit element is two words, the high one first.
    """
    out = array_arg("out", element, 1, writable=True, contiguous=True)
    state = array_arg("state", np.uint32, 1, writable=True, contiguous=True)
    require(state.shape[0] == WORDS + 1, "a twister's state is its words and an index")
    lanes, words, results = current_target().lanes(np.uint32), state.data, out.data.view(np.uint32)
    total = out.shape[0] * (element.itemsize // 4)
    done, position = Var(0, i64), Var(cast(words[WORDS], i64), i64)
    with loop_while(lambda: done.value < total):
        with when(position.value >= WORDS):
            _renew(words, lanes)
            position.value = 0
        count = math.minimum(WORDS - position.value, total - done.value)
        for index, mask in vectors(count, lanes):
            drawn = _tempered((words + position.value + index).load(lanes, mask))
            (results + done.value + index).store(drawn, mask)
        done.value += count
        position.value += count
    words[WORDS] = cast(position.value, u32)
    if element.itemsize == 8:
        for index, mask in vectors(out.shape[0], lanes // 2):
            pairs = (out.data + index).load(lanes // 2, mask)
            (out.data + index).store(pairs << 32 | pairs >> 32, mask)


@kernel
def shuffle(element: np.dtype[Any]) -> None:
    """Swap each item but the last with the one at or after it that its word picks.

    The words are overwritten.
    """
    items = array_arg("items", np.int64, 1, writable=True, contiguous=True)
    words = array_arg("words", element, 1, writable=True, contiguous=True)
    count = words.shape[0]
    require(items.shape[0] == count + 1, "a shuffle takes a word for each item but the last")
    for index in loop(count):
        words.data[index] = words.data[index] % cast(count + 1 - index, element)
    for index in loop(count):
        later = math.minimum(index + _AHEAD, count - 1)
        (items.data + later + cast(words.data[later], i64)).prefetch(write=True)
        other = index + cast(words.data[index], i64)
        items.data[index], items.data[other] = items.data[other], items.data[index]
