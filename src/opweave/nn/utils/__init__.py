"""Tools that act on a module's parameters and gradients."""

from opweave.nn.utils import parametrizations, parametrize, rnn, stateless
from opweave.nn.utils.clip_grad import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from opweave.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from opweave.nn.utils.fusion import (
    fuse_conv_bn_eval,
    fuse_conv_bn_weights,
    fuse_linear_bn_eval,
    fuse_linear_bn_weights,
)
from opweave.nn.utils.init import skip_init
from opweave.nn.utils.memory_format import (
    convert_conv2d_weight_memory_format,
    convert_conv3d_weight_memory_format,
)
from opweave.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from opweave.nn.utils.weight_norm import remove_weight_norm, weight_norm

clip_grad_norm = clip_grad_norm_  # its older name
