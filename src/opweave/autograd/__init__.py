"""Automatic differentiation."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from opweave.autograd import functional, graph, members, recording  # noqa: F401
from opweave.autograd.anomaly import detect_anomaly, set_detect_anomaly
from opweave.autograd.function import Function
from opweave.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from opweave.autograd.gradcheck import gradcheck, gradgradcheck
from opweave.autograd.gradients import backward, grad
from opweave.autograd.variable import Variable

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "graph",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]


def __getattr__(name: str) -> _ModuleType:
    if name not in ("forward_ad", "profiler"):  # These load on first use.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")
