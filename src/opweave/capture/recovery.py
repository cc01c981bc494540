"""What happens when a graph fails on its data.

Its writes to tensors are undone, and Python runs the same code again. That leaves just the effects
of an eager call, and raises the error at the user's line, where their handlers see it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break, Location, describe, is_interrupt
from opweave.capture.faults import CompilerFaultWarning
from opweave.capture.hazards import Hazard, memory_of
from opweave.capture.tracer import Tracer
from opweave.core.generator import Generator, drawing
from opweave.core.tensor import note_write
from opweave.fx.node import Node

_SMALL = 1 << 14  # bytes that take no longer to copy than a call does
_MOST_LINES = 10

Saved = tuple[list[Any], list[Any]]


def _position(generator: Generator) -> tuple[Any, float | None]:
    """What `get_state` tells, in a twentieth of its time."""
    with drawing:
        generator._stream()
        return generator._engine_state().copy(), generator._spare_normal


class Recovery(NamedTuple):
    """How to go back to the start of a graph."""

    can_start_over: bool
    # To be saved before each run: the positions of inputs, and generators.
    inputs: Sequence[int]
    generators: Sequence[Generator]
    # The lines that can fail, and whether the program has a handler around one of them.
    locations: Sequence[Location]
    is_handled: bool

    def save(self, inputs: Sequence[Any]) -> Saved:
        arrays = [inputs[position]._array.copy() for position in self.inputs]
        return arrays, [*map(_position, self.generators)]

    def undo(self, error: BaseException, inputs: Sequence[Any], saved: Saved | None) -> bool:
        """Whether Python should start over. If not, the error is to be raised as it is."""
        if saved is not None:
            for position, array in zip(self.inputs, saved[0], strict=True):
                if (tensor := inputs[position])._array.flags.writeable:
                    tensor._array[...] = array
                    note_write(tensor)
            with drawing:
                for generator, (words, spare) in zip(self.generators, saved[1], strict=True):
                    generator._stream()
                    generator._engine_state()[:] = words
                    generator._spare_normal = spare
        if is_interrupt(error) or isinstance(error, CompilerFaultWarning):
            return False
        if not self.can_start_over:
            lines = [*map(describe, self.locations[:_MOST_LINES])]
            lines += ["  ..."] * (len(self.locations) > _MOST_LINES)
            where = "" if len(lines) == 1 else ", on one of these lines"
            error.add_note("\n".join([f"Raised in a compiled graph{where}:", *lines]))
        return self.can_start_over


def _is_small(fake: Any) -> bool:
    return all(type(size) is int for size in fake._shape) and fake.nbytes <= _SMALL


def _first_loss(tracer: Tracer) -> Hazard | None:
    """The first call whose failure would leave some of Python's work undone.

    An attribute that the trace sets for a while, and then sets back, is no loss.
    """
    stores = [each[1:] for each in tracer.effects if each[0] is dict.__setitem__]
    is_back = {(id(table), key): dict.get(table, key, NULL) is new for table, key, new in stores}
    lasting = [
        index
        for index, (method, target, *args) in enumerate(tracer.effects)
        if not (method is dict.__setitem__ and is_back[id(target), args[0]])
    ]
    # A `finally` that was traced to its end has its writes among those.
    may_tidy = bool(lasting or tracer.frames)
    for each in tracer.hazards:
        if (lasting and each.effects > lasting[0]) or "except" in each.missed:
            return each
        if may_tidy and "finally" in each.missed:
            return each
    return None


def _what_to_save(tracer: Tracer) -> tuple[bool, Collection[Node]]:
    """Whether the graph can be run again after an error, and the inputs to put back first.

    Where that would cost more than a graph break, and an error would show it, the graph ends.
    """
    watcher, written = tracer.recorder.watcher, tracer.recorder.written_inputs()
    if not tracer.hazards:
        return not (watcher.is_opaque or watcher.generators or written), []
    fakes = {node: node.meta["val"] for node in written}
    # A copy must not cost more than the write that it insures.
    cheap = {n for n, x in fakes.items() if memory_of(x) in watcher.rewritten or _is_small(x)}
    if watcher.is_opaque or any(each.grad_fn is not None for each in fakes.values()):
        needed, is_possible = set(written), False  # so that the call has no effect at all
        for hazard in () if tracer.fullgraph else tracer.hazards:
            if "except" in hazard.missed:
                raise Break("an operator in a `try` may fail", step=hazard.step)
    else:  # Entries that are only overwritten, as a key-value cache's are, may be so twice.
        needed = cheap | {n for n, x in fakes.items() if memory_of(x) in watcher.updated}
        is_possible = True
    if is_possible and needed == cheap:
        return True, cheap
    if (loss := _first_loss(tracer)) is None:
        return False, []
    if needed == cheap:
        return False, cheap
    if not tracer.fullgraph:
        reason = "an operator may fail after a side effect, in a graph that writes to a large input"
        raise Break(reason, step=loss.step)
    return is_possible, needed


def plan_recovery(tracer: Tracer) -> Recovery:
    """The recovery of a trace whose graph is finished."""
    can_start_over, saved = _what_to_save(tracer)
    recorder = tracer.recorder
    calls = (node for node in recorder.graph.nodes if node.op.startswith("call_"))
    locations = [each.location for each in tracer.hazards]
    return Recovery(
        can_start_over,
        [position for position, node in enumerate(recorder.inputs) if node in saved],
        [*recorder.watcher.generators.values()] * can_start_over,
        list(dict.fromkeys(locations or (node.meta["location"] for node in calls))),
        any("except" in each.handlers for each in tracer.hazards),
    )
