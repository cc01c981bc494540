import sys
import venv
from textwrap import dedent

import pytest

from opweave.version import __version__
from tests.interpreters import python, write_files

ALIAS = "import sys, opweave\nfrom opweave.compat.alias import as_torch\nas_torch()\n"


@pytest.fixture
def run(tmp_path):
    """Runs a script beside an installed PyTorch, and returns the words that it prints."""
    write_files(
        tmp_path / "site",
        {
            "torch/__init__.py": "",
            "torch/only_in_pytorch.py": "",
            "torch-1.0.dist-info/METADATA": "Name: torch\nVersion: 1.0\n",
        },
    )

    def run(code, prelude=ALIAS):
        write_files(tmp_path, {"main.py": prelude + dedent(code)})
        result = python("main.py", path=[tmp_path / "site"], cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.split()

    return run


def test_each_name_is_the_very_module(run, tmp_path):
    write_files(
        tmp_path / "extra",
        {
            "late/__init__.py": "from opweave.late.norm import norm\nprint('loaded')",
            "late/norm.py": "def norm(): ...",
            "late/leaf.py": "",
        },
    )
    printed = run("""
        import importlib.util, pickle
        opweave.__path__.append("extra")
        as_torch()
        assert importlib.util.find_spec("torch.late").origin.endswith("__init__.py")
        import torch.late.norm, torch.late.leaf, opweave.late.leaf
        assert torch is opweave and callable(torch.late.norm)
        assert sys.modules["torch.late.leaf"] is sys.modules["opweave.late.leaf"]
        assert pickle.loads(b"ctorch.late.norm\\nnorm\\n.") is opweave.late.norm
        print(torch.__spec__.name, torch.late.__name__, torch.late.leaf.__spec__.name)
    """)
    assert printed == ["loaded", "opweave", "opweave.late", "opweave.late.leaf"]


def test_modules_that_opweave_imports_appear_under_torch_names(run):
    assert run("""
        import opweave.utils._pytree
        print(sys.modules["torch.utils._pytree"].__name__, sys.modules["torch.compat"].__name__)
    """) == ["opweave.utils._pytree", "opweave.compat"]


def test_private_names_come_from_compat(run, tmp_path):
    names = ["_first/__init__.py", "_first/inner.py", "_second.py", "_third.py"]
    write_files(tmp_path / "extra", dict.fromkeys([*names, "torchgen/__init__.py"], ""))
    printed = run("""
        opweave.compat.__path__.append("extra")
        import torch._first.inner, torchgen, opweave.compat._third, torch._third
        from torch import _second
        for module in torch._first.inner, _second, torch._third, torchgen:
            print(module.__spec__.name.removeprefix("opweave.compat."))
    """)
    assert printed == ["_first.inner", "_second", "_third", "torchgen"]


def test_missing_modules_keep_their_torch_names(run):
    names = ["torch.only_in_pytorch", "torch._absent", "torch.utils.absent"]
    printed = run(f"""
        import importlib.util
        for name in {names}:
            assert importlib.util.find_spec(name) is None
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                print(error.name)
    """)
    assert printed == names


def test_metadata(run):
    assert run("""
        from importlib import metadata
        print(metadata.version("torch"), metadata.packages_distributions()["torch"][0])
        print(*[found.version for found in metadata.distributions(path=["site"])])
    """) == [__version__, "torch", "1.0"]


def test_importing_opweave_changes_nothing_and_imported_pytorch_is_refused(run):
    code = """
        import os, opweave, torch
        from opweave.compat.alias import as_torch
        try:
            as_torch()
        except RuntimeError as error:
            print(torch.__name__, "already imported" in str(error), "OPWEAVE_ALIAS" in os.environ)
    """
    assert run(code, prelude="") == ["torch", "True", "False"]


def test_children_get_the_alias_and_pay_only_if_they_use_it(run, tmp_path):
    write_files(tmp_path, {"site/sitecustomize.py": "mark = 'chained'"})
    child = """
        import importlib.metadata, importlib.util, sitecustomize, sys
        assert importlib.util.find_spec("torch") is not None
        print(sitecustomize.mark, importlib.metadata.version("torch"))
        print("opweave" in sys.modules or "numpy" in sys.modules)
        import torch
        print(torch.__spec__.name)
    """
    printed = run(f"import subprocess; subprocess.run([sys.executable, '-c', {dedent(child)!r}])")
    assert printed == ["chained", __version__, "False", "opweave"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_multiprocessing(run, method):
    code = f"""
        import multiprocessing
        def name():
            import torch
            return torch.__name__
        if __name__ == "__main__":
            from opweave.compat.alias import as_torch
            as_torch()
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(name))
    """
    assert run(code, prelude="") == ["opweave"]


def test_another_environment_keeps_its_own_torch(run, tmp_path):
    venv.create(tmp_path / "other", symlinks=sys.platform != "win32")
    child = "import importlib.metadata as m, torch; print(torch.__name__, m.version('torch'))"
    code = f"import subprocess; subprocess.run(['other/bin/python', '-c', {child!r}])"
    assert run(code) == ["torch", "1.0"]
