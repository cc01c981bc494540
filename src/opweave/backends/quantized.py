"""The engines for quantized operators, of which there are none."""

from opweave.backends.properties import PropModule, flag_attribute, replace_module
from opweave.core.flags import Choice

_engine = Choice("the quantized engine", "none")
engine: str
supported_engines = list(_engine.choices)


class QuantizedEngine(PropModule):
    engine = flag_attribute(_engine)


replace_module(__name__, QuantizedEngine)
