"""Every built-in operator, one module for each family. Importing a module declares its own."""

from opweave.core.dispatch import aliasing, backend_select  # noqa: F401
from opweave.operators import (  # noqa: F401
    arithmetic,
    contractions,
    copies,
    creation,
    factories,
    matmul,
    joins,
    numpy_exchange,
    padding,
    predicates,
    ranges,
    rearranging,
    reductions,
    reshaping,
    resizing,
    splits,
    strided,
    subclassing,
    symbols,
    triangles,
    views,
)
