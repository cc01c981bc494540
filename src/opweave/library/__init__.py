"""Custom operators. They join the dispatcher that the built-in ones use."""

from opweave.core.dispatch.script_objects import EffectType, register_fake_class
from opweave.core.lazy import lazy_getattr as _lazy_getattr
from opweave.library.custom import CustomOpDef, custom_op
from opweave.library.inference import infer_schema
from opweave.library.libraries import Library, _scoped_library, fallthrough_kernel
from opweave.library.loading import include_dir, load_library
from opweave.library.rules import (
    define,
    get_ctx,
    get_kernel,
    impl,
    register_autocast,
    register_autograd,
    register_effect,
    register_fake,
    register_kernel,
    register_torch_dispatch,
    register_vmap,
)
from opweave.library.variants import OperatorFamily, define_with_variants, pointwise

impl_abstract = register_fake

__all__ = [
    "CustomOpDef",
    "EffectType",
    "Library",
    "OperatorFamily",
    "_scoped_library",
    "custom_op",
    "define",
    "define_with_variants",
    "fallthrough_kernel",
    "get_ctx",
    "get_kernel",
    "impl",
    "impl_abstract",
    "include_dir",
    "infer_schema",
    "load_library",
    "opcheck",
    "pointwise",
    "register_autocast",
    "register_autograd",
    "register_effect",
    "register_fake",
    "register_fake_class",
    "register_kernel",
    "register_torch_dispatch",
    "register_vmap",
]


# It brings in the tracer, which defining and calling operators does not need.
__getattr__ = _lazy_getattr(__name__, homes={"opcheck": ".checking"})
