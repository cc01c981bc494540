"""Tensors that a module registers when they are assigned to it."""

import copy
from collections import OrderedDict
from typing import Any, ClassVar, NoReturn

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import without_subclass_overrides
from opweave.core.tensor import CLASS_KEYS, Tensor, disabled_torch_function

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "is_lazy"]


class _Marked(type):
    """A tensor that must keep a class of its own counts as an instance by carrying a mark."""

    def __instancecheck__(cls, instance: Any) -> bool:
        mark = cls.__dict__.get("_mark")
        if mark and isinstance(instance, Tensor) and instance.__dict__.get(mark):
            return True
        return super().__instancecheck__(instance)


def _tensor_or_empty(data: Tensor | None) -> Tensor:
    if data is None:
        return aten.empty((0,))
    if not isinstance(data, Tensor):
        raise TypeError(f"expected a Tensor, not {type(data).__name__}")
    return data


class Parameter(Tensor, metaclass=_Marked):
    """A leaf on the memory of `data` that modules list in `parameters()`."""

    _mark = "_is_param"
    __torch_function__ = disabled_torch_function

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        data = _tensor_or_empty(data)
        if type(data) is Tensor or issubclass(type(data), Parameter):
            return Tensor._make_subclass(cls, data, requires_grad)
        leaf: Any = data.detach().requires_grad_(requires_grad)
        if type(leaf) is not type(data):
            raise RuntimeError(
                f"a {type(data).__name__} can be a Parameter only if detach() keeps its class, "
                f"but it gave a {type(leaf).__name__}"
            )
        leaf.__dict__["_is_param"] = True
        return leaf

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parameter":
        twin = memo[id(self)] = Tensor._make_subclass(
            type(self), self.detach().clone(), self.requires_grad
        )
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        args: tuple[Any, ...] = (self.detach(), self.requires_grad, OrderedDict())
        if state := self.__getstate__():
            return _rebuild_parameter_with_state, (*args, state)
        return _rebuild_parameter, args

    def __repr__(self) -> str:
        return f"Parameter containing:\n{self.detach().requires_grad_(self.requires_grad)!r}"


# These two have the names and parameters that PyTorch's files refer to.
def _rebuild_parameter(data: Tensor, requires_grad: bool, backward_hooks: Any) -> Parameter:  # noqa: ARG001
    return Parameter(data, requires_grad)


def _rebuild_parameter_with_state(
    data: Tensor,
    requires_grad: bool,
    backward_hooks: Any,  # noqa: ARG001
    state: Any,
) -> Parameter:
    parameter = Parameter(data, requires_grad)
    parameter.__setstate__(state)
    return parameter


class Buffer(Tensor, metaclass=_Marked):
    """Marks `data` as state that is not trained. A persistent buffer is in `state_dict()`."""

    _mark = "_is_buffer"
    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = _tensor_or_empty(data)
        leaf: Any = data.detach().requires_grad_(data.requires_grad)
        leaf.persistent, leaf._is_buffer = persistent, True
        return leaf


# What needs no shape: moving a tensor, converting it, and asking about its kind.
_SHAPELESS = frozenset(
    (
        "to",
        "type",
        "cpu",
        "half",
        "bfloat16",
        "float",
        "double",
        "detach",
        "empty_like",
        "__get__",
        "__set__",
        "requires_grad_",
        "is_floating_point",
        "is_complex",
    )
)


class UninitializedTensorMixin(Tensor):
    """A tensor that has a dtype and a device, and gets its shape from `materialize`."""

    cls_to_become: ClassVar[type[Tensor]]

    def __new__(cls, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> Any:
        return Tensor._make_subclass(
            cls, aten.empty((0,), device=device, dtype=dtype), requires_grad
        )

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Become an ordinary tensor of arbitrary contents. It stays the same object."""
        sizes = (shape,) if isinstance(shape, int) else shape
        with without_subclass_overrides():
            self.data = aten.empty(sizes, device=device or self.device, dtype=dtype or self.dtype)
        self._keys &= ~CLASS_KEYS
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    @classmethod
    def _refusal(cls, what: str) -> str:
        return f"can't use {what} of an {cls.__name__}: call its module once to give it a shape"

    @property
    def shape(self) -> NoReturn:
        raise RuntimeError(self._refusal("shape"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _SHAPELESS:
            raise ValueError(cls._refusal(func.__name__))
        with without_subclass_overrides():
            result = func(*args, **(kwargs or {}))
            if type(result) is not Tensor:
                return result
            converted = Tensor._make_subclass(cls, result.detach(), args[0].requires_grad)
        vars(converted).update(vars(args[0]))
        return converted

    def __reduce_ex__(self, protocol: Any) -> Any:
        added = {k: v for k, v in vars(self).items() if k not in ("persistent", "_is_buffer")}
        persistent = [self.persistent] if isinstance(self, UninitializedBuffer) else []
        return type(self), (self.requires_grad, self.device, self.dtype, *persistent), added or None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def is_lazy(param: Any) -> bool:
    """Whether it still waits for its shape."""
    return isinstance(param, UninitializedTensorMixin)


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Any:
        return super().__new__(cls, requires_grad, device, dtype)


class UninitializedBuffer(UninitializedTensorMixin):
    cls_to_become = Tensor
    persistent: bool

    def __new__(
        cls,
        requires_grad: bool = False,
        device: Any = None,
        dtype: Any = None,
        persistent: bool = True,
    ) -> Any:
        buffer = super().__new__(cls, requires_grad, device, dtype)
        buffer.persistent, buffer._is_buffer = persistent, True
        return buffer
