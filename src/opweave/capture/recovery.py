"""What happens when a graph fails on its data.

Its writes to tensors are undone, and Python runs the same code again. That leaves just the effects
of an eager call, and raises the error at the user's line, where their handlers see it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opweave.capture.errors import Location, describe, is_interrupt
from opweave.capture.faults import CompilerFaultWarning
from opweave.capture.hazards import memory_of
from opweave.capture.recording import Recorder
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


def what_to_save(recorder: Recorder, at_any_cost: bool) -> tuple[bool, list[Node]]:
    """Whether a graph can be run again after an error, if these inputs are put back first.

    A copy must not cost more than the write that it insures. A large tensor of which some entries
    are only overwritten, such as a key-value cache, needs none: writing them twice does no harm.
    """
    watcher, written = recorder.watcher, recorder.written_inputs()
    is_possible, nodes = not watcher.is_opaque, []
    for node in written:
        memory = memory_of(fake := node.meta["val"])
        is_possible &= fake.grad_fn is None  # a history can't be undone
        if memory in watcher.rewritten or _is_small(fake):
            nodes.append(node)
        elif memory in watcher.updated:
            nodes += [node] * at_any_cost
            is_possible &= at_any_cost
    if is_possible:
        return True, nodes
    return False, written if at_any_cost else []
