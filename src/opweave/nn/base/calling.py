"""Calling a module: `forward`, and the hooks around it."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import opweave
from opweave.core.handles import RemovableHandle
from opweave.core.state import is_grad_enabled
from opweave.nn.base.backward_hooks import BackwardWatch, hook_last_operation
from opweave.nn.base.members import Hook, HookTable, Members

# Hooks that every module runs, before its own.
global_forward_pre_hooks: HookTable = OrderedDict()
global_forward_hooks: HookTable = OrderedDict()
global_forward_hooks_with_kwargs: HookTable = OrderedDict()
global_forward_hooks_always_called: HookTable = OrderedDict()
global_backward_pre_hooks: HookTable = OrderedDict()
global_backward_hooks: HookTable = OrderedDict()


def add_hook(
    table: HookTable, hook: Hook, prepend: bool, *options: tuple[HookTable, bool]
) -> RemovableHandle:
    """Enter a hook in `table`, and its id in the table of each option that is on."""
    chosen = [marks for marks, wanted in options if wanted]
    handle = RemovableHandle(table, extra_dict=chosen)
    table[handle.id] = hook
    table.move_to_end(handle.id, last=not prepend)
    for marks in chosen:
        marks[handle.id] = True
    return handle


class Recomputing:
    """A forward pre-hook that sets the module's attribute `_tensor_name` from its parameters."""

    _tensor_name: str


class Calling(Members):
    """`module(...)` runs `forward` between the hooks."""

    _forward_pre_hooks: HookTable
    _forward_pre_hooks_with_kwargs: HookTable
    _forward_hooks: HookTable
    _forward_hooks_with_kwargs: HookTable
    _forward_hooks_always_called: HookTable
    _backward_pre_hooks: HookTable
    _backward_hooks: HookTable
    _is_full_backward_hook: bool | None
    _compiled_call_impl: Callable[..., Any] | None = None

    def forward(self, *input: Any, **kwargs: Any) -> Any:
        """The module's computation, which subclasses define."""
        raise NotImplementedError(
            f'Module [{type(self).__name__}] is missing the required "forward" function'
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fields = self.__dict__
        if (
            fields["_forward_hooks"]
            or fields["_forward_pre_hooks"]
            or fields["_backward_hooks"]
            or fields["_backward_pre_hooks"]
            or global_forward_hooks
            or global_forward_pre_hooks
            or global_backward_hooks
            or global_backward_pre_hooks
            or "_compiled_call_impl" in fields
        ):
            return (self._compiled_call_impl or self._call_impl)(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_compiled_call_impl", None)
        for hook in self._forward_pre_hooks.values():
            # Its history can't be copied, and the copy's first call computes it again.
            if isinstance(hook, Recomputing) and (name := hook._tensor_name) in state:
                state[name] = state[name].detach()
        return state

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """From now on, run calls of this module as `opweave.compile` would with these options."""
        self.__dict__["_compiled_call_impl"] = opweave.compile(self._call_impl, *args, **kwargs)

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        finished: list[int] = []
        try:
            args, kwargs = self._run_forward_pre_hooks(args, kwargs)
            watch = self._backward_watch()
            if watch is not None:
                args = watch.enter(args)
            result = self.forward(*args, **kwargs)
            for key, hook in (*global_forward_hooks.items(), *self._forward_hooks.items()):
                finished.append(key)
                result = self._run_forward_hook(key, hook, args, kwargs, result)
        except Exception:
            self._run_hooks_after_error(finished, args, kwargs, result)
            raise
        if self._is_full_backward_hook is False:
            hook_last_operation(self, result, list(self._backward_hooks.values()))
        return result if watch is None else watch.leave(result)

    def _run_forward_pre_hooks(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        for key, hook in (*global_forward_pre_hooks.items(), *self._forward_pre_hooks.items()):
            if key not in self._forward_pre_hooks_with_kwargs:
                if (changed := hook(self, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
            elif (changed := hook(self, args, kwargs)) is not None:
                if not (isinstance(changed, tuple) and len(changed) == 2):
                    raise RuntimeError(
                        f"a forward pre-hook must return None or (args, kwargs), not {changed!r}"
                    )
                args, kwargs = changed
        return args, kwargs

    def _run_forward_hook(self, key: int, hook: Hook, args: Any, kwargs: Any, result: Any) -> Any:
        if key in self._forward_hooks_with_kwargs or key in global_forward_hooks_with_kwargs:
            changed = hook(self, args, kwargs, result)
        else:
            changed = hook(self, args, result)
        return result if changed is None else changed

    def _run_hooks_after_error(self, finished: list[int], *call: Any) -> None:
        always = {*global_forward_hooks_always_called, *self._forward_hooks_always_called}
        for key, hook in (*global_forward_hooks.items(), *self._forward_hooks.items()):
            if key in always and key not in finished:
                try:
                    self._run_forward_hook(key, hook, *call)
                except Exception as error:  # noqa: BLE001  # The first error is the one to raise.
                    warnings.warn(f"an always_call hook also failed: {error!r}", stacklevel=2)

    def _backward_watch(self) -> BackwardWatch | None:
        before = [*global_backward_pre_hooks.values(), *self._backward_pre_hooks.values()]
        after = list(global_backward_hooks.values())
        if self._is_full_backward_hook:
            after.extend(self._backward_hooks.values())
        return (
            BackwardWatch(self, before, after) if (before or after) and is_grad_enabled() else None
        )

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs])` before `forward`; it may return other arguments."""
        option = (self._forward_pre_hooks_with_kwargs, with_kwargs)
        return add_hook(self._forward_pre_hooks, hook, prepend, option)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs], result)` after `forward`; it may return a result."""
        return add_hook(
            self._forward_hooks,
            hook,
            prepend,
            (self._forward_hooks_with_kwargs, with_kwargs),
            (self._forward_hooks_always_called, always_call),
        )

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` when the results' gradients are known."""
        return add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` when the arguments' gradients are known."""
        return self._add_backward_hook(hook, prepend, full=True)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """Like `register_full_backward_hook`, but for the module's last operation alone."""
        return self._add_backward_hook(hook, False, full=False)

    def _add_backward_hook(self, hook: Hook, prepend: bool, full: bool) -> RemovableHandle:
        if self._is_full_backward_hook not in (None, full):
            raise RuntimeError("a module can't have both regular and full backward hooks")
        self._is_full_backward_hook = full
        return add_hook(self._backward_hooks, hook, prepend)
