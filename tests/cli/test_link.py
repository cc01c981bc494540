import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

import opweave
from tests.interpreters import SOURCE_FOLDER, environment, write_files

REQUIRED = ("numpy", "llvmlite", "ml_dtypes", "platformdirs")


class BareEnvironment:
    """A virtual environment with opweave and what it requires, and no extra."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.site = folder, next(folder.glob("lib/*/site-packages"))
        for name in REQUIRED:
            for installed in Path(sysconfig.get_path("purelib")).glob(f"{name}*"):
                (self.site / installed.name).symlink_to(installed)
        (self.site / "opweave").symlink_to(SOURCE_FOLDER / "opweave")

    def python(self, *arguments):
        variables = environment()
        del variables["PYTHONPATH"]
        command = [self.folder / "bin/python", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, env=variables, cwd=self.folder, timeout=120
        )

    def opweave(self, *arguments):
        return self.python("-m", "opweave", *arguments)

    def files(self):
        return sorted(self.folder.rglob("*"))


@pytest.fixture
def bare(tmp_path):
    return BareEnvironment(tmp_path / "an environment")


def test_link_and_unlink(bare):
    before = bare.files()
    assert [bare.opweave("link").returncode for _ in range(2)] == [0, 0]
    source = """
import sys
from importlib import metadata
assert "opweave" not in sys.modules
version = metadata.version("torch")
import torch.nn.functional as F, torch._C, torchgen.model, opweave.nn
assert torch is opweave and F is opweave.nn.functional
print(version, [each.name for each in metadata.distributions()].count("torch"))
"""
    result = bare.python("-I", "-c", source)
    assert result.stdout.split() == [opweave.__version__, "1"], result.stderr
    assert "_BatchNorm" in (bare.site / "torch/nn/modules/batchnorm.py").read_text()
    constraints = next(bare.site.glob("torch-*/constraints.txt"))
    assert constraints.as_uri() in (bare.folder / "pip.conf").read_text()
    assert bare.opweave("unlink").returncode == 0
    assert bare.files() == before


def test_settings_of_the_user_survive(bare):
    settings = bare.folder / "pip.conf"
    bare.opweave("link")
    settings.write_text(settings.read_text() + "[global]\ntimeout = 5\n")
    bare.opweave("unlink")
    assert "timeout = 5" in (text := settings.read_text())
    assert "torch" not in text
    assert "-c " in bare.opweave("link").stdout
    assert settings.read_text() == text


@pytest.mark.parametrize("file", ["torch/__init__.py", "torch-2.9.0.dist-info/METADATA"])
def test_pytorch_is_left_alone(bare, file):
    write_files(bare.site, {file: "Name: torch\nVersion: 2.9.0\n"})
    before = bare.files()
    result = bare.opweave("link")
    assert result.returncode == 1
    assert "PyTorch is installed" in result.stderr
    assert "is not linked" in bare.opweave("unlink").stdout
    assert bare.files() == before


def test_commands_need_no_extra(bare):
    assert bare.opweave("--version").returncode == 0
    assert "Linked as torch  no" in bare.opweave("info").stdout
    result = bare.opweave("export", "a:b")
    assert result.returncode == 1
    assert "pip install onnx" in result.stderr
