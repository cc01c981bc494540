"""The older names of what `hub` offers."""

from opweave.hub import load_state_dict_from_url as load_url
from opweave.hub import tqdm

__all__ = ["load_url", "tqdm"]
