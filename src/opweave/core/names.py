"""Where PyTorch keeps each class and function, since a pickle names them by their module.

`save` writes these names itself. Python's own pickler can be told only through `__module__`, so
under the alias each module's members `adopt` them.
"""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType

# Modules, and packages, that are laid out as PyTorch's are, but for what has moved.
_MIRRORED = tuple(
    f"opweave.{name}."
    for name in """amp.grad_scaler distributions fft fx.graph_module linalg nn.attention nn.init
    nn.modules nn.parallel nn.parameter nn.utils optim return_types special torch_version
    utils.data.dataloader utils.data.dataset utils.data.distributed utils.data.sampler
    """.split()  # noqa: SIM905
)
# Packages whose parts are one module in PyTorch.
_MERGED = ("opweave.nn.functional.", "opweave.optim.lr_scheduler.")
# For each of PyTorch's modules, our modules that supply its members, and the members' names.
_MOVED = {
    "torch": {
        "core.devices": "device layout memory_format",
        "core.dtypes": "dtype",
        "core.geometry": "Size",
        "core.quantization": "qscheme",
        "core.tensor": "Tensor",
        "core.type_info": "finfo iinfo",
    },
    "torch._C": {"core.generator": "Generator"},
    "torch._tensor": {"operators.pickling": "_rebuild_from_type_v2"},
    "torch._utils": {
        "nn.parameter": "_rebuild_parameter _rebuild_parameter_with_state",
        "operators.pickling": """_rebuild_meta_tensor_no_storage _rebuild_qtensor
            _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_wrapper_subclass""",
    },
    "torch.nn.modules.activation": {"nn.modules.attention": "MultiheadAttention"},
    "torch.nn.modules.module": {"nn.base.state": "_IncompatibleKeys _WrappedHook"},
    **{
        f"torch.nn.modules.{module}": {
            "nn.modules.lazy": " ".join(f"Lazy{kind}{n}d" for kind in kinds for n in (1, 2, 3))
        }
        for module, kinds in (
            ("batchnorm", ["BatchNorm"]),
            ("conv", ["Conv", "ConvTranspose"]),
            ("instancenorm", ["InstanceNorm"]),
        )
    },
    "torch.nn.modules.linear": {"nn.modules.lazy": "LazyLinear"},
    "torch.optim": {"optim.adafactor": "Adafactor", "optim.muon": "Muon"},
    "torch.storage": {
        "core.storage": "UntypedStorage",
        "core.typed_storage": "TypedStorage _load_from_bytes",
    },
    "torch.utils.hooks": {"core.handles": "RemovableHandle"},
}
_HOMES = {
    (f"opweave.{module}", name): home
    for home, suppliers in _MOVED.items()
    for module, names in suppliers.items()
    for name in names.split()
}
_SUPPLIERS = {module for module, _ in _HOMES}
_is_adopting = False


def _top_level() -> dict[str, tuple[str, str | None]]:
    """The module and the name of what `opweave` loads on first use."""
    return vars(sys.modules["opweave"]).get("_LAZY", {})


def home_of(module: str, name: str) -> str | None:
    """PyTorch's module for a member of one of ours, if it is known."""
    if (module, name) in _HOMES:
        return _HOMES[module, name]
    dotted = f"{module}."
    if dotted.startswith(_MERGED):
        return ".".join(["torch", *module.split(".")[1:3]])
    if dotted.startswith(_MIRRORED) or module == "opweave":
        return "torch" + module.removeprefix("opweave")
    is_function = module.startswith("opweave.operators.")
    return "torch" if is_function and _top_level().get(name) == (module, name) else None


def current_home(module: str) -> str:
    """The `__module__` of what is made for one of our modules after its import."""
    return (_is_adopting and home_of(module, "")) or module


def adopt(module: ModuleType) -> None:
    """Give the members of one of our modules PyTorch's `__module__`."""
    global _is_adopting
    _is_adopting, own = True, module.__name__
    if own == "opweave":  # These were loaded before it had said what it offers.
        for early in {home for home, _ in _top_level().values()} & sys.modules.keys():
            adopt(sys.modules[early])
    if not (own in _SUPPLIERS or home_of(own, "") or own.startswith("opweave.operators.")):
        return
    for value in list(vars(module).values()):
        is_named = type(value) is FunctionType or issubclass(type(value), type)
        if is_named and value.__module__ == own and (home := home_of(own, value.__qualname__)):
            value.__module__ = home
            for member in vars(value).values():
                if type(member) is staticmethod and member.__func__.__module__ == own:
                    member.__func__.__module__ = home
