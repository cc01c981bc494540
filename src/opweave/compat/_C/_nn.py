"""The names of `torch._C._nn` that programs use."""

from opweave.nn.base.conversion import parse_to as _parse_to
from opweave.nn.functional import gelu, linear, scaled_dot_product_attention
