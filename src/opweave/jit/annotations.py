"""The names that scripted code imports for its annotations."""

from typing import Any, Dict, List, Optional, Tuple, TypeAlias, TypeVar  # noqa: UP035

__all__ = ["Any", "BroadcastingList1", "BroadcastingList2", "BroadcastingList3"]
__all__ += ["Dict", "List", "Optional", "Tuple"]

_Item = TypeVar("_Item")
BroadcastingList1: TypeAlias = _Item | list[_Item]
BroadcastingList2: TypeAlias = BroadcastingList1[_Item]
BroadcastingList3: TypeAlias = BroadcastingList1[_Item]
