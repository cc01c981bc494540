"""The names that scripted code imports for its annotations."""

from typing import Dict, List, Optional, Tuple  # noqa: UP035

__all__ = ["Dict", "List", "Optional", "Tuple"]
