"""`__version__`: a string that compares as a version."""

import operator
import re
from collections.abc import Callable
from math import inf
from typing import Any

from opweave.version import __version__ as _text

__all__ = ["TorchVersion", "__version__"]

_STAGES = {"a": 0, "alpha": 0, "b": 1, "beta": 1, "c": 2, "rc": 2, "pre": 2, "preview": 2}
_PEP_440 = (
    r"v?(?:(\d+)!)?(\d+(?:\.\d+)*)"
    rf"(?:[-_.]?({'|'.join(_STAGES)})[-_.]?(\d*))?"
    r"(?:(?:-(?=\d)|[-_.]?(?:post|rev|r)[-_.]?)(\d*))?"
    r"(?:[-_.]?dev[-_.]?(\d*))?"
    r"(?:\+([a-z\d]+(?:[-_.][a-z\d]+)*))?"
)


def _ordering(text: str) -> tuple[Any, ...] | None:
    """A key that sorts versions as PEP 440 does, or None if `text` is not a version."""
    match = re.fullmatch(_PEP_440, text.strip().lower(), re.ASCII)
    if match is None:
        return None
    epoch, release, stage, stage_number, post, dev, local = match.groups()
    numbers = [int(number) for number in release.split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    before_every_stage = dev is not None and post is None
    labels = re.split("[-_.]", local) if local else []
    return (
        int(epoch or 0),
        numbers,
        _STAGES.get(stage, -inf if before_every_stage else inf),
        int(stage_number or 0),
        -1 if post is None else int(post or 0),
        inf if dev is None else int(dev or 0),
        [(1, int(label)) if label.isdigit() else (0, label) for label in labels],
    )


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def method(self: str, other: Any) -> bool:
        if isinstance(other, tuple | list):
            other = ".".join(map(str, other))
        elif not isinstance(other, str) and not hasattr(other, "base_version"):
            return NotImplemented
        mine, theirs = _ordering(self), _ordering(str(other))
        if mine is None or theirs is None:
            return compare(str(self), str(other))
        return compare(mine, theirs)

    return method


class TorchVersion(str):
    """A version string that compares with strings, tuples and `packaging`'s versions by number.

    `TorchVersion("2.13.0") >= "2.8"` is true. Text that is not a version compares as text.
    """

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


__version__ = TorchVersion(_text)
