"""The help text, and every command that does not start a user's program."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from opweave.cli.check import check
from opweave.cli.export import export
from opweave.cli.link import is_linked, link, unlink
from opweave.cli.run import run_program
from opweave.native import cache, current_target, threads
from opweave.onnx.registry import OPSETS
from opweave.version import __version__ as torch_version
from opweave.version import opweave as opweave_version


def info(options: argparse.Namespace) -> None:
    try:
        target, thread_count = current_target(), threads.get_num_threads()
    except (RuntimeError, ValueError) as error:  # An unknown CPU, or a bad setting.
        sys.exit(f"opweave info: {error}")
    sizes = cache.entry_sizes()
    facts = {
        "Version": f"{opweave_version} (as torch {torch_version})",
        "Linked as torch": "yes" if is_linked() else "no",
        "CPU target": f"{target.name}, {8 * target.vector_bytes}-bit vectors",
        "Threads": thread_count,
        "Kernel cache": cache.folder(),
        "Cached kernels": f"{len(sizes)} ({sum(sizes) / 1e6:.1f} MB)",
    }
    for name, value in facts.items():
        print(f"{name:17}{value}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "opweave", description="Run PyTorch programs on CPUs without PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"opweave {opweave_version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "Run a Python program with opweave as torch."
    run = commands.add_parser("run", help=summary, description=summary)
    run.add_argument("--nproc", metavar="N", help="start N ranks with mpiexec, as torchrun would")
    run.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        help="what you would give to python: SCRIPT, -m MODULE or -c CODE, and more",
    )
    run.set_defaults(command=lambda options: run_program(options.arguments))

    summary = "Make `import torch` give opweave everywhere in this virtual environment."
    linker = commands.add_parser("link", help=summary, description=summary)
    linker.add_argument(
        "--system", action="store_true", help="link a Python that is not a virtual environment"
    )
    linker.set_defaults(command=link)

    summary = "Undo `opweave link`."
    commands.add_parser("unlink", help=summary, description=summary).set_defaults(command=unlink)

    summary = "List the PyTorch names that a project uses and opweave lacks."
    checker = commands.add_parser("check", help=summary, description=summary)
    checker.add_argument(
        "paths", metavar="PATH", type=Path, nargs="+", help="a Python file, notebook or folder"
    )
    checker.set_defaults(command=check)

    summary = "Export a model to ONNX, and check the file in ONNX Runtime."
    exporter = commands.add_parser("export", help=summary, description=summary)
    exporter.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or folder, or MODULE:CALLABLE that returns "
        "(model, args) or (model, args, dynamic_shapes)",
    )
    exporter.add_argument("-o", "--output", default="model.onnx", help="default: %(default)s")
    exporter.add_argument(
        "--opset", type=int, choices=OPSETS, metavar="N", help="from 14 to 23 (default: 20)"
    )
    exporter.add_argument(
        "--external-data", action="store_true", help="put the weights in OUTPUT.data at any size"
    )
    exporter.add_argument(
        "--no-verify", dest="verify", action="store_false", help="don't compare the results"
    )
    exporter.set_defaults(command=export)

    summary = "Show the version, the CPU target, the number of threads and the kernel cache."
    commands.add_parser("info", help=summary, description=summary).set_defaults(command=info)
    return parser


def run_command(arguments: Sequence[str]) -> None:
    options = make_parser().parse_args(arguments or ["--help"])
    options.command(options)
