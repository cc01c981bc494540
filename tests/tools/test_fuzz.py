import re
import sys
from pathlib import Path

import pytest

from tests.interpreters import python

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("fuzzer", "count"), [("operators", 300), ("programs", 40), ("checkpoints", 1000)]
)
def test_a_seeded_share_finds_nothing(fuzzer, count):
    result = python("-m", "tools.fuzz", fuzzer, "--cases", count, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    accepted = int(re.fullmatch(rf"{count} cases, (\d+) accepted, 0 faults\n", result.stdout)[1])
    assert count // 10 < accepted < count


SUPERVISED = """
import ctypes, itertools
from tools.fuzz import supervision

class Faulty:
    runs = [bool, lambda: ctypes.string_at(8), lambda: {}[0], lambda: sum(itertools.count()),
            lambda: bytearray(1 << 30), lambda: True]

    def case(self, number):
        return supervision.Case(self.runs[number], str)

supervision.CPU_SECONDS, progress = 0.2, supervision.new_progress()
for fault in supervision.faults_in(Faulty(), range(6), progress):
    print(fault.number, fault.symptom.partition(":")[0])
print(progress.accepted)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
def test_each_kind_of_fault_is_reported_and_the_run_goes_on():
    lines = python("-c", SUPERVISED, cwd=ROOT).stdout.splitlines()
    assert lines == ["1 crash", "2 KeyError", "3 hang", "4 MemoryError", "1"]
