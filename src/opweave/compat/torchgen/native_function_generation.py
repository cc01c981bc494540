"""Variant generation, as `torchgen.native_function_generation`."""

from opweave.schema.functions import DispatchKey
from opweave.schema.kernels import gen_composite_functional_kernel, gen_composite_out_kernel
from opweave.schema.variants import (
    FUNCTIONAL_OPS_THAT_CANNOT_GET_AN_OUT_VARIANT,
    OUT_OPS_THAT_DONT_GET_GROUPED_PROPERLY,
    add_generated_native_functions,
    functional_to_out_signature,
    generate_function,
    generate_out_args_from_schema,
    get_expected_out_variant_overload_name,
    mutable_to_out_signature,
    pre_group_native_functions,
    self_to_out_signature,
)

__all__ = [
    "DispatchKey",
    "FUNCTIONAL_OPS_THAT_CANNOT_GET_AN_OUT_VARIANT",
    "OUT_OPS_THAT_DONT_GET_GROUPED_PROPERLY",
    "add_generated_native_functions",
    "functional_to_out_signature",
    "gen_composite_functional_kernel",
    "gen_composite_out_kernel",
    "generate_function",
    "generate_out_args_from_schema",
    "get_expected_out_variant_overload_name",
    "mutable_to_out_signature",
    "pre_group_native_functions",
    "self_to_out_signature",
]
