"""The values that a graph's symbols have in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.compiler.ir import same_layout
from opweave.core import geometry
from opweave.core.geometry import Shape, Strides
from opweave.core.symbolic import Guard, Symbol, Symbolic, evaluate, free_symbols
from opweave.core.tensor import Tensor


class Sizes:
    """Evaluates symbolic numbers. One that depends on data raises `KeyError`."""

    def __init__(self) -> None:
        self._bindings: dict[Any, Any] = {}
        self._known: dict[Any, Any] = {}

    def __call__(self, number: Any) -> Any:
        if not isinstance(number, Symbolic):
            return number
        term = number.node.expr
        if term not in self._known:
            self._known[term] = evaluate(term, self._bindings)
        return self._known[term]

    def layout(self, tensor: Tensor) -> tuple[Shape, Strides]:
        shape, strides = tuple(map(self, tensor._shape)), tensor._strides
        return shape, tuple(map(self, strides)) if strides else geometry.contiguous_strides(shape)

    def bind(self, models: Sequence[Any], args: Sequence[Any], guards: Sequence[Guard]) -> bool:
        """Take the symbols' values from `args`, and say whether `models` describe those."""
        for model, given in zip(models, args, strict=True):
            pairs = [(model, given)]
            if isinstance(model, Tensor) and isinstance(given, Tensor):
                pairs = [*zip(model._shape, given._shape, strict=False)]
                pairs += zip(model._strides or (), given.stride(), strict=False)
            for number, value in pairs:
                if isinstance(number, Symbolic) and isinstance(term := number.node.expr, Symbol):
                    self._bindings.setdefault(term, value)
        known = [g for g in guards if all(s in self._bindings for s in free_symbols(g.expr))]
        try:
            return all(map(self._describes, models, args)) and all(
                evaluate(guard.expr, self._bindings) for guard in known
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
