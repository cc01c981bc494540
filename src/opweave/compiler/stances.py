"""`set_stance`: what calls of compiled functions do, in the whole process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opweave.capture.config import DEFAULT_STANCE, Stance, config
from opweave.compiler import registry

_STANCES = {
    "default": DEFAULT_STANCE,
    **{name: Stance(name) for name in ("force_eager", "eager_on_recompile", "fail_on_recompile")},
    "eager_then_compile": Stance("eager_then_compile"),
    "aot_eager_then_compile": Stance("aot_eager_then_compile", registry.aot_eager),
}


class set_stance:
    """Set the stance from now on, for a `with` block, or for the calls of a decorated function.

    `skip_guard_eval_unsafe` permits skipping guards. They are checked all the same.
    """

    def __init__(
        self,
        stance: str = "default",
        *,
        skip_guard_eval_unsafe: bool = False,
        force_backend: str | registry.Backend | None = None,
    ) -> None:
        if stance not in _STANCES:
            raise RuntimeError(f"invalid stance {stance!r}: it is one of {', '.join(_STANCES)}")
        self._stance = _STANCES[stance]
        if force_backend is not None:
            if stance != "default":
                raise RuntimeError("a non-default stance cannot have force_backend set")
            self._stance = Stance(stance, registry.lookup_backend(force_backend))
        self._before: Stance | None = config.stance
        self._outer: list[Stance] = []
        config.stance = self._stance

    def _take_back(self) -> None:
        """Undo what making this object did, now that it turns out to be for a block."""
        if self._before is not None:
            config.stance, self._before = self._before, None

    def __enter__(self) -> None:
        self._take_back()
        self._outer.append(config.stance)
        config.stance = self._stance

    def __exit__(self, *_: object) -> None:
        config.stance = self._outer.pop()

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        self._take_back()

        @functools.wraps(fn)
        def with_stance(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        return with_stance
