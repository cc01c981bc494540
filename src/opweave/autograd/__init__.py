"""Automatic differentiation."""

from opweave.autograd import functional, graph, members, recording  # noqa: F401
from opweave.autograd.anomaly import detect_anomaly, set_detect_anomaly
from opweave.autograd.function import Function
from opweave.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from opweave.autograd.gradcheck import gradcheck, gradgradcheck
from opweave.autograd.gradients import backward, grad
from opweave.autograd.variable import Variable
from opweave.core.lazy import lazy_getattr as _lazy_getattr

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


__getattr__ = _lazy_getattr(__name__, ("forward_ad", "profiler"))
