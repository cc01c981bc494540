import subprocess
import sys
from pathlib import Path

import opweave
from tools import generate_stubs

TOOLS = Path(generate_stubs.__file__).parent


def test_the_stub_is_current():
    assert generate_stubs.STUB.read_text() == generate_stubs.stub(), "run `make stubs`"


def test_the_index_is_current():
    subprocess.run([sys.executable, TOOLS / "generate_index.py", "--check"], check=True)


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
