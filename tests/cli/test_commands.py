import pytest
from typer.testing import CliRunner

from opweave.cli.commands import app
from opweave.native import current_target
from opweave.version import opweave as opweave_version
from tests.interpreters import environment, python


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"opweave {opweave_version}\n")


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help(arguments):
    result = python("-m", "opweave", *arguments)
    assert result.returncode == 0
    assert "Run a Python program with opweave as torch." in result.stdout


def test_an_unknown_command_is_named():
    result = CliRunner().invoke(app, ["train.py"])
    assert result.exit_code == 2
    assert "train.py" in result.output


def test_info(tmp_path):
    folder = tmp_path / "[bold]cache"
    folder.mkdir()
    (folder / "a.kernel").write_bytes(bytes(300_000))
    result = CliRunner().invoke(
        app, ["info"], env={"OPWEAVE_CACHE_DIR": str(folder), "COLUMNS": "500"}
    )
    for fact in opweave_version, current_target().name, str(folder), "1 (0.3 MB)":
        assert fact in result.output


def test_info_explains_a_bad_setting():
    result = python("-m", "opweave", "info", env=environment() | {"OPWEAVE_TARGET": "z80"})
    assert result.returncode == 1
    assert result.stderr.startswith("opweave info: unknown target 'z80'")
