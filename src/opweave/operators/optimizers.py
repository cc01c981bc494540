"""Whole optimizer steps, each as one operator on lists of tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from opweave.core import dtypes
from opweave.core.keys import is_unobserved
from opweave.core.state import state
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import optimizers as kernels
from opweave.operators.declare import Expose, Spec
from opweave.operators.declare.primitive import check_writable, primitive

FUSED_DTYPES = frozenset({dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64})
_ADAM_SCHEMA = (
    "{name}(Tensor(a!)[] self, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs, "
    "Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor[] state_steps, *, {lr} lr, "
    "float beta1, float beta2, float weight_decay, float eps, bool amsgrad, bool maximize, "
    "Tensor? grad_scale=None, Tensor? found_inf=None) -> ()"
)
_SGD_SCHEMA = (
    "_fused_sgd_{overload}(Tensor(a!)[] self, Tensor(b!)[] grads, "
    "Tensor(c!)[] momentum_buffer_list, *, float weight_decay, float momentum, {lr} lr, "
    "float dampening, bool nesterov, bool maximize, bool is_first_step, "
    "Tensor? grad_scale=None, Tensor? found_inf=None) -> ()"
)


def _check_lengths(*lists: list[Tensor]) -> None:
    if len(set(lengths := list(map(len, lists)))) > 1:
        raise RuntimeError(f"the tensor lists must have one length, but have {lengths}")


def _check_operands(operands: Sequence[list[Tensor]], grad_scale: Any, *numbers: Any) -> None:
    """`operands` has the parameters, their gradients, and then their state."""
    for number in (grad_scale, *numbers):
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


def _check_adam(*args: Any) -> None:
    *operands, steps, lr = args[:7]
    amsgrad, _, grad_scale, found_inf = args[11:]
    _check_lengths(*operands[: 4 + amsgrad], steps)
    _check_operands(operands[: 4 + amsgrad], grad_scale, found_inf, lr, *steps)


def _rows(operands: Sequence[list[Array]], grad_scale: Any) -> Iterable[tuple[Array, ...]]:
    """The arrays of each parameter, once the gradients are unscaled."""
    for grad in () if grad_scale is None else operands[1]:
        grad[...] = grad / grad_scale.reshape(())
    return zip(*operands, strict=True)


def _number(value: Any) -> float:
    return float(value if isinstance(value, int | float) else value.item())


def _run_adam(decoupled: bool, _: None, *args: Any) -> None:
    *operands, steps, lr, beta1, beta2, decay, eps, amsgrad, maximize, grad_scale, found_inf = args
    if found_inf is not None and found_inf.item():
        return
    counts = [float(each.item()) for each in steps]
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and all(count >= 1 for count in counts)):
        raise RuntimeError(
            f"betas must be in [0, 1) and steps start at 1, but got {beta1}, {beta2} and {counts}"
        )
    settings = kernels.AdamSettings(_number(lr), beta1, beta2, decay, eps, maximize, decoupled)
    numbers = {count: kernels.adam_coefficients(count, settings) for count in set(counts)}
    variant = bool(amsgrad), bool(decay) and not decoupled
    runs = {each: kernels.adam_kernel(each, *variant) for each in {x.dtype for x in operands[0]}}
    for count, row in zip(counts, _rows(operands[: 4 + amsgrad], grad_scale), strict=True):
        kernels.update(runs[row[0].dtype], row, numbers[count])


for _name, _decoupled in (("_fused_adam_", False), ("_fused_adamw_", True)):
    primitive(
        _ADAM_SCHEMA.format(name=_name, lr="float"),
        _ADAM_SCHEMA.format(name=f"{_name}.tensor_lr", lr="Tensor"),
        out=False,
    )(_check_adam).kernel(partial(_run_adam, _decoupled))


@primitive(
    _SGD_SCHEMA.format(overload="", lr="float"),
    _SGD_SCHEMA.format(overload=".tensor_lr", lr="Tensor"),
    out=False,
)
def _fused_sgd_(*args: Any) -> None:
    (_, momentum, lr), (grad_scale, found_inf) = args[3:6], args[10:]
    operands = args[: 2 + bool(momentum)]
    _check_lengths(*operands)
    _check_operands(operands, grad_scale, found_inf, lr)


@_fused_sgd_.kernel
def _(_: None, *args: Any) -> None:
    decay, momentum, lr, dampening, nesterov, maximize, is_first, grad_scale, found_inf = args[3:]
    if found_inf is not None and found_inf.item():
        return
    numbers = (-1.0 if maximize else 1.0, decay, momentum, 1 - dampening, _number(lr))
    variant = tuple(map(bool, (momentum, is_first, nesterov, decay)))
    runs = {each: kernels.sgd_kernel(each, *variant) for each in {x.dtype for x in args[0]}}
    for row in _rows(args[: 2 + bool(momentum)], grad_scale):
        kernels.update(runs[row[0].dtype], row, numbers)


def are_plain_floats(tensors: Sequence[Tensor]) -> bool:
    """Whether the next two operators may stand in for a call on each of these tensors."""
    if not tensors or (dtype := tensors[0]._dtype) not in (dtypes.float32, dtypes.float64):
        return False
    keys = state.keys
    for each in tensors:
        if each._dtype is not dtype or each._array is None:
            return False
        keys |= each._keys
    return is_unobserved(keys)


def _check_floats(tensors: list[Tensor]) -> None:
    if not tensors or any(each._dtype is not tensors[0]._dtype for each in tensors):
        raise RuntimeError("expected one or more tensors of one dtype")
    if tensors[0]._dtype not in FUSED_DTYPES:
        raise RuntimeError(f"expected floating point tensors, not {tensors[0]._dtype}")


@primitive(
    "_scale_each_(Tensor(a!)[] self, float scale, float shift) -> ()",
    expose=Expose.NOWHERE,
    out=False,
)
def _scale_each_(self: list[Tensor], scale: float, shift: float) -> None:
    _check_floats(self)
    for each in self:
        check_writable(each)


@_scale_each_.kernel
def _(_: None, self: list[Array], *numbers: float) -> None:
    run = kernels.affine_kernel(self[0].dtype)
    for each in self:
        kernels.update(run, (each,), numbers)


@primitive("_norm_of_each(Tensor[] self) -> Tensor", expose=Expose.NOWHERE, out=False)
def _norm_of_each(self: list[Tensor]) -> Spec:
    _check_floats(self)
    return Spec((len(self),), self[0]._dtype)


@_norm_of_each.kernel
def _(_: Spec, self: list[Array]) -> Any:
    run = kernels.norm_kernel(self[0].dtype)
    return [run(each.ravel("K")) for each in self]
