"""Has `pip install` keep the link. The link holds a copy, which runs without opweave."""

import os
import re
import sys

# Those that may have the word "install" among their arguments.
_COMMANDS = (
    "install",
    "uninstall",
    "download",
    "wheel",
    "show",
    "help",
    "config",
    "index",
    "cache",
)


def _is_pip() -> bool:
    # While Python starts, `-m` stands for the module, which comes just before the arguments.
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else sys.argv[0]
    return bool(re.fullmatch(r"(-\w*m)?pip[\d.]*", os.path.basename(program)))


def constrain_pip(neighbour: str, name: str) -> None:
    """If this is `pip install`, add the constraints in the file `name` beside `neighbour`."""
    commands = [each for each in sys.argv if each in _COMMANDS]
    if _is_pip() and commands[:1] == ["install"]:
        path = os.path.join(os.path.dirname(neighbour), name)
        sys.argv.insert(sys.argv.index("install") + 1, f"--constraint={path}")
