import ast
import json
from textwrap import dedent

import pytest

from opweave.cli.check.magics import as_python
from opweave.cli.check.uses import find_uses
from tests.interpreters import python, write_files


def uses(source):
    found = sorted(find_uses(ast.parse(dedent(source))))
    return [use.name + "?" * use.guarded for use in found if use.name != "torch"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch.a.b\ntorch.c.d(1).e", ["torch.a.b", "torch.c.d"]),
        ("import torch.a as A\nA.b", ["torch.a", "torch.a.b"]),
        ("from torch import a as b\nb()", ["torch.a", "torch.a"]),
        ("from torch.a import *", ["torch.a"]),
        ("from torch import *\nx = a.b(len(x))\ndef f(y): y, c", ["torch.a.b", "torch.c"]),
        ("from torch import *\nfrom math import *\na", []),
        ("from torch import *\ntry: 1\nexcept OSError as e: e, __file__", []),
        ("import opweave as t\nt.a", ["torch.a"]),
        ("from .torch import a\nimport torchvision\na.b", []),
        ("import torch\nA = torch.a\ndef f(): A.b", ["torch.a", "torch.a.b"]),
        ("import torch\nif x: A = np\nelse: A = torch\nA.b", []),
        ("import torch\ndef f(torch, x=torch.a): torch.b", ["torch.a"]),
        ("import torch\n[torch.a for torch in x]", []),
        ("import torch\nclass A:\n torch = 1\n def f(self): torch.a", ["torch.a"]),
        ("import torch as t\nt.a\nimport numpy as t\nt.b", ["torch.a"]),
        ("def f():\n import torch\n torch.a\ndef g(): torch.b", ["torch.a"]),
        ("try: import torch\nexcept ImportError: torch = None\ntorch.a", ["torch.a"]),
        ("import torch\ngetattr(torch, 'a'); getattr(torch, 'b', None)", ["torch.a"]),
        ("import torch\ntorch.a.b = 1  # torch.c\n'torch.d'", ["torch.a"]),
        ("import torch\na = b\nb = a\na.c", []),
        ("import torch\nx.to_sparse().y", ["torch.Tensor.to_sparse"]),
        ("x.to_sparse()", []),
        ("try: import torch.a\nexcept ImportError: import torch.b", ["torch.a?", "torch.b"]),
        ("try: import torch.a\nexcept ImportError: raise X", ["torch.a"]),
        ("import torch\nif hasattr(torch, 'a'): torch.a\nelse: torch.b", ["torch.a?", "torch.b"]),
        ("import torch\nif kind == 'cuda': torch.a", ["torch.a?"]),
        ("import torch\n" + " + ".join(["1"] * 1500) + " + torch.a", ["torch.a"]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_uses(source, expected):
    assert uses(source) == expected


def test_a_project(tmp_path):
    cells = [
        {"cell_type": "markdown", "source": "torch.prose"},
        {"cell_type": "code", "source": ["!pip list\n", "import torch as t\n"]},
        {"cell_type": "code", "source": "%%bash\nt.shell ("},
        {"cell_type": "code", "source": "x = 1\n%time t.absent()"},
    ]
    files = {
        "a.py": """\
            import torch, torch._C, torch.nn.functional as F
            open("ran", "w")
            F.relu(torch.ones(1), torch.ops.mine.op, torch.ops.aten.add.Tensor, torch.Tensor.sum)
            F.absent(torch.jit.trace(f), torch.ops.aten.absent)
            if torch.cuda.is_available():
                torch.cuda.CUDAGraph()
            """,
        "b/broken.py": "def f(:",
        "b/n.IPYNB": json.dumps({"cells": cells}),
        "b/other.ipynb": "[]",
        "env/pyvenv.cfg": "",
        "env/skipped.py": "import torch.absent",
    }
    write_files(tmp_path, files)
    (tmp_path / "old\n.py").write_bytes(b"# coding: latin-1\r\n# \xe9\r\nimport torch.absent\r\n")
    result = python("-m", "opweave", "check", ".", cwd=tmp_path)
    assert result.stdout.splitlines() == [
        "a.py:4: torch.nn.functional.absent is missing",
        "a.py:4: torch.jit.trace raises when called",
        "a.py:4: torch.ops.aten.absent is missing",
        "a.py:6: torch.cuda.CUDAGraph raises when called (guarded)",
        r"old\n.py:3: torch.absent is missing",
        "b/n.IPYNB:cell 4:2: torch.absent is missing",
        "Checked 3 files: opweave lacks 4 names, and lacks 1 used only behind a guard, "
        "in what could be read.",
    ]
    assert result.stderr.splitlines() == [
        "opweave check: cannot read b/broken.py: invalid syntax (line 1)",
        "opweave check: cannot read b/other.ipynb: it is not a Jupyter notebook",
    ]
    assert result.returncode == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "code"), [("good.py", 0), ("absent.py", 2)])
def test_exit_codes(tmp_path, name, code):
    write_files(tmp_path, {"good.py": "from torch import nn\nnn.Linear(1, 1)"})
    assert python("-m", "opweave", "check", tmp_path / name).returncode == code


def test_a_name_may_come_from_any_star_import():
    *_, use = sorted(find_uses(ast.parse("from torch import *\nfrom torch.nn import *\nones")))
    assert (use.name, use.alternatives) == ("torch.nn.ones", ("torch.ones",))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("%timeit -n 10 -r3 -qo f(-1)", "f(-1)"),
        ("t = %timeit -o f()", "t = f()"),
        ("%time y = f()\n%prun -s time -l 5 g()", "y = f()\ng()"),
        ("%%timeit -n 2 x = f()\ng(x)", "x = f()\ng(x)"),
        ("%%timeit -n 2\ng()", "...\ng()"),
        ("%%capture out\ng()", "...\ng()"),
        ("%%bash\nls", ""),
        ("!pip install a \\\n    b\nf()", "...\n\nf()"),
        ("!echo 'it\nf('%d'\n  % 3)\n# (\n%ls", "...\nf('%d'\n  % 3)\n# (\n..."),
        ("!ls\nx = '''\n%time\n'''\ny = x \\\n != 1", "...\nx = '''\n%time\n'''\ny = x \\\n != 1"),
        ("for x in y:\n    a, b = !ls\n    f.g??\n?f", "for x in y:\n    a, b = ...\n    ...\n..."),
        ("  %cd a\r\n  f()", "...\nf()"),
    ],
)
def test_ipythons_syntax_becomes_python_on_the_same_lines(cell, expected):
    assert as_python(cell) == expected
