"""Collectives as operators, which libraries import and opweave lacks."""

from opweave.core.unsupported import unsupported

all_to_all_single_autograd = unsupported(
    "distributed._functional_collectives.all_to_all_single_autograd"
)
wait_tensor = unsupported("distributed._functional_collectives.wait_tensor")
