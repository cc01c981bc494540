"""Makes the calls whose arguments are the same in every run, once, while planning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from opweave.compiler.ir import Call, Function, Ref, buffer_of, substitute, values_in
from opweave.compiler.tensors import conformed, tensor_at

_MOST_FOLDED_BYTES = 4 << 20
# Once a program holds this much, only results that are no larger than a step itself are added.
_MOST_HELD_BYTES, _TINY_BYTES = 32 << 20, 1024


def _fold(call: Call, made: Ref) -> bool:
    args, kwargs = substitute(
        (call.args, call.kwargs), lambda ref: tensor_at(ref.buffer.constant, ref)
    )
    try:
        made.buffer.constant = conformed(call.target(*args, **kwargs), made)
    except (RuntimeError, IndexError, ValueError):
        return False  # it raises when its turn comes
    return True


def fold_constants(function: Function, foldable: Container[Call]) -> None:
    """A stage on the way to a constant is freed as soon as its last reader has been folded."""
    readers = Counter(buffer_of(each) for call in function.body for each in call.reads)
    readers.update(map(buffer_of, values_in(function.outputs)))
    body, held = [], 0
    for call in function.body:
        made, sources = call.results, list(map(buffer_of, call.reads))
        limit = _MOST_FOLDED_BYTES if held < _MOST_HELD_BYTES else _TINY_BYTES
        if (
            call in foldable
            and type(made) is Ref
            and all(each.constant is not None for each in sources)
            and not call.varies
            and (made.buffer.nbytes or 0) <= limit
            and _fold(call, made)
        ):
            held += made.buffer.nbytes or 0
            for source in sources:
                readers[source] -= 1
                if not readers[source]:
                    source.constant, held = None, held - (source.nbytes or 0)
        else:
            body.append(call)
    function.body = body
