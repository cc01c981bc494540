"""`autograd.Function`: a step of the graph whose forward and backward the user writes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from opweave.autograd import inplace, saved
from opweave.autograd.grad_mode import no_grad
from opweave.autograd.nodes import Gradients, Node, edge_of, set_history
from opweave.core.dispatch.higher_order import HigherOrderOperator
from opweave.core.dispatch.namespaces import aten
from opweave.core.state import is_grad_enabled, state
from opweave.core.tensor import Tensor, note_write


class FunctionCtx:
    """What a `Function`'s forward pass leaves for its backward pass."""

    needs_input_grad: tuple[bool, ...] = ()
    _to_save: Sequence[Tensor | None] = ()
    _for_forward: Sequence[Tensor | None] = ()
    _dirty: Sequence[Tensor] = ()
    _constant: Sequence[Tensor] = ()
    _materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for index, each in enumerate(tensors):
            if each is not None and not isinstance(each, Tensor):
                raise TypeError(
                    f"save_for_backward can only save tensors, but argument {index} is of type "
                    f"{type(each).__name__}"
                )
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors that `jvp` reads as `saved_tensors`."""
        self._for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` wrote to. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether `backward` gets zeros, or `None`, for a result that was not used."""
        self._materializes = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self._to_save)


class FunctionBackward(Node, FunctionCtx):
    """The node of one call, which is also its `ctx`. Each `Function` has a subclass."""

    _forward_cls: ClassVar[type[Any]]  # a `Function`
    _user_backward: ClassVar[Callable[..., Any]]
    _is_linear = False
    _held: Any = None  # whatever else should last only as long as the saved tensors

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._tensor_places = [i for i, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._input_count = len(inputs)
        recording = is_grad_enabled()
        super().__init__(
            tuple(edge_of(inputs[i] if recording else None) for i in self._tensor_places)
        )
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        self._saved: list[Any] | None = []
        self._zeros: list[Callable[[], Tensor] | None] = []

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise saved.freed_error(self)
        return tuple(saved.restore(self._saved, self))

    def _release(self) -> None:
        self._held = None
        if self._saved:
            self._saved = None

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        given = [
            zeros() if grad is None and zeros and self._materializes else grad
            for grad, zeros in zip(grads, self._zeros, strict=True)
        ]
        returned = type(self)._user_backward(self, *given)
        found = list(returned) if isinstance(returned, tuple) else [returned]
        count = self._input_count
        if len(found) < count or any(each is not None for each in found[count:]):
            raise RuntimeError(
                f"function {type(self).__name__} returned an incorrect number of gradients "
                f"(expected {count}, got {len(found)})"
            )
        places = set(self._tensor_places)
        for index, each in enumerate(found):
            if each is not None and not (index in places and isinstance(each, Tensor)):
                raise RuntimeError(
                    f"function {type(self).__name__} returned a {type(each).__name__} at position "
                    f"{index}, but only tensor inputs have gradients, and those are tensors"
                )
        return [found[index] for index in self._tensor_places]

    def attach(self, inputs: Sequence[Any], result: Any) -> Any:
        """Enter the finished forward call into the graph, and return its result."""
        outputs = list(result) if isinstance(result, tuple) else [result]
        dirty = set(map(id, self._dirty))
        if not dirty.issubset(map(id, outputs)):
            raise RuntimeError("a tensor given to mark_dirty must be returned by forward")
        for tensor in self._dirty:
            note_write(tensor)
        if any(node is not None for node, _ in self.next_functions):
            self._results = [None] * len(outputs)
            self._zeros = [_zeros_like(each) for each in outputs]
            self._attach_outputs([inputs[i] for i in self._tensor_places], outputs, dirty)
            self._saved = saved.save(list(self._to_save), self)
        self._to_save = self._for_forward = self._dirty = self._constant = ()
        if not isinstance(result, tuple):
            return outputs[0]
        return type(result)(*outputs) if hasattr(result, "_fields") else tuple(outputs)

    def _attach_outputs(self, inputs: list[Tensor], outputs: list[Any], dirty: set[int]) -> None:
        given, constant = set(map(id, inputs)), set(map(id, self._constant))
        cells = {id(each._version_cell) for each in inputs if each._version_cell}
        aliasing = []
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            if output._dtype.kind not in "fc" or id(output) in constant:
                outputs[index] = saved.detached(output) if output.requires_grad else output
            elif id(output) in dirty:
                self._attach_written(inputs, output, index, len(outputs))
            else:
                if id(output) in given or id(output._version_cell) in cells:
                    aliasing.append(index)
                if output.requires_grad or output._base is not None or id(output) in given:
                    # It has a history of its own, or shares memory with what has.
                    output = outputs[index] = saved.detached(output)
                    output._autograd = None
                set_history(output, self, index)
        if aliasing:
            self._aliasing = self._aliasing.union(aliasing)

    def _attach_written(self, inputs: list[Tensor], output: Tensor, index: int, count: int) -> None:
        inplace.check_may_write(output)
        if output._base is None:
            set_history(output, self, index)
        elif count > 1:
            raise RuntimeError("a Function that writes to a view must return only that view")
        else:
            inplace.rebase_history(output, self, [each is output for each in inputs].index(True))


def _zeros_like(value: Any) -> Callable[[], Tensor] | None:
    if not isinstance(value, Tensor):
        return None
    return functools.partial(aten.zeros, value._shape, dtype=value._dtype, device=value.device)


def backward_class(name: str, backward: Callable[..., Any]) -> type[FunctionBackward]:
    return type(f"{name}Backward", (FunctionBackward,), {"_user_backward": backward})


class _FunctionCall(HigherOrderOperator):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


# How a `Function` reaches the transforms, which register their rules on it.
function_call = _FunctionCall("custom_function_call")


class Function:
    """Subclass it with a static `forward` and `backward`, and call `apply`.

    `forward` takes `ctx` first, unless the class has a `setup_context(ctx, inputs, output)`.
    `func`'s transforms need the second form.
    """

    generate_vmap_rule = False
    _backward_cls: ClassVar[type[FunctionBackward]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._backward_cls = backward_class(cls.__name__, lambda *args: cls.backward(*args))
        cls._backward_cls._forward_cls = cls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"a Function is not instantiated: call {type(self).__name__}.apply")

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a subclass of autograd.Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("setup_context is not defined")

    @classmethod
    def backward(cls, ctx: Any, *grad_outputs: Any) -> Any:
        return cls.vjp(ctx, *grad_outputs)

    @staticmethod
    def vjp(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("to be differentiated, an autograd.Function must define backward")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        raise NotImplementedError("jvp is not defined")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        raise NotImplementedError("vmap is not defined")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        separate = _has_setup_context(cls)
        if separate:
            args = _all_positional(cls.forward, args, kwargs)
        elif kwargs:
            args = _all_positional(cls.forward, (None, *args), kwargs)[1:]
        if state.interpreters:
            if (level := state.interpreters[-1]).inlines_functions:
                given = args if separate else (cls._backward_cls(args), *args)
                return level.inline(cls, args, functools.partial(cls.forward, *given))
            if not separate:
                raise RuntimeError(
                    f"to be used with vmap, grad and the other transforms, {cls.__name__} must "
                    "override the setup_context staticmethod"
                )
            return function_call(cls, *args)
        if (level := state.dual_level) is not None and level.follows(args):
            return level.apply(cls, args)
        ctx, result = run_forward(cls, args)
        return ctx.attach(args, result)


def _has_setup_context(function: type[Function]) -> bool:
    return function.setup_context is not Function.setup_context


def run_forward(function: type[Function], args: tuple[Any, ...]) -> tuple[FunctionBackward, Any]:
    ctx = function._backward_cls(args)
    with no_grad():
        if not _has_setup_context(function):
            return ctx, function.forward(ctx, *args)
        result = function.forward(*args)
        function.setup_context(ctx, args, result)
    return ctx, result


def _all_positional(forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = _signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"forward can't take {', '.join(bound.kwargs)} by keyword only")
    return bound.args


_signature = functools.lru_cache(256)(inspect.signature)


class _Undifferentiable(Function):
    @staticmethod
    def forward(count: int, *tensors: Any) -> Any:
        return tensors[:count]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Nothing is needed to raise."""

    @staticmethod
    def vjp(ctx: Any, *grad_outputs: Any) -> Any:
        raise RuntimeError("trying to differentiate twice a function marked @once_differentiable")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` that autograd can't see through: differentiating it again raises."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Any) -> Any:
        with no_grad():
            found = backward(ctx, *grads)
        if not is_grad_enabled():
            return found
        results = found if isinstance(found, tuple) else (found,)
        return _Undifferentiable.apply(len(results), *results, *grads)

    return guarded
