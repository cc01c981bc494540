"""For importing libraries that define TorchScript's symbolic functions, which never run here."""

from collections.abc import Callable
from typing import Any


def parse_args(*arg_descriptors: str) -> Callable[[Any], Any]:
    return lambda function: function
