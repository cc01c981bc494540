"""Whether calls after the second, or after one at other sizes, compute what the first does.

A graph can't hold Python's state. That is sound only if what a call changes there never shows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import Expr, Symbolic, Term, evaluate
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic.regions import Point
from opweave.core.tensor import Tensor, meta_tensor
from opweave.export.dynamic_shapes import Sizes
from opweave.export.recording import Recording
from opweave.export.snapshots import Change
from opweave.export.tracing import Path, Subject, call_earlier, fake_input, record
from opweave.fx.node import Node, map_arg

# The most elements of a table, such as a mask, that is computed to be compared.
_LARGEST_TABLE = 2**26


class _Unknown:
    """Stands for state that may be anything by now. It can be added to, but not read."""

    def append(self, *_: Any) -> None:
        pass

    appendleft = add = extend = append

    def __bool__(self, *_: Any) -> NoReturn:
        raise NotImplementedError("the model reads state that changes with each call")

    __eq__ = __bool__


def _drifting(before: Path, after: Path) -> set[Hashable]:
    return {
        place
        for place in before.left | after.left
        if place not in before.left or before.left[place] != after.left.get(place)
    }


def any_later_call(subject: Subject, first: Path, second: Path) -> Path | None:
    """A trace that stands for every call after the second. None if there can't be one.

    By induction: what the second call changed again is made unknown, and the rest must stay.
    """
    if not (drifting := _drifting(first, second)):
        return second
    floors: dict[Hashable, int] = {}

    def unknown(change: Change, recording: Recording) -> Any:
        old, new, env = change.old, change.new, recording.env
        if isinstance(new, Tensor):
            return aten.empty_like(new)
        if type(new) is int and type(old) is int and new > old:  # a counter
            floors[change.place] = new
            return env.create_unbacked_size(min=new)
        if isinstance(new, Symbolic) or type(new) in (int, float):
            is_float = type(new) is float
            return env.create_float() if is_float else env.create_unbacked_size(min=None)
        return _Unknown()

    def forget(recording: Recording, leaves: list[Any]) -> None:
        for _ in range(2):
            call_earlier(subject, recording, leaves)
        for change in subject.snapshot.changes():
            if change.place not in drifting:
                continue
            if type(change.holder) in (list, deque, set) and not change.had_entry:
                for each in subject.snapshot.references(change.holder):
                    drifting.add(each.place)
                    each.assign(_Unknown())
            else:
                change.assign(unknown(change, recording))

    try:
        later = record(subject, Sizes(first.sizes.axes, first.sizes.point), prelude=forget)
    except Exception:  # noqa: BLE001  # it read what is unknown
        return None
    counts = (known(later.numbers.get(place, 0) >= floor) for place, floor in floors.items())
    return later if _drifting(second, later) <= drifting and all(counts) else None


def _inputs(subject: Subject, sizes: Sizes, point: Point) -> list[Any]:
    """The example's leaves, with the sizes that they have at `point`."""

    def resized(index: int, leaf: Tensor) -> Tensor:
        shape = (
            evaluate(each.node.original, point) if isinstance(each, Symbolic) else each
            for each in sizes.shape(index, leaf)
        )
        tensor = meta_tensor(tuple(map(int, shape)), leaf._dtype, None)
        tensor._keys = leaf._keys
        return tensor

    leaves = enumerate(subject.example.leaves)
    return [resized(index, x) if isinstance(x, Tensor) else x for index, x in leaves]


@dataclass
class _Table:
    """A tensor whose rows are looked up from the start, so that more of them change nothing."""

    rows: Tensor


def _looks_up_rows(node: Node) -> bool:
    is_selection = node.target is aten.index_select.default and node.args[1] == 0
    return is_selection or node.target in (aten.embedding.default, aten.index.Tensor)


def _folded(path: Path) -> list[Any]:
    """The calls that depend on the inputs, with all else that they use computed."""
    values: dict[Node, Any] = {
        x: path.tensors[k] for k, x in path.inputs.items() if k in path.tensors
    }
    places: dict[Node, Hashable] = {x: key for key, x in path.inputs.items()}
    calls: list[Any] = []
    for node in path.graph.nodes:
        if node.op not in ("call_function", "output"):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: values.get(x, places.get(x)))
        if node.is_impure() or any(each not in values for each in node.all_input_nodes):
            places[node] = f"call {len(calls)}"
            if _looks_up_rows(node) and node.args[0] in values and args[0].ndim:
                args = _Table(args[0]), *args[1:]
            calls.append((node.target, args, dict(kwargs)))
        elif isinstance(val := node.meta.get("val"), Tensor) and val.numel() > _LARGEST_TABLE:
            raise MemoryError
        else:
            values[node] = node.target(*args, **kwargs)
    return pytree.tree_leaves(calls)


def _is_close(first: Any, second: Any) -> bool:
    if isinstance(first, _Table) and isinstance(second, _Table):
        first, second = first.rows[: len(second.rows)], second.rows[: len(first.rows)]
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    return first is second or (
        (first._shape, first._dtype) == (second._shape, second._dtype)
        and aten.allclose(first, second, equal_nan=True)
    )


def _shows(subject: Subject, sizes: Sizes, earlier: Point, later: Point) -> bool:
    """Whether a call at some sizes is seen to change what one at others computes."""
    fixed = subject.on(replace(subject.example, leaves=_inputs(subject, sizes, later)))

    def call_before(recording: Recording, _: list[Any]) -> None:
        given = enumerate(_inputs(subject, sizes, earlier))
        fakes = [fake_input(index, x, Sizes(()), recording.fake_mode) for index, x in given]
        call_earlier(fixed, recording, [recording.add_input(x, "earlier")[1] for x in fakes])

    try:
        alone, after = (_folded(record(fixed, Sizes(()), prelude=x)) for x in (None, call_before))
    except Exception:  # noqa: BLE001  # the model refuses these sizes, or its tables are too large
        return False
    return len(alone) != len(after) or not all(map(_is_close, alone, after))


def _terms(outline: Hashable) -> list[Expr]:
    return [each for each in pytree.tree_leaves(outline) if isinstance(each, Expr)]


def _threshold(term: Term) -> float:
    """The largest number in a term, as in `max(n, 512)`."""
    if isinstance(term, Expr):
        return max(map(_threshold, term.args), default=0)
    return abs(term) if type(term) is int else 0


def remembers_sizes(subject: Subject, path: Path) -> bool:
    """Whether results are seen to depend on the sizes of an earlier call.

    A cache of the longest table so far is harmless only if its rows don't depend on its length.
    No rule proves that, so the tables are compared.
    """
    sizes = path.sizes
    here, example = sizes.point, Sizes(sizes.axes).point
    if (left := frozenset(path.left.items())) in subject.harmless:
        return False
    pairs, ranges = [(here, example)], sizes.declared.ranges
    if terms := _terms(tuple(path.left.values())):
        least = max(1, *map(_threshold, terms))
        pairs.append(
            ({x: int(min(2 * max(n, least), ranges[x][1])) for x, n in here.items()}, here)
        )
    if any(a != b and _shows(subject, sizes, a, b) for a, b in pairs):
        return True
    subject.harmless.add(left)
    return False
