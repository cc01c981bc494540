"""`Optimizer`: parameter groups, their state, checkpoints and hooks."""

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

from opweave.core.handles import RemovableHandle
from opweave.core.tensor import Tensor

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]

ParamsT: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDict: TypeAlias = dict[str, Any]
Group: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[..., Any]

_global_step_pre_hooks: dict[int, Hook] = {}
_global_step_post_hooks: dict[int, Hook] = {}


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


# The default of an option that every group must set.
required = _Required()


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """`register_step_pre_hook` for every optimizer."""
    return RemovableHandle.add(_global_step_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """`register_step_post_hook` for every optimizer."""
    return RemovableHandle.add(_global_step_post_hooks, hook)


def _with_hooks(step: Hook) -> Hook:
    @functools.wraps(step)
    def hooked(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if type(self).step is not hooked:  # reached through `super()`: the hooks have run
            return step(self, *args, **kwargs)
        args = (self, *args)
        for hook in (*_global_step_pre_hooks.values(), *self._hooks("step_pre").values()):
            if (changed := hook(self, args, kwargs)) is not None:
                if not isinstance(changed, tuple) or len(changed) != 2:
                    raise RuntimeError(f"a step hook returns None or (args, kwargs), not {changed}")
                args, kwargs = changed
        self._opt_called = True
        loss = step(*args, **kwargs)
        for hook in (*self._hooks("step_post").values(), *_global_step_post_hooks.values()):
            hook(self, args, kwargs)
        return loss

    vars(hooked)["hooked"] = True
    return hooked


def _split_names(entries: Any) -> tuple[list[Tensor], list[str]]:
    if isinstance(entries, set):
        raise TypeError("parameters need an order that is the same in every run: use a list")
    entries = [entries] if isinstance(entries, Tensor) else list(entries)
    names = [each[0] for each in entries if isinstance(each, tuple)]
    if 0 < len(names) < len(entries):
        raise ValueError("either every parameter of a group has a name, or none has")
    return [each[1] for each in entries] if names else entries, names


class Optimizer:
    """The base of optimizers, which define `step`.

    `params` lists tensors, `(name, tensor)` pairs, or dicts that hold either under "params"
    beside the options in which they depart from `defaults`.
    """

    # Entries of a parameter's state that don't follow its dtype.
    _scalar_state: ClassVar[tuple[str, ...]] = ("step",)

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable of Tensors or dicts, not a Tensor")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        self._opt_called = False
        self._patch_step_function()
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def _patch_step_function(self) -> None:
        # Not in `__init_subclass__`: wrappers that skip `__init__` leave hooks to what they wrap.
        owner: Any = type(self)
        if not getattr(owner.step, "hooked", False):
            owner.step = _with_hooks(owner.step)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._patch_step_function()

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            lines += [""] * bool(index) + [f"Parameter Group {index}"]
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` computes the loss and its gradients afresh."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every gradient, or else fill it with zeros."""
        for group in self.param_groups:
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if set_to_none:
                    param.grad = None
                else:
                    (grad.requires_grad_(False) if grad.is_leaf else grad.detach_()).zero_()

    def add_param_group(self, param_group: Group) -> None:
        """Optimize further parameters, with options of their own."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        params, names = _split_names(param_group["params"])
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"an optimizer can only optimize Tensors, not {type(param)}")
            if not (param.is_leaf or param.retains_grad or self.defaults.get("differentiable")):
                raise ValueError("can't optimize a non-leaf Tensor")
        for name, default in self.defaults.items():
            if default is required and name not in param_group:
                raise ValueError(f"a parameter group lacks the required option {name}")
        is_named = bool(names) or "param_names" in param_group
        if params and any(
            ("param_names" in group) != is_named for group in self.param_groups if group["params"]
        ):
            raise ValueError("either every group has named parameters, or none has")
        if len(unique := set(params)) < len(params):
            warnings.warn("a parameter group has duplicate parameters", stacklevel=3)
        if any(not unique.isdisjoint(group["params"]) for group in self.param_groups):
            raise ValueError("some parameters appear in more than one parameter group")
        param_group["params"] = params
        if names:
            param_group["param_names"] = names
        for name, default in self.defaults.items():
            param_group.setdefault(name, default)
        self.param_groups.append(param_group)

    def state_dict(self) -> StateDict:
        """The state and the groups, with each parameter replaced by its position."""
        for hook in self._hooks("state_dict_pre").values():
            hook(self)
        positions: dict[int, int] = {}
        groups, count = [], 0
        for group in self.param_groups:
            params = enumerate(group["params"], count)
            numbers = [positions.setdefault(id(param), position) for position, param in params]
            groups.append({k: v for k, v in group.items() if k != "params"} | {"params": numbers})
            count += len(numbers)
        state = {
            positions[id(key)] if isinstance(key, Tensor) else key: value
            for key, value in self.state.items()
        }
        return self._filtered("state_dict_post", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a copy of what `state_dict` returned, here or in PyTorch."""
        state_dict = self._filtered("load_state_dict_pre", dict(state_dict))
        groups = copy.deepcopy(state_dict["param_groups"])
        own, saved = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        if own != saved:
            raise ValueError(
                f"the loaded parameter groups have sizes {saved}, but the optimizer's have {own}"
            )
        params: dict[Any, Tensor] = {}
        for group, current in zip(groups, self.param_groups, strict=True):
            params.update(zip(group["params"], current["params"], strict=True))
            group["params"] = current["params"]
            if "param_names" in current:
                group.setdefault("param_names", current["param_names"])
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, value in state_dict["state"].items():
            state[params.get(key, key)] = self._copy(value, params[key]) if key in params else value
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._hooks("load_state_dict_post").values():
            hook(self)

    def _copy(self, value: Any, param: Tensor, key: Any = None) -> Any:
        """A copy of some state, on the device and in the dtype of its parameter."""
        if isinstance(value, Tensor):
            if key in self._scalar_state:
                return value.clone()
            dtype = param.dtype if param.is_floating_point() else value.dtype
            return value.to(param.device, dtype, copy=True)
        if isinstance(value, dict):
            return {name: self._copy(each, param, name) for name, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._copy(each, param) for each in value)
        return value

    def _hooks(self, moment: str) -> OrderedDict[int, Hook]:
        return vars(self).setdefault(f"_optimizer_{moment}_hooks", OrderedDict())

    def _add_hook(self, moment: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        handle = RemovableHandle.add(self._hooks(moment), hook)
        self._hooks(moment).move_to_end(handle.id, last=not prepend)
        return handle

    def _filtered(self, moment: str, state_dict: StateDict) -> StateDict:
        for hook in self._hooks(moment).values():
            if (replacement := hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before a step. It may return `(args, kwargs)`."""
        return self._add_hook("step_pre", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after a step."""
        return self._add_hook("step_post", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict` collects anything."""
        return self._add_hook("state_dict_pre", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on the result. It may return another."""
        return self._add_hook("state_dict_post", hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading. It may return another."""
        return self._add_hook("load_state_dict_pre", hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after loading."""
        return self._add_hook("load_state_dict_post", hook, prepend)
