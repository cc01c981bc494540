"""Makes each patch in the memory of its base, so that the write of a row costs a row.

From here on a buffer may be written more than once, and steps must keep their order with respect
to those writes. A call that writes in place has its first argument as its result.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opweave.compiler.ir import Buffer, Call, Function, Ref, buffer_of, substitute, values_in
from opweave.compiler.patches import Patch, are_alike, find_patches, is_fill
from opweave.core.dispatch.namespaces import aten


def _values_read(item: Call | Patch) -> list[Any]:
    return [] if type(item) is Call and is_fill(item) else item.reads


def _postponed(body: list[Any], inputs: set[Buffer]) -> list[Any]:
    """Each patch waits until it is needed, which lets the readers of its base go first.

    A write to one of the `inputs` keeps its place, since the caller sees it after an error.
    """
    ordered: list[Any] = []
    waiting: dict[Buffer, Patch] = {}
    for item in body:
        acts = type(item) is Call and not item.is_pure  # and so must not follow an error
        for buffer in list(waiting) if acts else map(buffer_of, item.reads):
            if buffer in waiting:
                ordered.append(waiting.pop(buffer))
        if type(item) is Patch and item.base.buffer in inputs and not item.is_copy:
            inputs.add(item.out.buffer)
            ordered.append(item)
        elif type(item) is Patch:
            waiting[item.out.buffer] = item
        else:
            ordered.append(item)
    return [*ordered, *waiting.values()]


class _Writer:
    def __init__(self, function: Function, updates: Mapping[int, int]) -> None:
        self.body: list[Call] = []
        self.reads: dict[Buffer, list[tuple[int, Ref]]] = defaultdict(list)
        # How many outputs and opaque operators may go on showing each buffer.
        self.kept = Counter(map(buffer_of, values_in(function.outputs)))
        self.temporaries: set[Buffer] = set()
        for time, item in enumerate(function.body):
            for place, each in enumerate(_values_read(item)):
                # A patch's operands are read while it writes, and so after its base.
                is_base = type(item) is Patch and not place
                self.reads[buffer_of(each)].append((2 * time + (not is_base), each))
            if type(item) is Call and item.may_keep_arguments:
                self.kept.update(map(buffer_of, item.reads))
            elif type(item) is Patch or not item.is_steady:
                self.temporaries.update(map(buffer_of, item.writes))
        self.homes: dict[Buffer, Buffer] = {}
        self.rescued: dict[Ref, Ref] = {}
        self.of_inputs: set[Patch] = set()
        patches = {item.out.buffer: item for item in function.body if type(item) is Patch}
        for position, source in updates.items():
            self._follow_update(patches, function.inputs[source], function.outputs[position])

    def _follow_update(self, patches: Mapping[Buffer, Patch], old: Ref, new: Any) -> None:
        """Allow the patches that lead from an input to its new value to write to the input."""
        if type(new) is Ref and are_alike(old, new) and self.kept[new.buffer] == 1:
            chain, buffer = list[Patch](), new.buffer
            while (patch := patches.get(buffer)) is not None and not patch.is_copy:
                if chain and self.kept[buffer]:
                    return
                chain.append(patch)
                buffer = patch.base.buffer
            if buffer is old.buffer:
                self.of_inputs.update(chain)

    def moved(self, value: Any) -> Any:
        if type(value) is not Ref or value.buffer not in self.homes:
            return value
        return self.rescued.get(value) or value._replace(buffer=self.homes[value.buffer])

    def _still_needed(self, patch: Patch, time: int) -> list[Ref] | None:
        """What is read of the base later on, or None if the patch must work on a copy."""
        base, home = patch.base, self.homes.get(patch.base.buffer, patch.base.buffer)
        if self.kept[base.buffer] or not (home in self.temporaries or patch in self.of_inputs):
            return None
        if not (are_alike(base, patch.out) and base.fills_buffer) or base in self.rescued:
            return None
        needed: dict[Ref, None] = {}
        total = 0
        for when, ref in reversed(self.reads[base.buffer]):
            if when <= 2 * time:
                break
            if ref not in needed:
                needed[ref], total = None, total + ref.numel * ref.dtype.itemsize
                if total >= (base.buffer.nbytes or 0):
                    return None
        return list(needed)

    def _copy(self, out: Ref, source: Ref) -> None:
        self.body.append(Call(aten.clone.default, (self.moved(source),), {}, out))

    def add(self, item: Call | Patch, time: int) -> None:
        if isinstance(item, Patch):
            if (needed := self._still_needed(item, time)) is None:
                self._copy(item.out, item.base)
            else:
                for ref in needed:
                    self._copy(copy := Ref.fresh(ref.dtype, ref.shape), ref)
                    self.rescued[ref] = copy
                old = item.base.buffer
                self.homes[item.out.buffer] = self.homes.setdefault(old, old)
            if item.write is None:
                return
            args = substitute(item.write.args, self.moved)
            self.body.append(replace(item.write, args=args, results=args[0]))
        elif any(buffer_of(each) in self.homes for each in item.reads):
            args, kwargs = substitute((item.args, item.kwargs), self.moved)
            self.body.append(replace(item, args=args, kwargs=kwargs))
        else:
            self.body.append(item)


def overwrite(function: Function, updates: Mapping[int, int]) -> None:
    """`updates` says which outputs are the new values of which inputs."""
    if find_patches(function):
        written = {buffer_of(function.inputs[source]) for source in updates.values()}
        function.body = _postponed(function.body, written)
        writer = _Writer(function, updates)
        for time, item in enumerate(function.body):
            writer.add(item, time)
        function.body, function.outputs = writer.body, substitute(function.outputs, writer.moved)
