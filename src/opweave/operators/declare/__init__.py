"""How built-in operators are declared. docs/operators.md is the guide."""

from opweave.operators.declare.declaration import Declaration, Expose
from opweave.operators.declare.pointwise import Promotion, pointwise, unary
from opweave.operators.declare.primitive import composite, mutation, primitive
from opweave.operators.declare.reducing import reduction
from opweave.operators.declare.spec import UNKNOWN, NumberSpec, Spec
from opweave.operators.declare.view import Window, view

__all__ = [
    "UNKNOWN",
    "Declaration",
    "Expose",
    "NumberSpec",
    "Promotion",
    "Spec",
    "Window",
    "composite",
    "mutation",
    "pointwise",
    "primitive",
    "unary",
    "reduction",
    "view",
]
