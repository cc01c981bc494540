"""Loads shared libraries, and defines the operators that they register."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

from opweave.core.dispatch.namespaces import dl_open_guard, ops
from opweave.core.keys import Key
from opweave.library import elf
from opweave.library.c_kernels import ABI_VERSION, AddOperator, Api, CKernel
from opweave.library.custom import default_fake
from opweave.library.libraries import Library, find_overload
from opweave.library.ports import load_port
from opweave.native.locks import awaited_lock
from opweave.schema import FunctionSchema

_LIBTORCH = r"lib(torch(_cpu|_cuda|_python)?|c10(_cuda)?)\.so|_ZNK?(3c10|2at|5torch)\d|aoti_torch_"
# By the address of the entry point, which a library also shows for those that it depends on.
_registered: dict[int | None, list[Library]] = {}
_lock = awaited_lock()


def include_dir() -> str:
    """The folder of `opweave.h`, for a C compiler's `-I`."""
    return str(Path(__file__).parents[1] / "include")


def _define(text: bytes | None, address: int | None, libraries: list[Library]) -> None:
    schema = FunctionSchema.parse((text or b"").decode())
    if schema.namespace is None or address is None:
        raise ValueError(f"{schema} needs both a namespace and a kernel")
    libraries.append(library := Library(schema.namespace, "FRAGMENT"))
    library.define(str(schema))
    op = find_overload(f"{schema.namespace}::{schema.name}")
    has_tensors = any(str(each.type) == "Tensor" for each in op._schema.arguments)
    for key in [Key.CPU] if has_tensors else [Key.CPU, Key.Undefined]:
        op.register(key, CKernel(op, address))
    op.register(Key.Meta, default_fake(op))


def _register(path: str, handle: ctypes.CDLL) -> list[Library]:
    version = handle.opweave_abi_version() if hasattr(handle, "opweave_abi_version") else None
    if version != ABI_VERSION:
        raise OSError(
            f"{path} was built for version {version} of opweave.h, and this is version "
            f"{ABI_VERSION}: rebuild it"
        )
    offered: list[tuple[bytes | None, int | None]] = []
    handle.opweave_register.restype = None
    handle.opweave_register(ctypes.byref(Api(AddOperator(lambda *pair: offered.append(pair)))))
    libraries: list[Library] = []
    try:
        for text, address in offered:
            _define(text, address, libraries)
    except (ValueError, RuntimeError) as error:
        for library in libraries:
            library._destroy()
        raise OSError(f"could not register the operators of {path}: {error}") from error
    return libraries


def load_library(path: str | os.PathLike[str]) -> None:
    """Load a shared library. If it was written against `opweave.h`, its operators join `ops`.

    Loading runs the library's code, so load only what you trust.
    """
    resolved = os.path.realpath(path)
    if not os.path.isfile(resolved):
        raise FileNotFoundError(f"could not load the library {resolved}: there is no such file")
    if load_port(resolved):
        ops.loaded_libraries.add(resolved)
        return
    if needed := next((x for x in elf.requirements(resolved) if re.match(_LIBTORCH, x)), None):
        raise OSError(
            f"{resolved} was built for libtorch (it needs {needed}), which opweave does not have: "
            f"port its kernels to opweave.h, in {include_dir()}"
        )
    with _lock:
        with dl_open_guard():
            handle = ctypes.CDLL(resolved)
        if hasattr(handle, "opweave_register"):
            entry = ctypes.cast(handle.opweave_register, ctypes.c_void_p).value
            if entry not in _registered:
                _registered[entry] = _register(resolved, handle)
        ops.loaded_libraries.add(resolved)
