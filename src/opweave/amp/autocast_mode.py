"""The `AutocastCPU` layer: matrix products in a narrow float, sensitive operators in float32."""

from __future__ import annotations

import functools
import threading
import warnings
from typing import Any, Self

from opweave._interrupts import atomic
from opweave.autograd.grad_mode import Function, decorate
from opweave.core import devices, dtypes
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import Key
from opweave.core.state import changed_keys, is_grad_enabled, set_included, state
from opweave.core.tensor import Tensor

_NARROW = frozenset(
    """addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution linalg_vecdot linear matmul mm prelu
    scaled_dot_product_attention""".split()  # noqa: SIM905
)
_FLOAT32 = frozenset(
    """adaptive_max_pool3d avg_pool3d binary_cross_entropy binary_cross_entropy_with_logits cdist
    cholesky cholesky_inverse cholesky_solve cosine_embedding_loss cross_entropy_loss ctc_loss
    fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2
    fft_irfftn fft_rfft fft_rfft2 fft_rfftn fractional_max_pool2d fractional_max_pool3d geqrf
    grid_sampler grid_sampler_2d grid_sampler_3d hinge_embedding_loss huber_loss inverse kl_div
    l1_loss linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh linalg_eigvals
    linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq
    linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv
    linalg_tensorsolve lu_solve margin_ranking_loss max_pool3d max_unpool2d max_unpool3d mse_loss
    multi_margin_loss multilabel_margin_loss nanquantile nll_loss nll_loss2d orgqr ormqr pinverse
    poisson_nll_loss polar prod qr quantile reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d replication_pad3d smooth_l1_loss soft_margin_loss stft svd trace
    triangular_solve triplet_margin_loss view_as_complex""".split()  # noqa: SIM905
)
_WIDEST = frozenset({"cat", "index_copy", "stack"})


class _Settings(threading.local):
    def __init__(self) -> None:
        self.dtype = dtypes.bfloat16
        self.caches = True
        self.depth = 0
        # Narrow copies of weights, kept until the outermost region ends.
        self.weights: dict[tuple[Tensor, dtypes.dtype, bool], tuple[int, Tensor]] = {}


_settings = _Settings()


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor._dtype is not dtypes.float64


def _cast(tensor: Tensor, dtype: dtypes.dtype) -> Tensor:
    if not _is_eligible(tensor) or tensor._dtype is dtype:
        return tensor
    if not (_settings.caches and _settings.depth and tensor.requires_grad and tensor.is_leaf):
        return tensor.to(dtype)
    key = (tensor, dtype, is_grad_enabled())
    if key not in _settings.weights or _settings.weights[key][0] != tensor._version:
        _settings.weights[key] = tensor._version, tensor.to(dtype)
    return _settings.weights[key][1]


def cast_and_call(op: OpOverload, args: Any, dtype: dtypes.dtype) -> Any:
    with changed_keys(exclude=Key.AutocastCPU.bit):
        return op.call(map_tensors(lambda tensor: _cast(tensor, dtype), args))


def _build(op: OpOverload, keys: int) -> Kernel | None:  # noqa: ARG001
    name = op._opname
    if op.namespace != "aten" or op.written or name not in _NARROW | _FLOAT32 | _WIDEST:
        return None

    def kernel(*args: Any) -> Any:
        wide = name in _FLOAT32 or (
            name in _WIDEST and any(each._dtype is dtypes.float32 for each in tensors_in(args))
        )
        return cast_and_call(op, args, dtypes.float32 if wide else _settings.dtype)

    return kernel


register_fallback(Key.AutocastCPU.bit, Layer(_build))


def is_autocast_available(device_type: str) -> bool:
    return devices.device(device_type).type == "cpu"


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return is_autocast_available(device_type) and bool(state.keys & Key.AutocastCPU.bit)


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    return _settings.dtype if is_autocast_available(device_type) else dtypes.float16


# The spellings from before these two took a device.
is_autocast_cpu_enabled = functools.partial(is_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(get_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(get_autocast_dtype, "cuda")


def is_autocast_cache_enabled() -> bool:
    return _settings.caches


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Switch autocast for this thread. A lone flag is for CUDA, so it changes nothing."""
    if isinstance(device_type, str) and is_autocast_available(device_type):
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be a bool, not {enabled!r}")
        set_included(Key.AutocastCPU.bit, enabled)


def set_autocast_dtype(device_type: str, dtype: dtypes.dtype) -> None:
    if is_autocast_available(device_type):
        if dtype not in (dtypes.bfloat16, dtypes.float16):
            raise ValueError(f"autocast computes in bfloat16 or float16, not in {dtype!r}")
        _settings.dtype = dtype


set_autocast_cpu_enabled = functools.partial(set_autocast_enabled, "cpu")
set_autocast_cpu_dtype = functools.partial(set_autocast_dtype, "cpu")
set_autocast_gpu_dtype = functools.partial(set_autocast_dtype, "cuda")


def set_autocast_cache_enabled(enabled: bool) -> None:
    _settings.caches = enabled


@atomic
def clear_autocast_cache() -> None:
    _settings.weights = {}


class autocast:
    """A region, or a decorated function, in which this thread computes in mixed precision.

    A region for another device than the CPU changes nothing, since no tensor is there.
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"device_type must be a string such as 'cpu', not {device_type!r}")
        self.device = device_type
        self._acts = is_autocast_available(device_type)
        self.fast_dtype = dtype or get_autocast_dtype(device_type)
        if enabled and not (self._acts and self.fast_dtype in (dtypes.bfloat16, dtypes.float16)):
            warnings.warn(
                f"autocast to {self.fast_dtype} on {device_type} is not available: disabling it",
                stacklevel=2,
            )
            enabled = False
        self._enabled = enabled
        self._caches = _settings.caches if cache_enabled is None else cache_enabled
        self._outer: list[tuple[bool, dtypes.dtype, bool]] = []

    @atomic
    def _set(self, enabled: bool, dtype: dtypes.dtype, caches: bool, step: int) -> None:
        if self._acts:
            set_included(Key.AutocastCPU.bit, enabled)
            _settings.dtype, _settings.caches = dtype, caches
            _settings.depth += step
            if not _settings.depth:
                clear_autocast_cache()

    def __enter__(self) -> Self:
        self._outer.append((is_autocast_enabled("cpu"), _settings.dtype, _settings.caches))
        self._set(self._enabled, self.fast_dtype, self._caches, 1)
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        enabled, dtype, caches = self._outer[-1]
        del self._outer[-1]
        self._set(enabled, dtype, caches, -1)

    def __call__(self, function: Function) -> Function:
        options = (self.device, self.fast_dtype, self._enabled, self._caches)
        return decorate(lambda: autocast(*options), function)


def current_autocast() -> autocast:
    """A region that restores the present settings later, or in another thread."""
    return autocast("cpu", _settings.dtype, is_autocast_enabled("cpu"))


def custom_fwd(
    fwd: Any = None, *, device_type: str, cast_inputs: dtypes.dtype | None = None
) -> Any:
    """Decorate a `Function.forward`: with `cast_inputs`, it runs in that dtype without autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        ctx._autocast = current_autocast()
        if cast_inputs is not None and is_autocast_enabled(device_type):
            args = map_tensors(lambda tensor: _cast(tensor, cast_inputs), args)
            ctx._autocast = autocast("cpu", enabled=False)
        with ctx._autocast:
            return fwd(ctx, *args)

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """Decorate a `Function.backward`, to run it with the autocast settings of its forward."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward
