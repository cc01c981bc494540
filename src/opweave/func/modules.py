"""Modules as functions of their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opweave._interrupts import Undo
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor

Tensors = Mapping[str, Tensor]


def _merged(given: Tensors | Sequence[Tensors]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for each in [given] if isinstance(given, Mapping) else given:
        if repeated := sorted(merged.keys() & each.keys()):
            raise ValueError(f"{repeated} appear in more than one dictionary")
        merged.update(each)
    return merged


def _tied(own: Tensors, replacements: Tensors) -> dict[str, Tensor]:
    """`replacements`, also under the other names of the tensors that they replace."""
    by_original: dict[Tensor, Tensor] = {}
    for name in replacements.keys() & own.keys():
        if by_original.setdefault(own[name], replacements[name]) is not replacements[name]:
            raise ValueError(f"{name!r} is tied to a tensor with another value: tie_weights=False")
    return {**replacements, **{name: by_original[x] for name, x in own.items() if x in by_original}}


def functional_call(
    module: Any,
    parameter_and_buffer_dicts: Tensors | Sequence[Tensors],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the named parameters and buffers replaced, then put its own back."""
    replacements = _merged(parameter_and_buffer_dicts)
    own = dict(module.named_parameters(remove_duplicate=False))
    own |= dict(module.named_buffers(remove_duplicate=False))
    if tie_weights:
        replacements = _tied(own, replacements)
    if strict and own.keys() != replacements.keys():
        raise RuntimeError(
            f"Unexpected key(s): {sorted(replacements.keys() - own.keys())}. "
            f"Missing key(s): {sorted(own.keys() - replacements.keys())}."
        )
    with Undo() as undo:
        for path, tensor in replacements.items():
            prefix, _, name = path.rpartition(".")
            owner = module.get_submodule(prefix)
            table = next((t for t in (owner._parameters, owner._buffers) if name in t), vars(owner))
            is_computed = table is vars(owner) and type(getattr(type(owner), name, 0)) is property
            # A quantized layer's state has an empty `weight`, which replaces nothing.
            if is_computed and tensor.numel():
                raise RuntimeError(
                    f"{type(owner).__name__} computes {path!r}: replace the parameters or buffers "
                    "that it is computed from"
                )
            undo.set_item(table, name, tensor)
        positional = () if args is None else args if isinstance(args, tuple) else (args,)
        return module(*positional, **(kwargs or {}))


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, stacked along a new first dimension."""
    if not models or len({(type(each), each.training) for each in models}) > 1:
        raise RuntimeError("expected at least one model, all of one class and in one training mode")

    def stacked(tables: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {
            name: aten.stack([each[name].detach() for each in tables]).requires_grad_(
                first.requires_grad
            )
            for name, first in tables[0].items()
        }

    return (
        stacked([dict(each.named_parameters()) for each in models]),
        stacked([dict(each.named_buffers()) for each in models]),
    )


def replace_all_batch_norm_modules_(root: Any) -> Any:
    """Make every batch norm keep no running statistics, so that `vmap` can run it."""
    for layer in root.modules():
        if any(each.__name__ == "_BatchNorm" for each in type(layer).__mro__):
            layer.running_mean = layer.running_var = layer.num_batches_tracked = None
            layer.track_running_stats = False
    return root
