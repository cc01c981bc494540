import shutil
import signal
import zipapp

import pytest

from tests.interpreters import SOURCE_FOLDER, python, write_files

REPORT = """
import sys
main = sys.modules["__main__"]
print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions, sys.orig_argv[1:])
print(sorted(vars(main)), getattr(main, "__file__", None), sys._getframe().f_back is None)
print({"typer", "rich", "numpy", "opweave"} & set(sys.modules))
raise ValueError("from the program")
"""


def opweave_run(*arguments, **options):
    return python("-m", "opweave", "run", *arguments, **options)


def outcome(result):
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["app/__main__.py", "--help", "-I", "two words"],
        ["-m", "app", "-S"],
        ["-c", REPORT, "--version"],
        ["-", "x"],
        ["app"],
        ["app.pyz"],
        ["-uO", "-X", "utf8", "-Wignore::ImportWarning", "app"],
        ["missing.py"],
        ["-c", "raise SystemExit(7)"],
    ],
)
def test_behaves_as_python_does(arguments, tmp_path):
    write_files(tmp_path, {"app/__main__.py": REPORT})
    zipapp.create_archive(tmp_path / "app")
    options = {"cwd": tmp_path, "input": REPORT}
    assert outcome(opweave_run(*arguments, **options)) == outcome(python(*arguments, **options))


def test_an_interrupt_ends_the_process_by_its_signal():
    code = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); s.raise_signal(s.SIGINT)"
    assert opweave_run("-c", code).returncode == -signal.SIGINT


def test_options_before_the_module_are_kept():
    code = "import sys; print(sys.flags.optimize, sys._xoptions)"
    assert python("-X", "utf8", "-Omopweave", "run", "-c", code).stdout == "1 {'utf8': True}\n"


def test_spawned_workers_unpickle_classes_of_the_script(tmp_path):
    script = """
        import multiprocessing, torch
        class Job:
            def __call__(self):
                return torch.__name__
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(Job()))
    """
    write_files(tmp_path, {"script.py": script})
    assert outcome(opweave_run("script.py", cwd=tmp_path)) == (0, "opweave\n", "")


def test_runs_a_module_by_its_torch_name():
    assert outcome(opweave_run("-m", "torch.overrides")) == (0, "", "")


@pytest.mark.parametrize("flags", ["-I", "-uE", "-S"])
def test_options_that_would_lose_the_alias_are_refused(flags):
    result = opweave_run(flags, "-c", "print('ran')")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"-{flags[-1]} option" in result.stderr


@pytest.mark.parametrize(
    ("launch", "printed"),
    [(["-m", "opweave"], "ran\n"), (["bin/opweave"], "ran\n"), (["-m", "other"], "slow part\n")],
)
def test_handover_comes_before_the_rest_of_the_package(launch, printed, tmp_path):
    shutil.copytree(SOURCE_FOLDER / "opweave", tmp_path / "opweave")
    files = {
        "opweave/__init__.py": "from opweave import _handover\nprint('slow part', flush=True)",
        "bin/opweave": "from opweave.cli import main\nmain()",
        "other.py": "import opweave",
    }
    write_files(tmp_path, files)
    result = python(*launch, "run", "-c", "print('ran')", path=[tmp_path], cwd=tmp_path)
    assert outcome(result) == (0, printed, "")
