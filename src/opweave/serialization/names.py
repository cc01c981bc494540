"""Checkpoints call classes and functions by PyTorch's names. This maps them to ours and back."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any

from opweave.core import devices, dtypes
from opweave.core.dispatch.namespaces import find_packet
from opweave.core.dispatch.public import function
from opweave.core.geometry import Size
from opweave.core.names import home_of
from opweave.core.quantization import qscheme
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor
from opweave.core.typed_storage import STORAGE_TYPES
from opweave.nn import parameter
from opweave.operators import pickling
from opweave.operators.legacy import TENSOR_TYPES
from opweave.torch_version import TorchVersion

Name = tuple[str, str]


def _get_layout(name: str) -> devices.layout:
    found = vars(devices).get(name.removeprefix("torch."))
    if not isinstance(found, devices.layout):
        raise NotImplementedError(f"opweave has no layout {name!r}")
    return found


def _no_backend() -> None:
    """Before PyTorch 1.3, each module held a table of kernels as `_backend`."""


# Functions that are safe to call with any arguments.
REBUILDERS: dict[Name, Any] = {
    ("torch._utils", "_rebuild_tensor_v2"): pickling._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_tensor"): pickling._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): pickling._rebuild_tensor_v3,
    ("torch._utils", "_rebuild_qtensor"): pickling._rebuild_qtensor,
    ("torch._utils", "_rebuild_meta_tensor_no_storage"): pickling._rebuild_meta_tensor_no_storage,
    ("torch._utils", "_rebuild_parameter"): parameter._rebuild_parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): parameter._rebuild_parameter_with_state,
    ("torch.serialization", "_get_layout"): _get_layout,
    ("torch.nn.backends.thnn", "_get_thnn_function_backend"): _no_backend,
}
STANDARD: dict[Name, Any] = {
    **REBUILDERS,
    ("torch._tensor", "_rebuild_from_type_v2"): pickling._rebuild_from_type_v2,
    ("torch", "Tensor"): Tensor,
    ("torch._utils", "_rebuild_wrapper_subclass"): pickling._rebuild_wrapper_subclass,
    ("torch", "Size"): Size,
    ("torch", "device"): devices.device,
    ("torch.nn.parameter", "Parameter"): parameter.Parameter,
    ("torch.storage", "UntypedStorage"): UntypedStorage,
    ("torch.torch_version", "TorchVersion"): TorchVersion,
    **{("torch", each.name): each for each in (*dtypes.ALL, *qscheme)},
    **{
        (module, name): kind
        for module in ("torch", "torch.cuda")
        for name, kind in (STORAGE_TYPES | TENSOR_TYPES).items()
    },
    ("torch.autograd.variable", "Variable"): Tensor,
}
_STANDARD_NAMES = {id(value): name for name, value in reversed(STANDARD.items())}


def is_in(package: str, module: str) -> bool:
    return module.partition(".")[0] == package


def _enclosing(module: str) -> Iterator[str]:
    """Our counterpart of a module and the packages around it, from the outermost."""
    parts = ["opweave", *module.split(".")[1:]]
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def is_known_as(value: Any, module: str, name: str) -> str | None:
    """The outermost module at or around `module` that offers `value`. Imports nothing."""
    for each in _enclosing(module):
        if getattr(sys.modules.get(each), "__dict__", {}).get(name) is value:
            return each
    return None


def name_in_file(value: Any, name: str) -> Name | None:
    """What PyTorch calls one of our objects; `None` for other libraries' objects.

    Where its home there is not known, the most public name is used.
    """
    if id(value) in _STANDARD_NAMES:
        return _STANDARD_NAMES[id(value)]
    module = getattr(value, "__module__", None) or ""
    if not is_in("opweave", module):
        return None
    if getattr(sys.modules.get(module), name, None) is value and (home := home_of(module, name)):
        return home, name
    home = is_known_as(value, module, name)
    return None if home is None else ("torch" + home.removeprefix("opweave"), name)


def resolve(module: str, name: str) -> Any:
    """Our object for one of PyTorch's names."""
    if (module, name) in STANDARD:
        return STANDARD[module, name]
    if (module, name) == ("torch._C", "_VariableFunctionsClass"):  # `relu` is its attribute.
        return sys.modules["opweave"]
    if module.startswith("torch._C._") and find_packet("aten", name):
        return function(name)
    if module == "torch._C" and name in ("TensorBase", "_TensorBase"):
        return Tensor
    if (family := module.removeprefix("torch._C._")) in ("fft", "linalg", "special"):
        module, name = f"torch.{family}", name.removeprefix(f"{family}_")
    place = "torch.nn.functional" if module == "torch._C._nn" else module
    for each in reversed(list(_enclosing(place))):
        try:
            found = importlib.import_module(each)
        except ModuleNotFoundError as error:
            if not f"{each}.".startswith(f"{error.name}."):
                raise
        else:
            if hasattr(found, name):
                return getattr(found, name)
    raise NotImplementedError(f"the checkpoint needs {module}.{name}, which opweave lacks")
