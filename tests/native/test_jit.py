import os
import re
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

from opweave import native
from opweave.kernels.elementwise import map_kernel
from opweave.native import runtime
from opweave.native.fingerprint import fingerprint
from opweave.native.targets import compiling_for

SCRIPT = """
import dataclasses, enum, sys
from opweave import native

class Sign(enum.Enum):
    PLUS = 1

@dataclasses.dataclass(frozen=True)
class Options:
    sign: Sign
    names: frozenset

OFFSET = int(sys.argv[1])

@native.kernel
def shift(options):
    return native.scalar_arg("x", native.i64) * options.sign.value + OFFSET

print(shift(Options(Sign.PLUS, frozenset("abcdef")))(1), native.statistics().compiled)
"""


def test_the_disk_cache_serves_other_processes_and_survives_damage(tmp_path):
    folder = tmp_path / "cache"

    def run(offset):
        command = [sys.executable, "-c", SCRIPT, str(offset)]
        environment = {**os.environ, "OPWEAVE_CACHE_DIR": str(folder)}
        return subprocess.check_output(command, env=environment, text=True).split()

    assert [run(1), run(1), run(5)] == [["2", "2"], ["2", "0"], ["6", "1"]]
    assert folder.stat().st_mode & 0o777 == 0o700
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert run(1) == ["2", "2"]


def test_fingerprints_follow_what_a_function_refers_to():
    def closure(captured, default=0):
        return lambda x, y=default: x + captured.size + y

    def module(size):
        result = types.ModuleType("settings")
        result.size = size
        return result

    variants = [1, 1.0, True, -0.0, 0.0, np.ones(2), np.zeros(2), module(1), module(2), [1], {1: 2}]
    prints = [fingerprint(closure(variant)) for variant in variants]
    assert len({*prints, fingerprint(closure(1, default=1)), None}) == len(variants) + 2
    assert prints == [fingerprint(closure(variant)) for variant in variants]
    assert fingerprint(closure(threading.Lock())) is None


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512", "vfmadd.*zmm"), ("avx2", "vfmadd.*ymm"), ("baseline", "mulps"), ("neon", "fmla")],
)
def test_assembly_for_any_target(name, instruction):
    half, single = np.dtype("f2"), np.dtype("f4")
    assembly = map_kernel.assembly(name, native.math.exp, (half,), single, half)
    assert re.search(instruction, assembly)
    assert not re.search("fmaf|hf2|sf2", assembly)


def test_the_runtime_compiles_for_arm():
    with compiling_for("neon") as arm:
        assembly = native.llvm.translate(runtime.source(), arm.triple, arm.cpu, assembly=True)
    assert b"isb" in assembly


def test_targets_that_cannot_run_are_refused():
    foreign = "avx2" if "neon" in native.host_targets() else "neon"
    for name in (foreign, "sparc"):
        with pytest.raises(ValueError, match=name), native.use_target(name):
            native.current_target()
