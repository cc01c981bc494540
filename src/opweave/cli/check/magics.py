"""IPython's own syntax as Python, line for line: `%time f()`, `!ls`, `x = !ls` and `f?`."""

from __future__ import annotations

import re
import textwrap
import tokenize
from collections import deque
from contextlib import suppress

# The magics that run Python, with the letters of their options that take a value.
_PYTHON_MAGICS = {"time": "", "timeit": "nrpv", "prun": "lsTD", "debug": "b", "memit": "rti"}
_PYTHON_MAGICS |= {"lprun": "fmDTu", "mprun": "fT"}
_PYTHON_CELLS = {*_PYTHON_MAGICS, "capture"}
_TARGET = r"(?P<target>[\w.,*()\[\] \t]+=\s*)?"
_COMMAND = re.compile(rf"(?P<indent>\s*){_TARGET}(?:%%?(?P<magic>\w+)|!(?!=))(?P<rest>.*)", re.S)
_HELP = re.compile(r"(\s*)(?:\?.*|[%\w.*]+\?+\s*)")


def _statement(magic: str | None, arguments: str) -> str:
    """The Python that a magic runs, without the magic's options."""
    if magic not in _PYTHON_MAGICS:
        return ""
    valued = rf"-[a-zA-Z]*?[{letters}]\s*\S+|" if (letters := _PYTHON_MAGICS[magic]) else ""
    options = rf"^\s*(?:(?:{valued}--[\w-]*|-[a-zA-Z]+)(?:\s+|$))*"
    return re.sub(options, "", arguments)


def _take_statement(lines: deque[str]) -> list[str]:
    """One logical line. Inside brackets or a string, a leading `%` or `!` is no command."""
    taken: list[str] = []

    def read() -> str:
        if not lines:
            return ""
        taken.append(lines.popleft())
        return taken[-1] + "\n"

    with suppress(tokenize.TokenError, SyntaxError):  # which the parser will report
        any(token.type == tokenize.NEWLINE for token in tokenize.generate_tokens(read))
    return taken


def _take_command(lines: deque[str]) -> list[str]:
    text, count = lines.popleft(), 1
    while text.endswith("\\") and lines:
        text, count = f"{text[:-1]} {lines.popleft()}", count + 1
    command = _COMMAND.fullmatch(text)
    assert command is not None
    statement = _statement(command["magic"], command["rest"]) or "..."
    return [command["indent"] + (command["target"] or "") + statement, *[""] * (count - 1)]


def as_python(cell: str) -> str:
    """A cell in another language, such as one under `%%bash`, becomes empty."""
    if (magic := re.match(r"\s*%%(\w+)", cell)) and magic[1] not in _PYTHON_CELLS:
        return ""
    lines, python = deque(re.split(r"\r\n?|\n", textwrap.dedent(cell))), []
    while lines:
        if asked := _HELP.fullmatch(lines[0]):
            lines[0] = f"{asked[1]}..."
        if lines[0].lstrip()[:1] in ("", "#"):
            python.append(lines.popleft())
        else:
            python += (_take_command if _COMMAND.fullmatch(lines[0]) else _take_statement)(lines)
    return "\n".join(python)
