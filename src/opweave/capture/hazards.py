"""`Watcher`: what a trace's operators do besides giving results, and which of them can fail."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweave.capture.errors import Location
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.modes import TorchDispatchMode
from opweave.core.dispatch.tags import Tag
from opweave.core.generator import Generator, default_generator
from opweave.core.tensor import Tensor

# Operators that check floats or masks. Any other that takes integers may take them as indices.
_CHECKS_VALUES = re.compile(
    "linalg|cholesky|assert|check|multinomial|bernoulli|binomial|normal$|poisson|histc|quantile"
    "|binary_cross_entropy$|local_scalar|masked_scatter|^index"
)
_DIVIDES = re.compile("div|remainder|fmod|pow")
_MOVES_VALUES = frozenset({"cat", "clone", "copy_", "_to_copy", "fill_", "zero_", "cumsum"})
_OVERWRITES = frozenset(
    {"copy_", "fill_", "zero_", "index_copy_", "index_fill_", "index_put_", "masked_fill_"}
    | {"scatter_"}
)
_READS_NO_VALUES = re.compile("^new_|^sym_|_like$")
_PICKS_ELEMENTS = re.compile("index|scatter|put")


class Hazard(NamedTuple):
    """A recorded call that can fail on its data."""

    step: int
    location: Location
    effects: int  # how many writes to Python's objects come before it
    # The kinds of handler around it, and of those that an error at the graph's start would miss.
    handlers: set[str]
    missed: set[str]


def memory_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _can_fail(op: Any, tensors: Sequence[Tensor]) -> bool:
    """Whether an operator that accepts these fakes may raise an error for real data."""
    name = op._opname
    if op.declaration is None or _CHECKS_VALUES.search(name):
        return True
    if op.is_view or name in _MOVES_VALUES or _READS_NO_VALUES.search(name):
        return False
    if Tag.reduction in op.tags:
        return False
    if Tag.pointwise in op.tags:
        return bool(_DIVIDES.search(name)) and all(each._dtype.kind in "iub" for each in tensors)
    return any(each._dtype.kind in "iu" for each in tensors)


class Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.acts = 0
        self.hazards = 0  # operators that can fail
        self.generators: dict[int, Generator] = {}
        # Whether something ran that is not built in, and so must not run twice.
        self.is_opaque = False
        self.reshaped: set[int] = set()  # tensors
        # Storages: written at all; written whole; and written so that doing it twice would matter.
        self.written: set[int] = set()
        self.rewritten: set[int] = set()
        self.updated: set[int] = set()
        self._read: dict[int, Tensor] = {}

    def draws(self, generator: Generator = default_generator) -> None:
        self.generators[id(generator)] = generator

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        tensors = tensors_in(given)
        written, overwrites = _writes(func, args, kwargs)
        if not (func.is_view or _READS_NO_VALUES.search(func._opname)):
            self._read.update({memory_of(each): each for each in tensors[overwrites:]})
        for tensor in written:
            self._note_write(func, tensor)
        is_opaque = func.declaration is None or func.effect is not None
        self.acts += bool(written or is_opaque or not func._schema.returns)
        self.hazards += _can_fail(func, tensors)
        self.is_opaque |= is_opaque
        if Tag.nondeterministic_seeded in func.tags:
            self.draws(*[each for each in given if isinstance(each, Generator)])
        return func(*args, **kwargs)

    def _note_write(self, op: Any, tensor: Tensor) -> None:
        self.written.add(memory := memory_of(tensor))
        if memory in self._read:
            self.updated.add(memory)
        if tensor._base is None and op.declaration and not _PICKS_ELEMENTS.search(op._opname):
            self.rewritten.add(memory)
        if Tag.inplace_view in op.tags or Tag.out in op.tags:
            self.reshaped.add(id(tensor))


def _writes(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Tensor], bool]:
    """The tensors that a call writes to, and whether it sets its first one without reading it."""
    name = op._opname
    if not (op.written or "batch_norm" in name or "instance_norm" in name):
        return [], False
    bound = op._forms.bind(args, kwargs)
    given = dict(zip((each.name for each in op._schema.arguments), bound, strict=True))
    if op.written:
        combines = given.get("accumulate") or given.get("reduce")
        overwrites = op.declaration is not None and name in _OVERWRITES and not combines
        return tensors_in([bound[index] for index in op.written]), overwrites
    # Their schemas don't say that they update the running statistics.
    is_training = given.get("training", given.get("use_input_stats"))
    statistics = [given.get("running_mean"), given.get("running_var")]
    return tensors_in(statistics if is_training else []), False
