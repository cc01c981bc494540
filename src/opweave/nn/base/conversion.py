"""Changing the dtype, device or layout of a module's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, cast

from opweave.autograd import no_grad
from opweave.core import devices, dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.base.traversal import Traversal
from opweave.nn.parameter import Parameter, is_lazy

Convert = Callable[[Tensor], Tensor]


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format that arguments of `to` name."""
    if "tensor" in kwargs:
        args = (kwargs.pop("tensor"), *args)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], dtypes.dtype):
        args = (kwargs.pop("device", None), *args)

    def to(
        device: Any = None,
        dtype: Any = None,
        non_blocking: bool = False,
        *,
        memory_format: Any = None,
    ) -> tuple[Any, Any, bool, Any]:
        if not isinstance(dtype, dtypes.dtype | None):
            raise TypeError(f"to() expected a dtype, not {dtype!r}")
        place = None if device is None else devices.device(device)
        return place, dtype, non_blocking, memory_format

    return to(*args, **kwargs)


def _converted(parameter: Parameter, convert: Convert) -> Parameter:
    """The same object where it can hold the new data, so that optimizers still know it."""
    grad = parameter.grad
    with no_grad():
        data = convert(parameter)
        new_grad = None if grad is None else convert(grad)
    # A wrapper subclass keeps its values in attributes, which assigning to `data` would not move.
    is_wrapper = data is not parameter and data._array is None and not data.is_meta
    if is_wrapper and type(data) is type(parameter):
        vars(parameter).update(vars(data))
    if data.is_meta != parameter.is_meta or type(data) not in (Tensor, type(parameter)):
        parameter = (
            cast(Parameter, data) if is_lazy(data) else Parameter(data, parameter.requires_grad)
        )
    elif data is not parameter:
        parameter.data = data
    parameter.grad = new_grad
    return parameter


class Conversion(Traversal):
    """`to` and its short forms. All work in place and return the module."""

    def _apply(self, fn: Convert, recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                self._parameters[name] = _converted(parameter, fn)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert as `Tensor.to` does, except that integer tensors keep their dtype."""
        device, dtype, _, memory_format = parse_to(*args, **kwargs)
        if dtype is not None and dtype.kind not in "fc":
            raise TypeError(
                f"nn.Module.to only accepts floating point or complex dtypes, but got {dtype}"
            )

        def convert(tensor: Tensor) -> Tensor:
            if tensor.is_meta and device is not None and device.type != "meta":
                raise NotImplementedError(
                    "Cannot copy out of meta tensor; no data! Use Module.to_empty() to give a "
                    "module on the meta device memory."
                )
            return tensor.to(
                device,
                dtype if tensor.dtype.kind in "fc" else None,
                memory_format=memory_format if tensor.ndim in (4, 5) else None,
            )

        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Move to a device without copying: the tensors' contents are arbitrary."""
        return self._apply(lambda tensor: aten.empty_like(tensor, device=device), recurse)

    def type(self, dst_type: dtypes.dtype | str) -> Self:
        """Convert every tensor, the integer ones too."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def share_memory(self) -> Self:
        return self._apply(lambda tensor: tensor.share_memory_())

    def cpu(self) -> Self:
        return self._apply(lambda tensor: tensor.cpu())

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda")

    def xpu(self, device: Any = None) -> Self:
        return self.to("xpu")

    def _cast_floats(self, dtype: dtypes.dtype) -> Self:
        return self._apply(lambda each: each.to(dtype) if each.is_floating_point() else each)

    def half(self) -> Self:
        return self._cast_floats(dtypes.float16)

    def bfloat16(self) -> Self:
        return self._cast_floats(dtypes.bfloat16)

    def float(self) -> Self:
        return self._cast_floats(dtypes.float32)

    def double(self) -> Self:
        return self._cast_floats(dtypes.float64)
