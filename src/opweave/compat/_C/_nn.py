"""The names of `torch._C._nn` that programs and pickles use."""

from opweave.nn.base.conversion import parse_to as _parse_to
from opweave.nn.functional import (
    avg_pool2d,
    avg_pool3d,
    elu_,
    gelu,
    hardtanh_,
    leaky_relu_,
    linear,
    one_hot,
    scaled_dot_product_attention,
    softplus,
    softshrink,
)
from opweave.nn.functional import logsigmoid as log_sigmoid
