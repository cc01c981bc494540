import importlib
import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import opweave

TOOLS = Path(__file__).parents[1] / "tools"


@pytest.mark.parametrize("tool", ["generate_index.py", "generate_stubs.py"])
def test_generated_files_are_current(tool):
    subprocess.run([sys.executable, TOOLS / tool, "--check"], check=True)


def test_every_listed_name_loads_in_a_fresh_process():
    source = """
import opweave
for owner in (opweave.Tensor, opweave):
    for name in sorted(dir(owner), reverse=True):
        getattr(owner, name)
"""
    subprocess.run([sys.executable, "-c", source], check=True)


def test_a_first_addition_loads_nothing_heavy_and_changes_nothing_else():
    source = """
import sys, numpy
before = numpy.geterr()
import opweave
assert (opweave.ones(2) / opweave.zeros(2)).tolist() == [float("inf")] * 2
assert numpy.geterr() == before
heavy = {"llvmlite", "scipy", "rich", "typer", "torch", "numpy.random", "opweave.nn"}
print(*heavy & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == ""


def test_unknown_names_are_absent():
    assert not any(hasattr(opweave, name) for name in ("auto", "_absent", "a.b", "__wrapped__"))
    assert opweave.__version__.endswith(f"+opweave.{opweave.__opweave__}")


@pytest.mark.parametrize("path", ["", ".nn.functional", ".linalg", ".fft", ".special", ".nn.init"])
def test_functions_can_be_pickled_and_saved(path):
    module = importlib.import_module(f"opweave{path}")
    values = [getattr(module, name) for name in dir(module) if not name.startswith("_")]
    functions = list(filter(inspect.isfunction, values))
    assert pickle.loads(pickle.dumps(functions)) == functions
    opweave.save(functions, file := io.BytesIO())
    file.seek(0)
    assert opweave.load(file, weights_only=False) == functions
