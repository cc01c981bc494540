"""Pruning: a parameter `w` becomes `w_orig * w_mask`, computed before each call of its module."""

import abc
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.base.calling import Recomputing
from opweave.nn.modules import Module

Amount = int | float


class BasePruningMethod(Recomputing, abc.ABC):
    """A rule for choosing what to prune, and the forward pre-hook that applies the choice.

    A subclass defines `compute_mask`. Its `PRUNING_TYPE` says what it is shown of a tensor that is
    already pruned: the remaining elements ("unstructured"), the remaining slices along its `dim`
    ("structured") or everything ("global").
    """

    PRUNING_TYPE: ClassVar[str]

    @abc.abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`, with zeros added where the scores `t` are to be pruned."""

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    def apply_mask(self, module: Module) -> Tensor:
        original = getattr(module, f"{self._tensor_name}_orig")
        return getattr(module, f"{self._tensor_name}_mask").to(original.dtype) * original

    def prune(
        self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None
    ) -> Tensor:
        """A pruned copy of `t`."""
        mask = aten.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), mask)

    @classmethod
    def apply(
        cls,
        module: Module,
        name: str,
        *args: Any,
        importance_scores: Tensor | None = None,
        **kwargs: Any,
    ) -> "BasePruningMethod":
        """Prune a parameter, on top of any earlier pruning. A failure changes nothing."""
        method = cls(*args, **kwargs)
        method._tensor_name = name
        key, earlier = _find(module, name)
        if earlier is None and module._parameters.get(name) is None:
            raise AttributeError(f"{type(module).__name__} has no parameter {name!r}")
        if earlier is not None:
            steps = earlier if isinstance(earlier, PruningContainer) else [earlier]
            method = PruningContainer(*steps, method)
        scores = _scores(getattr(module, name), importance_scores)
        mask = method.compute_mask(scores, _present_mask(module, name))
        if earlier is None:
            module.register_parameter(f"{name}_orig", module._parameters.pop(name))
        else:
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        module.register_forward_pre_hook(method)
        method(module, ())
        return method

    def remove(self, module: Module) -> None:
        """Make the pruned tensor a plain parameter again. Its zeros stay."""
        name, pruned = self._tensor_name, self.apply_mask(module)
        parameter = getattr(module, f"{name}_orig")
        parameter.data = pruned.detach()
        for each in (name, f"{name}_orig", f"{name}_mask"):
            delattr(module, each)
        module.register_parameter(name, parameter)


class PruningContainer(BasePruningMethod):
    """The methods that have pruned one tensor, in order."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"{type(method).__name__} is not a BasePruningMethod")
        if method._tensor_name != vars(self).setdefault("_tensor_name", method._tensor_name):
            raise ValueError(f"this prunes {self._tensor_name!r}, not {method._tensor_name!r}")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, index: int) -> BasePruningMethod:
        return self._pruning_methods[index]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return _prune_further(self[-1], t, default_mask)


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    """Prunes where `mask` is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            raise AssertionError(f"the mask has {self.mask.shape}, not {default_mask.shape}")
        return default_mask * self.mask.to(default_mask.dtype)


class _ByRank(BasePruningMethod):
    """Prunes the lowest in some ranking: a count if `amount` is an int, and otherwise a share."""

    def __init__(self, amount: Amount) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"amount must be an int or a float, not {amount!r}")
        if not (amount >= 0 and (isinstance(amount, numbers.Integral) or amount <= 1)):
            raise ValueError(f"{amount=} is neither a count nor a share from 0 to 1")
        self.amount: Any = amount

    def _lowest(self, ranks: Tensor) -> Tensor:
        total, is_count = ranks.numel(), isinstance(self.amount, numbers.Integral)
        count = int(self.amount) if is_count else round(self.amount * total)
        if count > total:
            raise ValueError(f"amount={count} is more than the {total} that there are to prune")
        return ranks.detach().flatten().topk(count, largest=False).indices

    def _without_elements(self, ranks: Tensor, mask: Tensor) -> Tensor:
        return mask.flatten().index_fill(0, self._lowest(ranks), 0).view(mask.shape)


class RandomUnstructured(_ByRank):
    """Prunes elements at random."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_elements(-aten.rand_like(t), default_mask)


class L1Unstructured(_ByRank):
    """Prunes the elements of least magnitude."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_elements(t.abs(), default_mask)


class RandomStructured(_ByRank):
    """Prunes slices along `dim` at random."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: Amount, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        ranks = aten.rand((len(_slices(t, self.dim)),), device=t.device)
        return default_mask.index_fill(self.dim, self._lowest(ranks), 0)


class LnStructured(_ByRank):
    """Prunes the slices along `dim` that have the least `n`-norm."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: Amount, n: Any, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        norms = _slices(t, self.dim).flatten(1).norm(self.n, 1)
        return default_mask.index_fill(self.dim, self._lowest(norms), 0)


def _slices(t: Tensor, dim: int) -> Tensor:
    if t.ndim < 2:
        raise ValueError(f"structured pruning needs two dimensions or more, not {t.shape}")
    return t.movedim(dim, 0)


def _scores(t: Tensor, importance_scores: Tensor | None) -> Tensor:
    if importance_scores is not None and importance_scores.shape != t.shape:
        raise AssertionError(f"the scores have {importance_scores.shape}, not {t.shape}")
    return t if importance_scores is None else importance_scores


def _find(module: Module, name: str) -> tuple[Any, BasePruningMethod | None]:
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return key, hook
    return None, None


def _present_mask(module: Module, name: str) -> Tensor:
    if _find(module, name)[1] is None:
        return aten.ones_like(getattr(module, name))
    return getattr(module, f"{name}_mask").clone()


def _prune_further(method: Any, scores: Tensor, mask: Tensor) -> Tensor:
    """Let `method` choose among what `mask` has left."""
    if method.PRUNING_TYPE == "unstructured":
        remaining: Any = mask == 1
    elif method.PRUNING_TYPE == "structured":
        kept = _slices(mask, method.dim).flatten(1).sum(1) != 0
        remaining = (*[slice(None)] * (method.dim % mask.ndim), kept)
    elif method.PRUNING_TYPE == "global":
        remaining = ...
    else:
        raise ValueError(f"unknown PRUNING_TYPE {method.PRUNING_TYPE!r}")
    mask = mask.to(scores.dtype, copy=True)
    mask[remaining] = method.compute_mask(scores[remaining], mask[remaining]).to(mask.dtype)
    return mask


def identity(module: Module, name: str) -> Module:
    """Give a parameter a mask of ones."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: Module, name: str, amount: Amount) -> Module:
    """Prune a parameter with `RandomUnstructured`."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(
    module: Module, name: str, amount: Amount, importance_scores: Tensor | None = None
) -> Module:
    """Prune a parameter with `L1Unstructured`."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Module, name: str, amount: Amount, dim: int) -> Module:
    """Prune a parameter with `RandomStructured`."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Module,
    name: str,
    amount: Amount,
    n: Any,
    dim: int,
    importance_scores: Tensor | None = None,
) -> Module:
    """Prune a parameter with `LnStructured`."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Module, name: str, mask: Tensor) -> Module:
    """Prune a parameter where `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several parameters as if they were one vector."""
    if pruning_method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"{pruning_method.__name__} is not an unstructured method")
    places, given = list(parameters), importance_scores or {}
    scores = [_scores(getattr(module, name), given.get((module, name))) for module, name in places]
    mask = _prune_further(
        pruning_method(**kwargs),
        aten.cat([each.flatten() for each in scores]),
        aten.cat([_present_mask(*place).flatten() for place in places]),
    )
    parts = mask.split([each.numel() for each in scores])
    for (module, name), part, each in zip(places, parts, scores, strict=True):
        custom_from_mask(module, name, part.view(each.shape))


def remove(module: Module, name: str) -> Module:
    """Make a parameter's pruning permanent, and drop its mask and hook."""
    key, method = _find(module, name)
    if method is None:
        raise ValueError(f"the parameter {name!r} of {type(module).__name__} is not pruned")
    method.remove(module)
    del module._forward_pre_hooks[key]
    return module


def is_pruned(module: Module) -> bool:
    """Whether the module or any inside it has a pruned parameter."""
    hooks = (hook for each in module.modules() for hook in each._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
