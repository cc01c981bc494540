"""Small functions that other libraries call."""

import pytest

import opweave
from opweave import nn
from opweave.nn.modules.utils import _pair, consume_prefix_in_state_dict_if_present
from tests.interpreters import python


def test_swapping_tensors():
    weight, other = nn.Parameter(opweave.ones(2)), opweave.zeros(3)
    weight.note = "kept"
    loss = weight.sum()
    with pytest.raises(RuntimeError, match="backward"):
        opweave.utils.swap_tensors(weight, other)
    del loss
    opweave.utils.swap_tensors(weight, other)
    assert (type(weight), weight.tolist()) == (opweave.Tensor, [0, 0, 0])
    other.sum().backward()
    assert (type(other), other.note, other.grad.tolist()) == (nn.Parameter, "kept", [1, 1])


def test_taking_off_a_prefix():
    state = nn.ModuleDict({"module": nn.BatchNorm1d(2)}).state_dict()
    consume_prefix_in_state_dict_if_present(state, "module.")
    assert not any(nn.BatchNorm1d(2).load_state_dict(state))
    assert (_pair(3), _pair([1, 2])) == ((3, 3), (1, 2))


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        ([1, 2], list[int], True),
        ([1, "2"], list[int], False),
        ({"a": (1, None)}, dict[str, tuple[int, str | None]], True),
        ((1,), tuple[int, int], False),
        ("a", (int, str), True),
    ],
)
def test_jit_isinstance(value, kind, expected):
    assert opweave.jit.isinstance(value, kind) is expected
    assert opweave.jit.wait(opweave.jit.fork(list, [value])) == [value]


def test_a_tensor_on_a_file(tmp_path):
    opweave.from_file(path := str(tmp_path / "a"), True, 3, dtype=opweave.uint8).fill_(7)
    assert opweave.from_file(path, size=2, dtype=opweave.uint8).tolist() == [7, 7]
    assert opweave.ByteTensor(opweave.ByteStorage._from_buffer(b"ab")).tolist() == [97, 98]


def test_changing_a_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    nn.utils.convert_conv2d_weight_memory_format(model, opweave.channels_last)
    assert model[0].weight.is_contiguous(memory_format=opweave.channels_last)
    assert not list(opweave.func.replace_all_batch_norm_modules_(model).buffers())


def test_print_options_come_back():
    with opweave._tensor_str.printoptions(precision=1):
        assert repr(opweave.tensor(0.25)) == "tensor(0.2)"
    assert repr(opweave.tensor(0.25)) == "tensor(0.2500)"


def test_truncated_normals_have_pytorchs_seeds():
    opweave.manual_seed(0)
    first, second = opweave.randn(64), opweave.randn(64)
    opweave.manual_seed(0)
    drawn = nn.init.trunc_normal_(opweave.empty(64))
    assert first.abs().max() > 2 >= drawn.abs().max()
    assert drawn.equal(first.where(first.abs() <= 2, second))


def test_private_modules_that_libraries_reach():
    code = """
import torch
print(torch.utils._pytree.tree_leaves([1]), torch.utils._python_dispatch.TorchDispatchMode.__name__)
from torch._dynamo.variables.sdpa import SDPAParamsVariable
print(SDPAParamsVariable.is_sdpa_params(torch.backends.cuda.SDPAParams))
"""
    assert python("-m", "opweave", "run", "-c", code).stdout == "[1] TorchDispatchMode\nTrue\n"
