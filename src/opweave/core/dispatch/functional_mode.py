"""`FunctionalTensorMode`: the functionalizer, switched on by a `with` block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from opweave._interrupts import atomic
from opweave.core.dispatch.mode_stacks import ModeKey, TorchDispatchMode
from opweave.core.keys import Key
from opweave.core.state import changed_keys
from opweave.core.tensor import Tensor


class FunctionalTensorMode(TorchDispatchMode):
    """Inside `with`, modes below see no write to a new tensor or to one from `to_functional`.

    With `pre_dispatch`, composites that neither write nor make views stay whole.
    """

    _mode_key = ModeKey.FUNCTIONAL
    supports_higher_order_operators = True
    # The transform that does the work lies above this package, and puts its class here.
    interpreter: ClassVar[Callable[..., Any]]

    def __init__(self, pre_dispatch: bool = False) -> None:
        super().__init__(Key.PreDispatch if pre_dispatch else None)
        self.pre_dispatch = pre_dispatch
        self._levels: list[Any] = []

    def __enter__(self) -> Self:
        level = type(self).interpreter(keeps_composites=self.pre_dispatch)
        TorchDispatchMode.__enter__(self)
        self._levels += [level]
        level.__enter__()
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        self._levels[-1].__exit__()
        del self._levels[-1]
        TorchDispatchMode.__exit__(self)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # The interpreter stands above every mode, and has already removed the writes.
        if not self._levels:
            raise RuntimeError("a FunctionalTensorMode acts only inside its own `with` block")
        return func(*args, **(kwargs or {}))


class NothingWrapped:
    """The `ctx` of a functionalization rule that is reached while no functionalizer runs."""

    def wrap_tensors(self, values: Any) -> Any:
        return values

    unwrap_tensors = wrap_tensors

    def functionalize(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def replace(self, input_tensor: Tensor, output_tensor: Tensor) -> None:
        input_tensor.copy_(output_tensor)

    def commit_update(self, tensor: Tensor) -> None:
        """`replace` wrote to the memory itself, so every view has the new values already."""

    sync = commit_update

    def redispatch_to_next(self) -> changed_keys:
        return changed_keys(exclude=Key.Functionalize.bit)
