"""What the built-in optimizers share, so that each is only its update rule."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import opweave
from opweave.core.tensor import CLASS_KEYS, Tensor
from opweave.operators.optimizers import FUSED_DTYPES
from opweave.optim.optimizer import Group, Optimizer, ParamsT

Options: TypeAlias = SimpleNamespace  # a group's options, by attribute
State: TypeAlias = dict[str, Any]
Rate: TypeAlias = float | Tensor

_NONNEGATIVE = (
    *("lr", "eps", "weight_decay", "momentum", "alpha", "rho", "lr_decay", "momentum_decay"),
    "initial_accumulator_value",
)


def require_option(is_valid: Any, name: str, value: Any, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"Invalid {name}: {value} (expected {expected})")


def scalar(value: float) -> Tensor:
    """A number in a parameter's state, as PyTorch stores it."""
    is_double = opweave.get_default_dtype() is opweave.float64
    dtype = opweave.float64 if is_double else opweave.float32
    return opweave.full((), value, dtype=dtype, device="cpu")


def zeros(param: Tensor, *names: str) -> State:
    return {name: opweave.zeros_like(param) for name in names}


def options_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """The defaults of an optimizer, from the `locals()` at the start of its constructor."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


def _check(defaults: dict[str, Any]) -> None:
    if isinstance(lr := defaults["lr"], Tensor):
        require_option(lr.numel() == 1, "lr", lr, "one element")
    for name in _NONNEGATIVE:
        if not isinstance(value := defaults.get(name, 0), tuple | list):
            require_option(value >= 0, name, value, "at least 0")
    betas = defaults.get("betas", (0, 0))
    is_pair = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
    require_option(is_pair, "betas", betas, "two numbers in [0, 1)")
    for other in ("foreach", "differentiable"):
        if defaults.get("fused") and defaults.get(other):
            raise RuntimeError(f"`fused` and `{other}` cannot be `True` together")


def as_real(value: Any) -> Any:
    is_complex = isinstance(value, Tensor) and value.is_complex()
    return opweave.view_as_real(value) if is_complex else value


def is_fusable(param: Tensor) -> bool:
    return (
        param._dtype in FUSED_DTYPES and param._array is not None and not param._keys & CLASS_KEYS
    )


class UpdateRule(Optimizer):
    """An optimizer that updates each parameter from its own gradient and state.

    It handles closures, `maximize`, `weight_decay`, the count of steps and complex parameters.
    `foreach` and `capturable` choose among PyTorch's ways to the same result, so they do nothing.
    """

    _counts_steps: ClassVar[bool] = True

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        _check(defaults)
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also accept what older releases of PyTorch saved: fewer options, and plain numbers."""
        super().__setstate__(state)
        built_in = next((k for k in type(self).__mro__ if UpdateRule in k.__bases__), UpdateRule)
        for name, option in inspect.signature(built_in.__init__).parameters.items():  # type: ignore[misc]
            if option.default is not option.empty:
                vars(self).setdefault("defaults", {}).setdefault(name, option.default)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            for param in group["params"]:
                own = self.state.get(param, {})
                for name in own.keys() & self._scalar_state:
                    if not isinstance(own[name], Tensor):
                        own[name] = scalar(own[name])

    def _initial_state(self, param: Tensor, o: Options) -> State:
        raise NotImplementedError

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        """Change `param` and the tensors of `state` in place. Steps count from 1."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what `closure` did."""
        with opweave.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            with opweave.enable_grad() if group.get("differentiable") else opweave.no_grad():
                params = [each for each in group["params"] if each.grad is not None]
                self._step_group(params, self._options(group))
        return loss

    def _options(self, group: Group) -> Options:
        def plain(value: Any) -> Any:
            if isinstance(value, Tensor) and not (value.requires_grad and group["differentiable"]):
                return value.item() if value.numel() == 1 else value
            return value

        group = {"differentiable": False, "decoupled_weight_decay": False} | group
        options = SimpleNamespace(**{k: plain(v) for k, v in group.items() if type(k) is str})
        if "betas" in group:
            options.betas = [plain(beta) for beta in options.betas]
        return options

    def _state_of(self, param: Tensor, o: Options) -> State:
        if state := self.state.get(param):
            return state
        fresh = {"step": scalar(0)} if self._counts_steps else {}
        if fresh := fresh | self._initial_state(param, o):
            self.state[param] = fresh
        return fresh

    def _step_group(self, params: list[Tensor], o: Options) -> None:
        for param in params:
            state = self._state_of(param, o)
            step = state["step"].add_(1).item() if self._counts_steps else 0
            grad = -param.grad if o.maximize else param.grad
            if isinstance(decay := getattr(o, "weight_decay", 0), Tensor) or decay:
                self._decay_and_update(param, grad, state, step, o)
            else:
                self._update_reals(param, grad, state, step, o)

    def _decay_and_update(
        self, param: Tensor, grad: Tensor, state: State, step: float, o: Options
    ) -> None:
        if o.decoupled_weight_decay:
            param.mul_(1 - o.lr * o.weight_decay)
        elif isinstance(o.weight_decay, Tensor):
            grad = grad + o.weight_decay * param.clone()  # autograd keeps it past the update
        else:
            grad = grad.add(param, alpha=o.weight_decay)
        self._update_reals(param, grad, state, step, o)

    def _update_reals(
        self, param: Tensor, grad: Tensor, state: State, step: float, o: Options
    ) -> None:
        if param.is_complex():
            param, grad, state = (
                as_real(param),
                as_real(grad),
                {k: as_real(v) for k, v in state.items()},
            )
        self._update(param, grad, state, step, o)


def descend(param: Tensor, rate: Rate, direction: Tensor, scale: Tensor | None = None) -> None:
    """Subtract `rate * direction / scale` from `param`, in one pass if the rate is a number."""
    if isinstance(rate, Tensor):
        param.sub_(rate * (direction.clone() if scale is None else direction / scale))
    elif scale is None:
        param.add_(direction, alpha=-rate)
    else:
        param.addcdiv_(direction, scale, value=-rate)


def average_square(average: Tensor, value: Tensor, keep: Rate) -> Tensor:
    """Move a running average of squares towards `value ** 2`."""
    if isinstance(keep, Tensor):
        return average.lerp_(value * value, 1 - keep)
    return average.mul_(keep).addcmul_(value, value, value=1 - keep)
