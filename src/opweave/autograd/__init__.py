"""Automatic differentiation."""

from opweave.autograd import graph, members, recording  # noqa: F401
from opweave.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from opweave.autograd.gradients import backward, grad

__all__ = ["backward", "enable_grad", "grad", "inference_mode", "no_grad", "set_grad_enabled"]
