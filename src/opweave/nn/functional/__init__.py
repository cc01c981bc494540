"""The computations of `nn`'s layers, as functions."""

from opweave.core.dispatch import public as _public
from opweave.nn.functional.activation import (
    celu,
    celu_,
    elu,
    elu_,
    gelu,
    glu,
    gumbel_softmax,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    hardtanh_,
    leaky_relu,
    leaky_relu_,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    relu_,
    rrelu,
    rrelu_,
    selu,
    selu_,
    sigmoid,
    silu,
    softmax,
    softmin,
    softplus,
    softshrink,
    softsign,
    tanh,
    tanhshrink,
    threshold,
    threshold_,
)
from opweave.nn.functional.attention import (
    multi_head_attention_forward,
    scaled_dot_product_attention,
)
from opweave.nn.functional.dropouts import (
    alpha_dropout,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
)
from opweave.nn.functional.embeddings import embedding, embedding_bag, one_hot
from opweave.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cosine_embedding_loss,
    cross_entropy,
    ctc_loss,
    gaussian_nll_loss,
    hinge_embedding_loss,
    huber_loss,
    kl_div,
    l1_loss,
    linear_cross_entropy,
    margin_ranking_loss,
    mse_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    multilabel_soft_margin_loss,
    nll_loss,
    poisson_nll_loss,
    smooth_l1_loss,
    soft_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from opweave.nn.functional.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    normalize,
    rms_norm,
)
from opweave.nn.functional.padding import pad
from opweave.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool1d_with_indices,
    adaptive_max_pool2d,
    adaptive_max_pool2d_with_indices,
    adaptive_max_pool3d,
    adaptive_max_pool3d_with_indices,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    fractional_max_pool2d,
    fractional_max_pool2d_with_indices,
    fractional_max_pool3d,
    fractional_max_pool3d_with_indices,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool1d_with_indices,
    max_pool2d,
    max_pool2d_with_indices,
    max_pool3d,
    max_pool3d_with_indices,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from opweave.nn.functional.vision import (
    affine_grid,
    fold,
    grid_sample,
    interpolate,
    unfold,
    upsample,
    upsample_bilinear,
    upsample_nearest,
)
from opweave.operators.index import FUNCTIONS as _TOP_LEVEL
from opweave.overrides import (
    handle_torch_function,
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

linear = _public.function("linear")
bilinear = _public.function("bilinear")
cosine_similarity = _public.function("cosine_similarity")
pairwise_distance = _public.function("pairwise_distance")
pixel_shuffle = _public.function("pixel_shuffle")
pixel_unshuffle = _public.function("pixel_unshuffle")
channel_shuffle = _public.function("channel_shuffle")
native_channel_shuffle = _public.function("native_channel_shuffle")
pdist = _public.function("pdist")
conv1d = _public.function("conv1d")
conv2d = _public.function("conv2d")
conv3d = _public.function("conv3d")
conv_transpose1d = _public.function("conv_transpose1d")
conv_transpose2d = _public.function("conv_transpose2d")
conv_transpose3d = _public.function("conv_transpose3d")

# Pickles find a function by its module and name, and some of these have no other.
for _name, _value in globals().copy().items():
    if hasattr(_value, "_forms") and _value.__name__ not in _TOP_LEVEL:
        _value.__module__, _value.__qualname__ = __name__, _name
