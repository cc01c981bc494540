"""Installs the `torch` alias as an interpreter starts, when this folder is on PYTHONPATH.

Every Python that a program starts inherits the path, so this file suits any Python 3, and it acts
only in the environment that `OPWEAVE_ALIAS` names.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _install_alias() -> None:
    from importlib.machinery import SourceFileLoader

    finder = type(sys)("_opweave_finder")
    finder.__file__ = os.path.join(os.path.dirname(_FOLDER), "finder.py")
    SourceFileLoader(finder.__name__, finder.__file__).exec_module(finder)
    finder.install()


def _run_hidden_sitecustomize() -> None:
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    _environment = [str(sys.hexversion), os.path.realpath(sys.prefix)]
    if os.environ.get("OPWEAVE_ALIAS", "").split(":", 1) == _environment:
        _install_alias()
    _run_hidden_sitecustomize()
