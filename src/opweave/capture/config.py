"""The settings of `compile` for the whole process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from opweave._interrupts import scope
from opweave.capture import marks
from opweave.capture.dynamo_settings import FIXED, INERT


class Stance(NamedTuple):
    """What calls of compiled functions do, and the backend that this takes in place of theirs."""

    name: str
    backend: Callable[..., Any] | None = None


DEFAULT_STANCE = Stance("default")
_OLDER_NAMES = {
    "recompile_limit": "cache_size_limit",
    "accumulated_recompile_limit": "accumulated_cache_size_limit",
    "fail_on_recompile_limit_hit": "fail_on_cache_limit_hit",
}
_SYNONYMS = _OLDER_NAMES | {old: new for new, old in _OLDER_NAMES.items()}


def check_limit(name: str, limit: object) -> None:
    if not isinstance(limit, int | float):
        raise TypeError(f"{name} must be a number, not {type(limit).__name__}")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable) == "1"


class Config(ModuleType):
    """Has PyTorch's settings and a few more. Assigning to any other name is an error."""

    def __init__(self) -> None:
        super().__init__("opweave.compiler.config")
        topics = os.environ.get("OPWEAVE_LOGS", os.environ.get("TORCH_LOGS", "")).split(",")
        self.disable = _is_on("TORCH_COMPILE_DISABLE")
        self.suppress_errors = _is_on("TORCHDYNAMO_SUPPRESS_ERRORS")
        self.recompile_limit, self.accumulated_recompile_limit = 8, 256
        self.fail_on_recompile_limit_hit = self.error_on_recompile = False
        self.capture_scalar_outputs = _is_on("TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS")
        self.capture_dynamic_output_shape_ops = _is_on(
            "TORCHDYNAMO_CAPTURE_DYNAMIC_OUTPUT_SHAPE_OPS"
        )
        self.assume_static_by_default = self.automatic_dynamic_shapes = True
        self.specialize_int = self.specialize_float = False
        self.log_recompiles = "recompiles" in topics
        self.log_graph_breaks = "graph_breaks" in topics
        self.prepare_weights = True
        self.stance = DEFAULT_STANCE
        vars(self).update(INERT | FIXED)

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = FIXED.keys() <= vars(self).keys()
        if is_built and not (name in vars(self) or name.startswith("__")):
            raise AttributeError(f"{self.__name__}.{name} does not exist")
        if name in FIXED and value != FIXED[name]:
            raise NotImplementedError(f"compile supports only {name}={FIXED[name]!r}")
        if name in _SYNONYMS and name.endswith("_limit"):
            check_limit(name, value)
        vars(self).update(dict.fromkeys((name, _SYNONYMS.get(name, name)), value))

    def patch(self, arg1: Any = None, arg2: Any = None, **changes: Any) -> Any:
        """Change settings inside a `with` block or a decorated function.

        Give a name and a value, a dict, or keywords.
        """
        given = {arg1: arg2} if isinstance(arg1, str) else dict(arg1 or {})
        return self._patched(given | changes)

    @scope
    def _patched(self, changes: Mapping[str, Any]) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        try:
            for name, value in changes.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


config = Config()
# A trace reads these settings as it goes, so a change to one can't wait for the graph.
marks.treatments[Config.__setattr__] = marks.Treatment.SKIP
