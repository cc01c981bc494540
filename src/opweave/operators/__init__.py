"""Every built-in operator, one module for each family.

A module loads when one of its names is first used. `make stubs` writes the index that says where
each name is, so a new module needs no line here.
"""

from opweave.core.companions import import_with
from opweave.core.dispatch import aliasing, backend_select, modes, signs, stranded  # noqa: F401

# These give `Tensor` the members that Python itself looks for.
from opweave.operators import catalog, legacy, subclassing, symbols  # noqa: F401

catalog.install()
import_with("multiprocessing", "opweave.core.sending")
