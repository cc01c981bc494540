"""What the built-in layers share."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from opweave.core.dispatch import public
from opweave.nn.modules.module import Module
from opweave.nn.parameter import Parameter

REQUIRED: Any = inspect.Parameter.empty


def new_parameter(*shape: int, device: Any, dtype: Any) -> Parameter:
    """A parameter for `reset_parameters` to fill."""
    return Parameter(public.function("empty")(shape, device=device, dtype=dtype))


def add_optional(module: Module, name: str, wanted: bool, *shape: int, **placement: Any) -> None:
    module.register_parameter(name, new_parameter(*shape, **placement) if wanted else None)


def repeated(value: Any, count: int) -> tuple[Any, ...]:
    """An option that may be given once for all dimensions, as a tuple."""
    return tuple(value) if hasattr(value, "__iter__") else (value,) * count


def describe(module: Module, *always: str, **unless_default: Any) -> str:
    """`name=value` for some of a module's attributes, as `extra_repr` shows them."""
    changed = [name for name, usual in unless_default.items() if getattr(module, name) != usual]
    return ", ".join(f"{name}={getattr(module, name)}" for name in (*always, *changed))


def _signature(defaults: Mapping[str, Any]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named = {"self": REQUIRED, **defaults}.items()
    return inspect.Signature([inspect.Parameter(name, kind, default=each) for name, each in named])


class FunctionLayer(Module):
    """A layer that keeps its constructor's arguments as attributes and passes them to a function.

    The class statement names the function and the constructor's parameters, in order:

        class ELU(FunctionLayer, function=F.elu, alpha=1.0, inplace=False): ...
    """

    _input_names: ClassVar[tuple[str, ...]] = ("input",)
    _option_names: ClassVar[tuple[str, ...]] = ()
    # Attributes that the function takes and the constructor does not.
    _further_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **options: Any) -> None:
        if function is None:
            return super().__init_subclass__(**options)
        constructor = _signature(options)
        cls._option_names = tuple(cls._settings(dict(options)))
        defaults = {k: v for k, v in cls._settings(dict(options)).items() if v is not REQUIRED}
        cls._later_fields = defaults
        kinds = {k: type(v) for k, v in defaults.items() if v is not None}
        cls.__annotations__ = kinds | cls.__annotations__
        passed = (*cls._option_names, *cls._further_names)

        def __init__(self: FunctionLayer, *args: Any, **kwargs: Any) -> None:
            Module.__init__(self)
            bound = constructor.bind(self, *args, **kwargs)
            bound.apply_defaults()
            for name, value in self._settings({n: bound.arguments[n] for n in options}).items():
                self._keep(name, value)

        def forward(self: FunctionLayer, *inputs: Any, **named: Any) -> Any:
            return function(*inputs, **named, **{name: getattr(self, name) for name in passed})

        inputs = _signature(dict.fromkeys(cls._input_names, REQUIRED))
        for method, signature in ((__init__, constructor), (forward, inputs)):
            method.__signature__ = signature  # type: ignore[union-attr]
            method.__qualname__ = f"{cls.__name__}.{method.__name__}"
            setattr(cls, method.__name__, method)

    @classmethod
    def _settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """The attributes that the constructor's arguments stand for."""
        return arguments

    def _keep(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def extra_repr(self) -> str:
        shown = [name for name in self._option_names if name != "inplace" or self.inplace]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
