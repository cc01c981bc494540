"""Jobs of two real ranks."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import opweave
from opweave import distributed
from tests.interpreters import environment, python

pytestmark = pytest.mark.skipif(not distributed.is_available(), reason="needs the extra")
CHECKS = Path(__file__).with_name("rank_checks.py")
FAILING = """
import os, sys, time
if os.environ["RANK"] == "1":
    {before}
import torch, torch.distributed as dist
dist.init_process_group()
if dist.get_rank() == 1:
    {after}
dist.barrier()
print("went on")
"""


def job(*arguments):
    return python("-m", "opweave", "run", "--nproc", 2, *arguments)


def test_collectives_groups_and_training():
    done = job(CHECKS)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == re.findall(r"^def (check_\w+)", CHECKS.read_text(), re.M)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("pass", "os.kill(os.getpid(), 9)", "rank 1 .*signal 9"),
        ("pass", "raise KeyError('lost')", "KeyError: 'lost'"),
        ("pass", "sys.exit()", "barrier can't finish: rank 1 has exited"),
        ("pass", "dist.all_reduce(torch.ones(2))", "the ranks disagree"),
        ("sys.exit(3)", "pass", "(status|code:) +3"),
    ],
)
def test_a_lost_or_stray_rank_ends_the_job(before, after, message):
    done = job("-c", FAILING.format(before=before, after=after))
    assert done.returncode != 0
    assert re.search(message, done.stderr, re.S) and "went on" not in done.stdout


def test_arguments_reach_every_rank_as_they_are():
    arguments = [":", "-n", "", "two words", "$HOME", "é\n"]
    done = job("-c", "import os, sys; os.write(1, b'%a\\n' % sys.argv[1:])", *arguments)
    assert (done.returncode, done.stdout) == (0, f"{arguments!a}\n" * 2)


def test_the_manuals_example_under_a_launcher_of_the_users(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1])
    launcher = [Path(sysconfig.get_path("scripts"), "mpiexec"), "-n", "2"]
    command = [*launcher, sys.executable, "-m", "opweave", "run", "train.py"]
    subprocess.run(command, cwd=tmp_path, env=environment(), timeout=120, check=True)
    weight = opweave.load(tmp_path / "model.pt")["weight"]
    assert weight[0].tolist() == pytest.approx([1] * 4, abs=0.05)
