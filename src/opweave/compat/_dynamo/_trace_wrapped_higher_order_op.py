"""What transformers enters while it builds attention masks with `vmap`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import TorchFunctionMode
from opweave.core.tensor import Tensor


class TransformGetItemToIndex(TorchFunctionMode):
    """Inside, indexing by tensors alone never reads them as numbers, so they may be batched."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__getitem__:
            source, key = args
            items = key if isinstance(key, tuple) else (key,)
            if items and all(isinstance(item, Tensor) for item in items):
                return aten.index(source, list(items))
        return func(*args, **kwargs or {})
