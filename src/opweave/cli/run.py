"""`opweave run`: become the real interpreter, started with the `torch` alias."""

import os
import sys

from opweave.cli import launchers
from opweave.compat.alias import alias_child_interpreters

# Each of these stops Python from loading the `sitecustomize` that installs the alias.
_ISOLATING_FLAGS = "EIS"


def _split_flags(arguments: list[str]) -> list[str]:
    """Python's own options at the front of a command line, one option to an item."""
    options = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--check-hash-based-pycs":
            options += [argument, next(remaining, "")]
            continue
        if argument == "-" or not argument.startswith("-") or argument.startswith("--"):
            break
        for position, letter in enumerate(argument[1:], start=2):
            if letter in "cm":
                return options
            if letter in "WX":
                options.append(f"-{letter}{argument[position:] or next(remaining, '')}")
                break
            options.append(f"-{letter}")
    return options


def _inherited_flags() -> list[str]:
    """The options in `python OPTIONS -m opweave`. Those in a launcher's `#!` line are its own."""
    launch = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    by_module = launch and (launch[-1] == "opweave" or launch[-1].startswith("-"))
    return _split_flags(launch) if by_module else []


def _take_nproc(arguments: list[str]) -> tuple[int | None, list[str]]:
    """The number after a leading `--nproc`, if there is one, and the other arguments."""
    option, equals, text = arguments[0].partition("=") if arguments else ("", "", "")
    if option != "--nproc":
        return None, arguments
    text, *rest = [text, *arguments[1:]] if equals else arguments[1:] or [""]
    if not (text.isdecimal() and len(text) < 6 and int(text) and rest):
        print("opweave run: --nproc takes a number of ranks, and then a program", file=sys.stderr)
        raise SystemExit(2)
    return int(text), rest


def run_program(arguments: list[str]) -> None:
    """Replace this process with `python ARGUMENTS`, or after `--nproc N` with N of them."""
    count, arguments = _take_nproc(arguments)
    if is_own_rank := len(arguments) == 2 and arguments[0] == launchers.AS_RANK:
        arguments = launchers.decode_arguments(arguments[1])
    inherited = _inherited_flags()
    for flag in [*inherited, *_split_flags(arguments)]:
        if len(flag) == 2 and flag[1] in _ISOLATING_FLAGS:
            print(
                f"opweave run: Python's {flag} option would turn the torch alias off. "
                "Leave it out, or call opweave.as_torch() at the top of the program instead.",
                file=sys.stderr,
            )
            raise SystemExit(2)
    alias_child_interpreters()
    if count is not None:
        from opweave.cli.ranks import start_ranks  # which would have every script load NumPy

        start_ranks(count, [sys.executable, *inherited], arguments)
    if launchers.is_launched():
        from opweave.cli.ranks import become_rank

        become_rank(even_alone=is_own_rank)
    os.execv(sys.executable, [sys.executable, *inherited, *arguments])


def is_run_command(arguments: list[str]) -> bool:
    """Whether these arguments of `opweave` start a program, as opposed to asking for help."""
    return arguments[:1] == ["run"] and arguments[1:2] not in (["--help"], ["-h"])
