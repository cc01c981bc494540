"""The only module that talks to LLVM: IR text to object code, object code to addresses."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

from opweave._interrupts import uninterrupted
from opweave.native.locks import awaited_lock

# Held while compiling or loading. A fork waits for it, so that no child inherits LLVM mid-call.
lock = awaited_lock()

_library_numbers = itertools.count()

Kept = TypeVar("Kept")


def keep_forever(item: Kept) -> Kept:
    """Never free `item`, not even at exit, when native threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    return item


@cache
def _binding() -> Any:
    with lock, uninterrupted():
        import llvmlite.binding

        llvmlite.binding.initialize_all_targets()
        llvmlite.binding.initialize_all_asmprinters()
        return llvmlite.binding


def version() -> tuple[int, ...]:
    return tuple(_binding().llvm_version_info)


@cache
def host_triple() -> str:
    with lock:
        return str(_binding().get_process_triple())


@cache
def host_features() -> frozenset[str]:
    with lock:
        return frozenset(name for name, on in _binding().get_host_cpu_features().items() if on)


@cache
def _machine(triple: str, cpu: str) -> Any:
    target = _binding().Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, opt=2, reloc="pic", codemodel="small")


def translate(source: str, triple: str, cpu: str, *, assembly: bool = False) -> bytes:
    """Optimise the IR in `source` and return object code, or assembly text."""
    with lock:
        binding, machine = _binding(), _machine(triple, cpu)
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{triple}"\n'
        with (
            binding.create_context() as context,
            binding.parse_assembly(header + source, context) as module,
        ):
            module.verify()
            # Kernels arrive vectorised and unrolled, so the costly passes have nothing to add.
            options = binding.create_pipeline_tuning_options(1)
            options.loop_unrolling = options.loop_vectorization = False
            options.loop_interleaving = options.slp_vectorization = False
            # Closed here, since a finalizer would enter LLVM after the lock is released.
            with (
                options,
                binding.create_pass_builder(machine, options) as builder,
                builder.getModulePassManager() as passes,
            ):
                passes.run(module, builder)
            code = (
                machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)
            )
            return bytes(code)


@cache
def _linker() -> Any:
    return keep_forever(_binding().create_lljit_compiler(use_jit_link=True))


def _check_executable_memory() -> None:
    """Do to a page what the linker will. Where that is forbidden, LLVM would abort the process."""
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        if protect(start, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC):
            raise RuntimeError(
                "opweave compiles its kernels as it runs, but this process may not make memory "
                f"executable ({os.strerror(ctypes.get_errno())}). Lift the policy that forbids "
                "it, such as systemd's MemoryDenyWriteExecute or SELinux's deny_execmem"
            )


def load(code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> dict[str, int]:
    """Link object code into the process for good, and return the addresses of `exports`."""
    _check_executable_memory()
    with lock:
        builder = _binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, location in imports.items():
            builder.import_symbol(name, location)
        names = list(exports)
        for name in names:
            builder.export_symbol(name)
        library = builder.link(_linker(), f"opweave{next(_library_numbers)}")
        keep_forever(library)  # freeing it would unmap the code
        return {name: library[name] for name in names}
