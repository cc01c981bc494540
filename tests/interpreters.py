"""Run fresh interpreters, since the alias changes a process for good."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import opweave

SOURCE_FOLDER = Path(opweave.__file__).parent.parent


def environment(*folders):
    variables = {name: value for name, value in os.environ.items() if name != "OPWEAVE_ALIAS"}
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, SOURCE_FOLDER]))}


def python(*arguments, path=(), **options):
    command = [sys.executable, *map(str, arguments)]
    options.setdefault("env", environment(*path))
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def run_script(source, *arguments):
    """What the script printed. It must succeed."""
    done = python("-c", dedent(source), *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
