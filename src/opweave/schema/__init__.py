"""Operator schemas: their model, their parser and their run-time view.

Variant generation is in `functions`, `variants` and `kernels`, which load only when imported.
"""

from opweave.schema.arguments import Argument, Arguments, Return
from opweave.schema.errors import SchemaError
from opweave.schema.model import FunctionSchema, SchemaKind
from opweave.schema.names import BaseOperatorName, OperatorName
from opweave.schema.signature import AliasInfo, Parameter, Signature
from opweave.schema.types import (
    Annotation,
    BaseType,
    ClassType,
    GenericType,
    ListType,
    OptionalType,
    Type,
)

__all__ = [
    "AliasInfo",
    "Annotation",
    "Argument",
    "Arguments",
    "BaseOperatorName",
    "BaseType",
    "ClassType",
    "FunctionSchema",
    "GenericType",
    "ListType",
    "OperatorName",
    "OptionalType",
    "Parameter",
    "Return",
    "SchemaError",
    "SchemaKind",
    "Signature",
    "Type",
]
