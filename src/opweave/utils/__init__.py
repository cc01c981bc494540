"""Tools around models and tensors."""

from typing import TYPE_CHECKING

from opweave.core.lazy import lazy_getattr as _lazy_getattr
from opweave.utils.swapping import swap_tensors as swap_tensors

if TYPE_CHECKING:
    from opweave.utils import _python_dispatch as _python_dispatch
    from opweave.utils import _pytree as _pytree
    from opweave.utils import checkpoint as checkpoint
    from opweave.utils import data as data
    from opweave.utils import deterministic as deterministic
    from opweave.utils import dlpack as dlpack
    from opweave.utils import hooks as hooks
    from opweave.utils import model_zoo as model_zoo

# Programs reach these with no import of their own. They load on first use.
__getattr__ = _lazy_getattr(
    __name__,
    (
        "_mode_utils",
        "_python_dispatch",
        "_pytree",
        "checkpoint",
        "data",
        "deterministic",
        "dlpack",
        "hooks",
        "model_zoo",
    ),
)
