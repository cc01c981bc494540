import pytest

from opweave.cli.commands import run_command
from opweave.native import current_target
from opweave.version import opweave as opweave_version
from tests.interpreters import environment, python


def test_version():
    result = python("-m", "opweave", "--version")
    assert (result.returncode, result.stdout) == (0, f"opweave {opweave_version}\n")


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help(arguments):
    result = python("-m", "opweave", *arguments)
    assert result.returncode == 0
    assert "Run a Python program with opweave as torch." in result.stdout


def test_an_unknown_command_is_named():
    result = python("-m", "opweave", "train.py")
    assert result.returncode == 2
    assert "train.py" in result.stderr


def test_info(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "[bold]cache"
    folder.mkdir()
    (folder / f"{'a' * 64}.kernel").write_bytes(bytes(300_000))
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(folder))
    run_command(["info"])
    output = capsys.readouterr().out
    for fact in opweave_version, current_target().name, str(folder), "1 (0.3 MB)":
        assert fact in output


def test_info_explains_a_bad_setting():
    result = python("-m", "opweave", "info", env=environment() | {"OPWEAVE_TARGET": "z80"})
    assert result.returncode == 1
    assert result.stderr.startswith("opweave info: unknown target 'z80'")
