"""Starts `opweave run`'s program before the rest of the package is imported.

Python imports a package before its command line, and `opweave run` then replaces the process, so
NumPy and everything else would load twice. Importing this module first avoids that. In any other
process it does nothing.
"""

import os
import sys


def _is_opweave_command() -> bool:
    if len(sys.orig_argv) <= len(sys.argv):
        return False
    program = sys.orig_argv[-len(sys.argv)]
    if program.startswith("-"):  # as in `python -umopweave`
        return program.partition("m")[2] == "opweave"
    return os.path.basename(program) == "opweave"


if sys.argv[1:2] == ["run"] and _is_opweave_command():
    from opweave.cli.run import is_run_command, run_program

    if is_run_command(sys.argv[1:]):
        run_program(sys.argv[2:])
