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
    assert bare.opweave("unlink").returncode == 0
    assert bare.files() == before


def test_pip_keeps_the_link_and_the_users_settings(bare):
    (bare.site / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
    (bare.site / "other.py").touch()  # or pip would remove a folder that has only links left
    install = ("-m", "pip", "install", "--no-index", "--dry-run")
    bare.opweave("link")
    (settings := bare.folder / "pip.conf").write_text(text := "[global]\ntimeout = 5\n")
    assert f"=={opweave.__version__}" in bare.python(*install, "torch==9").stdout
    assert bare.python("-c", "import sys; print(*sys.argv)", "install").stdout == "-c install\n"
    assert bare.python("-m", "pip", "uninstall", "--yes", "torch").returncode == 0
    assert settings.read_text() == text and not [*bare.site.glob("*torch*")]
    assert bare.python(*install, "numpy").returncode == 0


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
