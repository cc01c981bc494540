"""Function transforms. They compose in any order."""

from opweave.func import custom_functions  # noqa: F401
from opweave.func.functionalization import functionalize
from opweave.func.jacobians import hessian, jacfwd, jacrev, jvp, linearize
from opweave.func.mapping import vmap
from opweave.func.modules import (
    functional_call,
    replace_all_batch_norm_modules_,
    stack_module_state,
)
from opweave.func.reverse import grad, grad_and_value, vjp

__all__ = [
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "linearize",
    "replace_all_batch_norm_modules_",
    "stack_module_state",
    "vjp",
    "vmap",
]
