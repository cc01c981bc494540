"""Guards that skip what cannot have changed.

Most guards read a model's modules, classes and globals, which stay as they are from call to call.
Once such guards have passed, a native loop compares the words of memory that they depended on, and
Python evaluates only the others. A difference there decides nothing: all guards then run.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import process_time
from typing import Any

import numpy as np

from opweave.capture.guards import Check, on_error
from opweave.capture.script import Script, listed
from opweave.capture.values import is_a, is_constant
from opweave.capture.witness import Unwatchable, Witness, is_supported
from opweave.core.collector import collector_paused
from opweave.native import Value, Var, array_arg, i64, kernel, loop, loop_while, require, when
from opweave.native.arguments import list_arg
from opweave.native.math import minimum
from opweave.native.pointers import pointer_from
from opweave.native.types import i32
from opweave.native.values import call
from opweave.nn.modules.module import Module

FEWEST_GUARDS = 200
# Full checks before the first memo. Making one costs about a hundred, so later ones wait longer.
FIRST_WAIT, _LONGEST_WAIT = 2, 512
_SMALLEST_SHARE = 0.03  # of the process's time, for guards to be worth it
# If more words than this have changed, that was an event such as `train()`, and no habit.
_MOST_RESTLESS = 32
_WORDS_AHEAD = 48


@kernel
def _recall() -> Value:
    """`run(words, objects, found)`: if each address has its word, append the objects to `found`."""
    words = array_arg("words", i64, 1, contiguous=True)
    objects, found = array_arg("objects", i64, 1, contiguous=True), list_arg("found")
    place, is_same = Var(0), Var(True)
    with loop_while(lambda: is_same.value & (place.value < words.shape[0])):
        later = minimum(place.value + 2 * _WORDS_AHEAD, words.shape[0] - 2)
        pointer_from(words.data[later], i64).prefetch()  # a model's weights have emptied the cache
        word = pointer_from(words.data[place.value], i64).load()
        with when(word != words.data[place.value + 1]):
            is_same.value = False
        place.value += 2
    with when(is_same.value):
        for number in loop(objects.shape[0]):
            item = pointer_from(objects.data[number], i64).address
            require(call("PyList_Append", i32, found, item) == 0, "out of memory", MemoryError)
    return is_same.value


class _Part:
    """What follows from the constants, or from one object that Python reads in each call."""

    def __init__(self, anchor: str | None, line: int) -> None:
        self.anchor, self.line = anchor, line
        self.words: dict[int, int] = {}
        self.wanted: list[str] = []


def _names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if type(each) is ast.Name]


class _Builder:
    def __init__(self, check: Check, seen: dict[str, Any], restless: set[Any]) -> None:
        self.check, self.seen, self.restless = check, seen, restless
        self.script = Script(check.run.__globals__)
        self.witness = Witness(dict(check.run.__globals__), restless)
        self.parts = [_Part(None, -1)]
        self.owners: dict[str, _Part] = {}  # of the variables that Python no longer reads
        self.live: dict[int, str] = {}

    def _need(self, names: Sequence[str]) -> None:
        for name in names:
            if (part := self.owners.pop(name, None)) is not None:
                part.wanted.append(name)

    def _try(self, node: Any) -> bool:
        """Leave a line to the latest part, which is checked after all that it can depend on."""
        witness, part = self.witness, self.parts[-1]
        count, witness.words = len(part.words), part.words
        with suppress(Unwatchable):
            if type(node) is ast.If:
                if witness.value(node.test) is not False:
                    raise LookupError("another thread has changed something")
                return True
            name = node.targets[0].id
            witness.names[name], self.owners[name] = witness.value(node.value), part
            return True
        while len(part.words) > count:
            part.words.popitem()
        return False

    def _distinct(self, number: int, names: Sequence[str]) -> None:
        known, count = self.witness.names, len(names)
        fixed = {id(known[name]) for name in names if name in known}
        others = [name for name in names if name not in known]
        if len(fixed) + len(others) != count:
            raise LookupError("another thread has changed something")
        if others:
            test = f"len({{*map(id, {listed(others)})}} - {self.script.constant(fixed)})"
            self.live[number] = f"if {test} != {len(others)}: return {number}"

    def sort_lines(self) -> None:
        *lines, last = self.check.lines
        for number, node in enumerate(ast.parse("\n".join(lines)).body):
            if number in self.check.groups:
                self._distinct(number, self.check.groups[number])
            elif not self._try(node):
                self.live[number] = lines[number]
                self._need(_names_in(node))
                if isinstance(node, ast.Assign):
                    self._anchor(_names_in(node.targets[0])[0], number)
        self.live[len(lines)] = last
        self._need(_names_in(ast.parse(last)))

    def _anchor(self, name: str, number: int) -> None:
        value = self.seen[name]
        is_lasting = name in self.check.lasting or is_a(value, Module)
        if is_lasting and name not in self.restless and not is_constant(value):
            self.witness.names[name] = value
            self.parts.append(_Part(name, number))

    def function(self, miss: Callable[[Sequence[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
        script, witness = self.script, self.witness
        script.constant(witness.kept)
        recall, give_up = script.constant(_recall()), f"return {script.constant(miss)}(values)"
        after: dict[int, list[str]] = {}
        for part in self.parts:
            tests, lines = [], after.setdefault(part.line, [])
            if part.anchor is not None:
                tests.append(f"id({part.anchor}) != {id(witness.names[part.anchor])}")
            if part.words or part.wanted:
                objects = [witness.names[name] for name in part.wanted]
                script.constant([x for x in objects if id(x) in witness.made or is_constant(x)])
                tables = ([*part.words.items()], [*map(id, objects)])
                words, places = (script.constant(np.array(x, np.int64).ravel()) for x in tables)
                tests.append(f"not {recall}({words}, {places}, found := [])")
            lines += [f"if {' or '.join(tests)}: {give_up}"] * bool(tests)
            lines += [f"{listed(part.wanted)} = found"] * bool(part.wanted)
        body = list(after[-1])
        for number, line in self.live.items():
            body += [line, *after.get(number, ())]
        script.lines = ["try:", *(f"    {x}" for x in body), *on_error(script, "-1")]
        return script.function("guards", "values")


class Memo:
    """`run` is like that of its `Check`, but may not tell which line failed."""

    def __init__(self, check: Check) -> None:
        self._check, self._wait, self._waited = check, FIRST_WAIT, 0
        self._times = 0.0, 0.0  # when the wait began, and how much of it the guards took
        # By address or by variable: what the last memo relied on, and what keeps changing.
        self._relied_on: dict[Any, int] = {}
        self._restless: set[Any] = set()
        is_worthwhile = len(check.lines) >= FEWEST_GUARDS and is_supported()
        self.run: Callable[[Sequence[Any]], Any] = self._in_full if is_worthwhile else check.run

    def _in_full(self, values: Sequence[Any]) -> Any:
        start = process_time()
        if type(found := self._check.run(values)) is tuple:
            end = process_time()
            since, spent = self._times if self._waited else (start, 0.0)
            self._waited, self._times = self._waited + 1, (since, spent + end - start)
            if self._waited > self._wait:
                self._waited = 0
                if self._times[1] >= _SMALLEST_SHARE * (end - since):
                    self._wait = min(2 * self._wait, _LONGEST_WAIT)
                    # It raises only if another thread changes something meanwhile.
                    with collector_paused(), suppress(LookupError, AttributeError, RuntimeError):
                        self._renew(values)
        return found

    def _renew(self, values: Sequence[Any]) -> None:
        if type(seen := self._check.run(values, True)) is not dict:
            return
        scope = self._check.run.__globals__
        restless = {id(seen[x] if x in seen else scope[x]) for x in self._check.written}
        # Every import changes the one, and every loop of a script the other.
        restless |= {id(sys.modules), id(getattr(sys.modules.get("__main__"), "__dict__", None))}
        for may_learn in (True, False):
            builder = _Builder(self._check, seen, self._restless | restless)
            builder.sort_lines()
            facts: dict[Any, int] = {}
            for part in builder.parts:
                facts |= part.words | ({part.anchor: id(seen[part.anchor])} if part.anchor else {})
            changed = [key for key, old in self._relied_on.items() if facts.get(key, old) != old]
            if not (may_learn and 0 < len(changed) <= _MOST_RESTLESS):
                break
            self._restless.update(changed)
        self._relied_on, self.run = facts, builder.function(self._in_full)
