"""PyTorch's operator stack, rebuilt in Python."""

from opweave import _handover  # isort: skip  # before anything that is slow to import
from opweave import _interrupts  # isort: skip  # which guards the imports below

from math import e, inf, nan, pi
from typing import Any as _Any

from opweave import autograd, operators, version
from opweave.autograd import enable_grad, inference_mode, no_grad, set_grad_enabled
from opweave.autograd.anomaly import is_anomaly_check_nan_enabled, is_anomaly_enabled
from opweave.core import dtypes as _dtypes
from opweave.core.devices import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    device,
    get_default_device,
    jagged,
    layout,
    memory_format,
    preserve_format,
    set_default_device,
    sparse_coo,
    sparse_csr,
    strided,
)
from opweave.core.dispatch.namespaces import ops
from opweave.core.dispatch.public import function as _function
from opweave.core.dispatch.script_objects import ScriptObject
from opweave.core.dispatch.tags import Tag
from opweave.core.dtypes import dtype, get_default_dtype, set_default_dtype
from opweave.core.generator import Generator, default_generator
from opweave.core.geometry import Size
from opweave.core.keys import DispatchKey, DispatchKeySet
from opweave.core.promotion import can_cast, promote_types, result_type
from opweave.core.quantization import qscheme
from opweave.core.state import is_grad_enabled, is_inference_mode_enabled
from opweave.core.storage import UntypedStorage
from opweave.core.symbolic import (
    SymBool,
    SymFloat,
    SymInt,
    sym_float,
    sym_int,
    sym_ite,
    sym_max,
    sym_min,
    sym_not,
    sym_sqrt,
)
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo, iinfo
from opweave.core.typed_storage import STORAGE_TYPES as _STORAGE_TYPES
from opweave.core.typed_storage import TypedStorage, is_storage
from opweave.native.jit import set_flush_denormal
from opweave.native.threads import (
    get_num_interop_threads,
    get_num_threads,
    set_num_interop_threads,
    set_num_threads,
)
from opweave.operators.index import FUNCTIONS as _FUNCTIONS
from opweave.operators.legacy import TENSOR_TYPES as _TENSOR_TYPES
from opweave.operators.legacy import set_default_tensor_type, typename
from opweave.torch_version import __version__

__opweave__ = version.opweave
newaxis = None
legacy_contiguous_format = contiguous_format
Storage = _STORAGE_TYPES["FloatStorage"]

# What loads on first use: the names that each module gives, as "name" or "name=its_own_name".
# Submodules and the functions of operators do too.
_LAZY_MODULES = {
    "accelerator": ("get_device_module=_get_device_module",),
    "amp": ("autocast", "GradScaler"),
    "amp.autocast_mode": (
        "clear_autocast_cache",
        "get_autocast_cpu_dtype",
        "get_autocast_dtype",
        "get_autocast_gpu_dtype",
        "is_autocast_cache_enabled",
        "is_autocast_cpu_enabled",
        "is_autocast_enabled",
        "set_autocast_cache_enabled",
        "set_autocast_cpu_dtype",
        "set_autocast_cpu_enabled",
        "set_autocast_dtype",
        "set_autocast_enabled",
        "set_autocast_gpu_dtype",
    ),
    "autograd.anomaly": ("set_anomaly_enabled=set_detect_anomaly",),
    "ao.int8": ("quantize",),
    "backends.numerics": (
        "are_deterministic_algorithms_enabled",
        "get_deterministic_debug_mode",
        "get_float32_matmul_precision",
        "is_deterministic_algorithms_warn_only_enabled",
        "set_deterministic_debug_mode",
        "set_float32_matmul_precision",
        "use_deterministic_algorithms",
    ),
    "compat._C": ("DisableTorchFunction", "DisableTorchFunctionSubclass"),
    "compat.alias": ("as_torch",),
    "compiler": ("compile",),
    "compiler.explanation": ("explain",),
    "control_flow": ("cond", "while_loop"),
    "cuda": ("OutOfMemoryError",),
    "func": ("vmap",),
    "futures": ("Future",),
    "jit": ("ScriptFunction", "ScriptModule"),
    "operators.contractions": ("einsum", "tensordot"),
    "operators.creation": ("as_tensor", "asarray", "tensor"),
    "operators.distances": ("norm",),
    "operators.pairs": ("cdist",),
    "operators.dlpack": ("from_dlpack", "to_dlpack"),
    "operators.fft.short_time": ("stft",),
    "operators.files": ("from_file",),
    "operators.grids": ("block_diag", "cartesian_prod", "meshgrid"),
    "operators.indexing": ("nonzero", "unravel_index"),
    "operators.linalg.low_rank": ("pca_lowrank", "svd_lowrank"),
    "operators.linalg.lu": ("lu",),
    "operators.linalg.products": ("chain_matmul",),
    "operators.members": ("is_distributed",),
    "operators.numpy_exchange": ("from_numpy", "frombuffer"),
    "operators.predicates": (
        "_assert",
        "_check",
        "_check_index",
        "_check_is_size",
        "_check_not_implemented",
        "_check_tensor_all",
        "_check_tensor_all_with",
        "_check_type",
        "_check_value",
        "_check_with",
        "get_device",
        "is_complex",
        "is_floating_point",
        "is_inference",
        "is_signed",
        "is_tensor",
        "numel",
    ),
    "operators.printing": ("set_printoptions",),
    "operators.quantized": ("dequantize",),
    "operators.reshaping": (
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "broadcast_shapes",
        "broadcast_tensors",
    ),
    "operators.splits": ("split",),
    "operators.uniqueness": ("unique", "unique_consecutive"),
    "random": ("get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"),
    "serialization": ("load", "save"),
}
_LAZY = {
    entry.partition("=")[0]: (f"{__name__}.{module}", entry.rpartition("=")[2])
    for module, entries in _LAZY_MODULES.items()
    for entry in entries
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY, *_FUNCTIONS})


def __getattr__(name: str) -> _Any:
    if name in _FUNCTIONS:
        return globals().setdefault(name, _function(_FUNCTIONS[name]))
    if name == "__all__":
        return [each for each in __dir__() if not each.startswith("_")]
    # Private modules, such as `_C`, are adapters that live in `compat`.
    package = f"{__name__}.compat" if name.startswith("_") else __name__
    module, member = _LAZY.get(name, (f"{package}.{name}", None))
    try:
        if name.startswith("__") or not name.isidentifier():
            raise ModuleNotFoundError(name=module)
        found = _interrupts.imported(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
    value = globals()[name] = getattr(found, member) if member else found
    return value


ops.load_library = lambda path: __getattr__("library").load_library(path)

# Last, because these hide builtins such as `bool` and `int` from the code above.
globals().update(_dtypes.BY_NAME | _TENSOR_TYPES | _STORAGE_TYPES)
globals().update(qscheme.__members__)
