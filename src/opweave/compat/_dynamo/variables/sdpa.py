"""How capture knows `SDPAParams`. It follows one field by field, as it does any dataclass."""

from dataclasses import fields

from opweave.backends.attention import SDPAParams
from opweave.core.unsupported import unsupported

PARAM_NAMES = [each.name for each in fields(SDPAParams)]


class SDPAParamsVariable(unsupported("_dynamo.variables.sdpa.SDPAParamsVariable")):  # type: ignore[misc]
    """An instance would be part of the state of PyTorch's own tracer, so none can be made."""

    create = unsupported("_dynamo.variables.sdpa.SDPAParamsVariable.create")

    @staticmethod
    def is_sdpa_params(value: object) -> bool:
        return value is SDPAParams
