"""Whole optimizer steps, each as one operator on lists of tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

from opweave.core import dtypes
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import adam
from opweave.operators.declare.primitive import check_writable, primitive

FUSED_DTYPES = frozenset({dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64})
_ADAM_SCHEMA = (
    "{name}(Tensor(a!)[] self, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs, "
    "Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor[] state_steps, *, {lr} lr, "
    "float beta1, float beta2, float weight_decay, float eps, bool amsgrad, bool maximize, "
    "Tensor? grad_scale=None, Tensor? found_inf=None) -> ()"
)


def _check_adam(*args: Any) -> None:
    *operands, steps, lr = args[:7]
    amsgrad, _, grad_scale, found_inf = args[11:]
    operands = operands[: 4 + amsgrad]
    if len({len(each) for each in (*operands, steps)}) > 1:
        lengths = [len(each) for each in (*operands, steps)]
        raise RuntimeError(f"the tensor lists must have one length, but have {lengths}")
    for number in (*steps, lr, grad_scale, found_inf):
        if isinstance(number, Tensor) and number._shape and number.numel() != 1:
            raise RuntimeError(f"expected a single number, not sizes {list(number._shape)}")
    for row in zip(*operands, strict=True):
        shape, dtype = row[0]._shape, row[0]._dtype
        if dtype not in FUSED_DTYPES:
            raise RuntimeError(f"parameters must be floating point, not {dtype}")
        for position, each in enumerate(row):
            if each._shape != shape or each._dtype is not dtype:
                raise RuntimeError(
                    f"a gradient or moment of {each._dtype} and sizes {list(each._shape)} doesn't "
                    f"fit a parameter of {dtype} and sizes {list(shape)}"
                )
            if position != 1 or grad_scale is not None:
                check_writable(each)


def _run_adam(decoupled: bool, _: None, *args: Any) -> None:
    *operands, steps, lr, beta1, beta2, decay, eps, amsgrad, maximize, grad_scale, found_inf = args
    if found_inf is not None and found_inf.item():
        return
    counts = [float(each.item()) for each in steps]
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and all(count >= 1 for count in counts)):
        raise RuntimeError(
            f"betas must be in [0, 1) and steps start at 1, but got {beta1}, {beta2} and {counts}"
        )
    rate = float(lr if isinstance(lr, int | float) else lr.item())
    settings = adam.Settings(rate, beta1, beta2, decay, eps, maximize, decoupled)
    arrays: list[Array]
    for count, *arrays in zip(counts, *operands[: 4 + amsgrad], strict=True):
        if grad_scale is not None:
            arrays[1][...] = arrays[1] / grad_scale.reshape(())
        adam.adam_step(arrays, count, settings)


for _name, _decoupled in (("_fused_adam_", False), ("_fused_adamw_", True)):
    primitive(
        _ADAM_SCHEMA.format(name=_name, lr="float"),
        _ADAM_SCHEMA.format(name=f"{_name}.tensor_lr", lr="Tensor"),
        out=False,
    )(_check_adam).kernel(partial(_run_adam, _decoupled))
