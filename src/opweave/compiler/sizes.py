"""The values that a graph's symbols have in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.compiler.ir import same_layout
from opweave.compiler.varying import Variation
from opweave.core import geometry
from opweave.core.geometry import Shape, Strides
from opweave.core.symbolic import Guard, Symbol, Symbolic, evaluate, free_symbols
from opweave.core.tensor import Tensor


class Sizes:
    """Evaluates symbolic numbers. One that depends on data raises `KeyError`.

    With a `variation`, the results are its `Varying` numbers.
    """

    def __init__(
        self, bindings: dict[Symbol, Any] | None = None, variation: Variation | None = None
    ) -> None:
        self.bindings, self.variation = bindings or {}, variation
        # For each symbol that `bind` met: an expression that reads it from `args`.
        self.sources: dict[Symbol, str] = {}
        self._known: dict[Any, Any] = {}

    def __call__(self, number: Any) -> Any:
        if not isinstance(number, Symbolic):
            return number
        if (key := number.node.original) not in self._known:
            term, variation = number.node.expr, self.variation
            self._known[key] = variation.of(term) if variation else evaluate(term, self.bindings)
        return self._known[key]

    def layout(self, tensor: Tensor) -> tuple[Shape, Strides]:
        shape, strides = tuple(map(self, tensor._shape)), tensor._strides
        return shape, tuple(map(self, strides)) if strides else geometry.contiguous_strides(shape)

    def bind(self, models: Sequence[Any], args: Sequence[Any], guards: Sequence[Guard]) -> bool:
        """Take the symbols' values from `args`, and say whether `models` describe those."""
        for position, (model, given) in enumerate(zip(models, args, strict=True)):
            places: list[tuple[str, Any, Any]] = [("", (model,), (given,))]
            if isinstance(model, Tensor) and isinstance(given, Tensor):
                places = [("._shape[{}]", model._shape, given._shape)]
                if model._strides:
                    places.append((".stride({})", model._strides, given.stride()))
            for code, numbers, values in places:
                for dim, (number, value) in enumerate(zip(numbers, values, strict=False)):
                    term = number.node.expr if isinstance(number, Symbolic) else None
                    if isinstance(term, Symbol) and term not in self.bindings:
                        if type(value) is not term.kind:
                            return False
                        self.bindings[term] = value
                        self.sources[term] = f"args[{position}]{code.format(dim)}"
        known = [g for g in guards if all(s in self.bindings for s in free_symbols(g.expr))]
        try:
            return all(map(self._describes, models, args)) and all(
                evaluate(guard.expr, self.bindings) for guard in known
            )
        except (KeyError, ArithmeticError, ValueError):
            return False

    def _describes(self, model: Any, given: Any) -> bool:
        if not isinstance(model, Tensor):
            return repr(self(model)) == repr(given)  # tells 1 from 1.0, and 0.0 from -0.0
        if not isinstance(given, Tensor) or given._dtype is not model._dtype:
            return False
        shape, strides = self.layout(model)
        return shape == given._shape and same_layout(shape, strides, given.stride())
