import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opweave as torch
from opweave.core.dispatch.namespaces import dl_open_guard
from tests.core.dispatch.support import fresh_name

needs_compiler = pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")
MANUAL = Path(__file__).parents[2] / "docs" / "custom-operators.md"
KERNELS = """
#include <opweave.h>
static const char *echo(opweave_call *call) {
    const opweave_value *a = call->arguments;
    call->results[0].integer = a[0].integers[a[0].integer - 1] + a[1].text[0] + a[2].is_none;
    call->results[1].real = a[3].real;
    call->results[2].integer = a[4].integer == OPWEAVE_INT16;
    return NULL;
}
static const char *mark(opweave_call *call) {
    *(float *)call->arguments[0].tensor.data = 7;
    return NULL;
}
static const char *make(opweave_call *call) {
    const opweave_value *a = call->arguments;
    if (a[0].integer != 9) call->allocate(a[0].integer, a[1].integer, 1, &a[2].integer);
    return NULL;
}
OPWEAVE_LIBRARY(api) {
    api->add_operator("mylib::echo(int[] a, str b, Tensor? c, float d, ScalarType e)"
                      " -> (int, float, bool)", echo);
    api->add_operator("mylib::mark_(Tensor(a!) x) -> Tensor(a!)", mark);
    api->add_operator("mylib::make(int index, int dtype, int size) -> Tensor", make);
}
"""


@pytest.fixture
def build(tmp_path):
    def compiled(source):
        name = fresh_name()
        path, include = tmp_path / f"{name}.so", torch.library.include_dir()
        command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-I", include, "-o", path]
        subprocess.run(
            [*command, "-xc", "-"], input=source.replace("mylib", name).encode(), check=True
        )
        return path, getattr(torch.ops, name)

    return compiled


@needs_compiler
def test_the_manuals_library(build):
    path, ops = build(re.search(r"```c\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    for _ in range(2):
        torch.ops.load_library(path)
    assert ops.twice(torch.arange(6.0)[1::2]).tolist() == [2, 6, 10]
    assert ops.twice(torch.empty(0)).shape == (0,)
    with pytest.raises(RuntimeError, match="twice: expected a float32 vector"):
        ops.twice(torch.arange(6))
    torch.library.register_autograd(ops.twice.default, lambda ctx, grad: ops.twice(grad))
    assert torch.func.jacrev(ops.twice)(torch.ones(2)).tolist() == [[2, 0], [0, 2]]


@needs_compiler
def test_arguments_writes_and_allocation(build):
    path, ops = build(KERNELS)
    torch.ops.load_library(path)
    assert ops.echo([1, 200], "a", None, 0.5, torch.int16) == (298, 0.5, True)
    with pytest.raises(RuntimeError, match="64 bits"):
        ops.echo([2**64], "a", None, 0.5, torch.int16)
    x = torch.zeros(2)
    ops.mark_(x[1:])
    assert x.tolist() == [0, 7] and x._version == 1
    assert ops.make(0, 0, 2).tolist() == [False, False]
    for bad in [(1, 0, 1), (0, 99, 1), (0, 0, -1), (0, 0, 2**62), (9, 0, 1)]:
        with pytest.raises(RuntimeError):
            ops.make(*bad)


@needs_compiler
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int index", "Device index", "can't use Device"),
        ("int index", "int index(", "could not register"),
        ("mylib::make", "make", "namespace"),
        (
            "<opweave.h>",
            "<opweave.h>\n#undef OPWEAVE_ABI_VERSION\n#define OPWEAVE_ABI_VERSION 0",
            "0",
        ),
        ("= 7;", "= 7; void _ZN3c106detail4failEv(void); _ZN3c106detail4failEv();", "libtorch"),
    ],
)
def test_a_refused_library_leaves_nothing(build, old, new, message):
    path, ops = build(KERNELS.replace(old, new))
    with pytest.raises(OSError, match=message):
        torch.ops.load_library(path)
    assert not hasattr(ops, "echo") and str(path.resolve()) not in torch.ops.loaded_libraries


def test_other_files(tmp_path):
    real, path = Path(np.random.mtrand.__file__), tmp_path / "library.so"
    with pytest.raises(OSError):
        torch.ops.load_library(path)
    for content in (b"", b"text", real.read_bytes()[:20000]):
        path.write_bytes(content)
        with pytest.raises(OSError):
            torch.ops.load_library(path)
    (link := tmp_path / "link.so").symlink_to(real)
    torch.ops.load_library(link)
    assert str(real.resolve()) in torch.ops.loaded_libraries


def test_the_guard_restores_the_flags():
    before = sys.getdlopenflags()
    with pytest.raises(KeyError), dl_open_guard():
        assert sys.getdlopenflags() & os.RTLD_GLOBAL
        raise KeyError
    assert sys.getdlopenflags() == before
