"""Takes the work that depends on weights alone out of a function, to be done ahead of its calls."""

from __future__ import annotations

from dataclasses import dataclass

from opweave.compiler.ir import Buffer, Call, Function, Ref, buffer_of, values_in

# A result may be larger than its arguments up to this size.
_SMALL_BYTES = 4 << 20
# All results together may take this many times the weights, and this much more. A loop would
# otherwise have each of its stages kept.
_MOST_COPIES, _SPARE_BYTES = 8, 32 << 20


@dataclass
class Recipe:
    """`calls` make the `results` from the `sources`, which are inputs by position."""

    sources: dict[int, Ref]
    calls: list[Call]
    results: list[Buffer]


def _size(values: list[Ref | Buffer]) -> int:
    return sum(buffer.nbytes or 0 for buffer in set(map(buffer_of, values)))


def mark_steady(function: Function) -> None:
    """Given the inputs that are steady, find the results that are."""
    # What the caller gets, or an opaque operator may keep or write to, is made anew in each call.
    exposed = values_in(function.outputs)
    exposed += [x for call in function.body if not call.takes_any_layout for x in call.reads]
    private = set(map(buffer_of, exposed))
    weights = [each for each in values_in(function.inputs) if buffer_of(each).is_steady]
    room = _MOST_COPIES * _size(weights) + _SPARE_BYTES
    for call in function.body:
        if (
            call.takes_any_layout
            and all(type(each) is Ref and each.is_fixed for each in call.reads)
            and any(buffer_of(each).is_steady for each in call.reads)
            and all(type(each) is Ref and each.buffer not in private for each in call.writes)
            and not call.varies
            and _size(call.writes) <= min(room, max(_size(call.reads) * 17 // 16, _SMALL_BYTES))
        ):
            room -= _size(call.writes)
            for each in call.writes:
                buffer_of(each).is_steady = True


def hoist(function: Function) -> Recipe | None:
    """Remove the steady calls. What the rest needs of them becomes the function's last inputs."""
    calls = [item for item in function.body if type(item) is Call and item.is_steady]
    if not calls:
        return None
    function.body = [item for item in function.body if not (type(item) is Call and item.is_steady)]
    needed, read = function.uses(), {buffer_of(each) for call in calls for each in call.reads}
    results = [ref for call in calls for ref in call.writes if buffer_of(ref) in needed]
    sources = {i: x for i, x in enumerate(function.inputs) if type(x) is Ref and x.buffer in read}
    function.inputs = [*function.inputs, *results]
    return Recipe(sources, calls, list(map(buffer_of, results)))
