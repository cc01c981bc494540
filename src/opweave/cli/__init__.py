"""The `opweave` command."""

import sys

from opweave.cli.run import is_run_command, run_program


def main() -> None:
    arguments = sys.argv[1:]
    if is_run_command(arguments):
        run_program(arguments[1:])
    else:
        from opweave.cli.commands import run_command  # It would delay every user's script.

        run_command(arguments)
