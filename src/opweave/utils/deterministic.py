"""Whether `use_deterministic_algorithms` also fills the tensors that `empty` makes."""

from opweave.backends.properties import PropModule, flag_attribute, replace_module
from opweave.core import flags

fill_uninitialized_memory: bool


class _Deterministic(PropModule):
    fill_uninitialized_memory = flag_attribute(flags.fill_uninitialized_memory)


replace_module(__name__, _Deterministic)
