"""The family of views: operators that show the same storage through other sizes and strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import FALLTHROUGH, Kernel
from opweave.core.dispatch.tags import Tag
from opweave.core.dtypes import dtype
from opweave.core.geometry import Shape, Strides, contiguous_strides
from opweave.core.keys import SIGNS, Key
from opweave.core.tensor import ByteLayout, Tensor, byte_layout, on_storage, take_data, with_signs
from opweave.operators.declare.batching import Batch, along
from opweave.operators.declare.declaration import Declaration, Expose, Options, Rule

# A view's dtype, sizes, strides and storage offset.
Window = tuple[dtype, Shape, Strides | None, int]
_REMEMBERED_CALLS = 512


class View(Declaration):
    """An operator whose one rule gives the `Window` of its result, or a list of them."""

    def __init__(self, schemas: Sequence[str], rule: Kernel, **options: Unpack[Options]) -> None:
        super().__init__(schemas, **options)
        self.rule = rule
        self.invert: Kernel = self._scattered
        self.batching(self._strided)

    def inverse(self, rule: Rule) -> Rule:
        """Declare `rule(source, view, *args)`: `source` as it would be after a write of `view`."""
        self.invert = rule
        return rule

    def _scattered(self, source: Tensor, view: Tensor, *args: Any) -> Tensor:
        element, shape, strides, offset = self.rule(source, *args)
        if element is not source._dtype:
            raise NotImplementedError(f"a write through {self.name} can't be functionalized")
        return source.as_strided_scatter(view, shape, strides or contiguous_strides(shape), offset)

    def result_shapes(self, op: OpOverload, args: Sequence[Any]) -> list[Shape | None]:
        windows = self.rule(*args)
        return [each[1] for each in (windows if isinstance(windows, list) else [windows])]

    def _strided(self, batch: Batch, source: Tensor, *args: Any) -> Any:
        """Serves any view, but ties a traced graph to the strides of its input."""
        if len(batch.shapes) != 1 or batch.op._schema.returns[0].type.is_list_like():
            return NotImplemented
        element, shape, strides, offset = self.rule(*batch.example)
        if element is not source._dtype:
            raise NotImplementedError(f"vmap has no rule for {self.name}")
        steps = (source.stride(0), *(strides or contiguous_strides(shape)))
        return source.as_strided((batch.size, *shape), steps, offset)

    def install(self, op: OpOverload) -> None:
        rule = self.rule

        def kernel(source: Tensor, *args: Any) -> Tensor:
            return on_storage(source.untyped_storage(), *rule(source, *args))

        windows: dict[tuple[Any, ...], tuple[*Window, ByteLayout]] = {}

        def remembering(source: Tensor, *args: Any) -> Tensor:
            key = (source._shape, source._strides, source._offset, source._dtype, args)
            if (known := windows.get(key)) is None:
                if len(windows) >= _REMEMBERED_CALLS:
                    windows.clear()
                window: Window = rule(source, *args)
                known = windows[key] = (*window, byte_layout(*window))
            element, shape, strides, offset, layout = known  # a call without a star is quicker
            return on_storage(source.untyped_storage(), element, shape, strides, offset, layout)

        def several(source: Tensor, *args: Any) -> list[Tensor]:
            storage = source.untyped_storage()
            return [on_storage(storage, *window) for window in rule(source, *args)]

        is_list = op._schema.returns[0].type.is_list_like()
        op.register(Key.CPU, several if is_list else remembering)
        op.register(Key.Meta, several if is_list else kernel)

    def install_variant(self, op: OpOverload, kernel: Kernel) -> None:
        def change_window(source: Tensor, *args: Any) -> Tensor:
            view = on_storage(source.untyped_storage(), *self.rule(source, *args))
            take_data(source, with_signs(view, source._keys & SIGNS))
            return source

        op.tags.append(Tag.inplace_view)
        op.register(Key.CPU, change_window)
        op.register(Key.Meta, change_window)


class SignFlip(View):
    """A view of the same elements that flips the sign `key` stands for. Its rule only checks."""

    def __init__(self, schema: str, check: Callable[[Tensor], None], key: Key) -> None:
        def same_window(source: Tensor) -> Window:
            check(source)
            return source._dtype, source._shape, source._strides, source._offset

        super().__init__([schema], same_window, expose=Expose.BOTH)
        self.bit = key.bit
        self.batching(along())

    def install(self, op: OpOverload) -> None:
        def kernel(source: Tensor) -> Tensor:
            view = on_storage(source.untyped_storage(), *self.rule(source))
            return with_signs(view, source._keys & SIGNS ^ self.bit)

        for key in (Key.CPU, Key.Meta):
            op.register(key, kernel)
        for key in (Key.Conjugate, Key.Negative):
            op.register(key, FALLTHROUGH)


def view(*schemas: str, **options: Unpack[Options]) -> Callable[[Kernel], View]:
    """Declare a `View`; decorates its rule."""
    return lambda rule: View(schemas, rule, **options)
