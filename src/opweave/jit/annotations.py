"""The names that scripted code imports for its annotations."""

from typing import Any, Dict, List, Optional, Tuple, TypeVar  # noqa: UP035

__all__ = ["Any", "BroadcastingList1", "BroadcastingList2", "BroadcastingList3"]
__all__ += ["Dict", "List", "Optional", "Tuple"]

_Item = TypeVar("_Item")
BroadcastingList1 = _Item | list[_Item]
BroadcastingList2 = BroadcastingList3 = BroadcastingList1
