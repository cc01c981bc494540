"""Write docs/coverage.md: which of PyTorch's public names opweave has.

The names come from a Python that has PyTorch, which runs this same file with `--list`.
"""

from __future__ import annotations

import argparse
import importlib
import json
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"
NAMESPACES = """
    torch Tensor nn nn.functional nn.init nn.utils nn.utils.rnn nn.utils.parametrize
    nn.utils.parametrizations nn.utils.prune nn.attention linalg fft special signal.windows optim
    optim.lr_scheduler optim.swa_utils utils.data utils.checkpoint autograd autograd.functional
    autograd.forward_ad autograd.graph func amp random serialization distributions library
    overrides testing fx export compiler onnx jit distributed sparse nested masked profiler
""".split()  # noqa: SIM905

INTRODUCTION = """\
# Coverage of PyTorch's names

opweave has {have:,} of the {total:,} public names in these namespaces of PyTorch {version}.
`make coverage` writes this page.

A name is public if its module's `__all__` lists it. Where there is no `__all__`, it is public if
PyTorch defines it and it has no leading underscore. Submodules are not counted. A name that exists
only so that libraries can import it, and raises when called, counts as missing.

This page checks names only. An argument that opweave cannot honour raises an error, and
[parity.md](parity.md) compares results.
"""


def find(package: str, namespace: str) -> Any:
    if namespace == "Tensor":
        return importlib.import_module(package).Tensor
    return importlib.import_module(package if namespace == "torch" else f"{package}.{namespace}")


def public_names(holder: Any) -> list[str]:
    declared = getattr(holder, "__all__", None)

    def is_public(name: str) -> bool:
        value = getattr(holder, name, None)
        if name.startswith("_") or isinstance(value, ModuleType):
            return False
        if declared or isinstance(holder, type):
            return True
        if name == "Tensor":  # Imported for annotations.
            return False
        return callable(value) and str(getattr(value, "__module__", "")).startswith("torch")

    return sorted(filter(is_public, set(declared or dir(holder))), key=lambda n: (n.lower(), n))


def supported(namespace: str, names: list[str]) -> list[str]:
    from opweave.core.unsupported import is_unsupported

    try:
        holder = find("opweave", namespace)
    except ModuleNotFoundError:
        return []
    return [n for n in names if hasattr(holder, n) and not is_unsupported(getattr(holder, n))]


def _paragraph(label: str, names: list[str]) -> list[str]:
    if not names:
        return []
    return [textwrap.fill(f"**{label}:** `{' '.join(names)}`", 100, break_long_words=False), ""]


def page(version: str, public: dict[str, list[str]]) -> str:
    present = {namespace: supported(namespace, names) for namespace, names in public.items()}
    have, total = (sum(map(len, names.values())) for names in (present, public))
    table = ["| Namespace | Supported | Missing |", "|---|--:|--:|"]
    sections = []
    for namespace, names in public.items():
        missing = [name for name in names if name not in present[namespace]]
        link = f"[`{namespace}`](#{namespace.replace('.', '').lower()})"
        table.append(f"| {link} | {len(present[namespace])} | {len(missing)} |")
        sections += [f"## {namespace}", ""]
        sections += _paragraph("Missing", missing) + _paragraph("Supported", present[namespace])
    introduction = INTRODUCTION.format(have=have, total=total, version=version)
    return "\n".join([introduction, *table, "", *sections])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--peer", help="a Python that has PyTorch")
    task.add_argument("--list", action="store_true", help="print PyTorch's public names")
    options = parser.parse_args()
    if options.list:
        version = find("torch", "torch").__version__.partition("+")[0]
        json.dump([version, {n: public_names(find("torch", n)) for n in NAMESPACES}], sys.stdout)
    else:
        listing = subprocess.check_output([options.peer, "-Wignore", __file__, "--list"])
        PAGE.write_text(page(*json.loads(listing)))


if __name__ == "__main__":
    main()
