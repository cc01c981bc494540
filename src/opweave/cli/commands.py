"""The help text, and every command that does not start a user's program."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from opweave.cli.run import run_program
from opweave.native import cache, current_target, threads
from opweave.version import __version__ as torch_version
from opweave.version import opweave as opweave_version

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"opweave {opweave_version}")
        raise typer.Exit


@app.callback()
def opweave(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run PyTorch programs on CPUs without PyTorch."""


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="What you would give to python: SCRIPT, -m MODULE or -c CODE, and more."
        ),
    ] = None,
) -> None:
    """Run a Python program with opweave as torch."""
    run_program(arguments or [])


@app.command()
def info() -> None:
    """Show the version, the CPU target, the number of threads and the kernel cache."""
    try:
        target, thread_count = current_target(), threads.get_num_threads()
    except (RuntimeError, ValueError) as error:  # An unknown CPU, or a bad setting.
        typer.echo(f"opweave info: {error}", err=True)
        raise typer.Exit(1) from None
    sizes = cache.entry_sizes()
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Version", f"{opweave_version} (as torch {torch_version})")
    table.add_row("CPU target", f"{target.name}, {8 * target.vector_bytes}-bit vectors")
    table.add_row("Threads", str(thread_count))
    table.add_row("Kernel cache", cache.folder())
    table.add_row("Cached kernels", f"{len(sizes)} ({sum(sizes) / 1e6:.1f} MB)")
    Console(markup=False, emoji=False).print(table)
