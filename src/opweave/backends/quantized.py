"""The engine for quantized operators. Every name selects the same kernels."""

from opweave.backends.properties import PropModule, flag_attribute, replace_module
from opweave.core.flags import Choice

_engine = Choice("the quantized engine", "x86", "fbgemm", "onednn", "qnnpack", "none")
engine: str
supported_engines = list(_engine.choices)


class QuantizedEngine(PropModule):
    engine = flag_attribute(_engine)


replace_module(__name__, QuantizedEngine)
