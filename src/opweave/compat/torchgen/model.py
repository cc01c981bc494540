"""The schema model, as `torchgen.model`."""

from opweave.schema import (
    Annotation,
    Argument,
    Arguments,
    BaseOperatorName,
    BaseType,
    FunctionSchema,
    ListType,
    OperatorName,
    OptionalType,
    Return,
    SchemaKind,
    Type,
)
from opweave.schema.functions import (
    BackendMetadata,
    DeviceCheckType,
    DispatchKey,
    Location,
    NativeFunction,
    NativeFunctionsGroup,
    Variant,
)

__all__ = [
    "Annotation",
    "Argument",
    "Arguments",
    "BackendMetadata",
    "BaseOperatorName",
    "BaseType",
    "DeviceCheckType",
    "DispatchKey",
    "FunctionSchema",
    "ListType",
    "Location",
    "NativeFunction",
    "NativeFunctionsGroup",
    "OperatorName",
    "OptionalType",
    "Return",
    "SchemaKind",
    "Type",
    "Variant",
]
