import ctypes
import gc

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.compiler import preparation
from opweave.utils._python_dispatch import TorchDispatchMode
from tests.compiler.graphs import Lambda, Model, assert_same

PACKED, PLAIN = ["packed matmul"], ["matmul"]


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(20, 24)


def step_with(optimizer, **options):
    def step(weight):
        weight.grad = torch.ones_like(weight)
        optimizer([weight], lr=0.1, **options).step()

    return step


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.data.mul_(2)


def inside_a_mode(weight):
    class Writing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            weight.mul_(2)
            return func(*args, **kwargs)

    with Writing():
        torch.ones(1)


WRITES = {
    "in place": lambda w: w.mul_(2),
    "data": lambda w: w.data.mul_(2),
    "new data": lambda w: setattr(w, "data", torch.randn(w.shape)),
    "a view": lambda w: w.detach().t()[3].zero_(),
    "an index": lambda w: w.data.__setitem__([1, 4], 3.0),
    "out": lambda w: torch.randn(w.shape, out=w.data),
    "init": nn.init.normal_,
    "foreach": lambda w: torch._foreach_add_([w], 1.0),
    "numpy": lambda w: w.detach().numpy().fill(1),
    "asarray": lambda w: np.asarray(w.detach()).fill(1),
    "dlpack": lambda w: np.from_dlpack(w.detach()).fill(1),
    "from dlpack": lambda w: torch.from_dlpack(w.detach()).fill_(1),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "part of a storage": lambda w: w.untyped_storage()[:64].fill_(0),
    "set": lambda w: torch.empty(0).set_(w.untyped_storage()).add_(1),
    "shared": lambda w: w.share_memory_().add_(1),
    "compiled": torch.compile(lambda w: w.add_(1)),
    "sgd": step_with(torch.optim.SGD),
    "adam": step_with(torch.optim.AdamW),
    "fused adam": step_with(torch.optim.Adam, fused=True),
    "inference mode": in_inference_mode,
    "inside a mode": inside_a_mode,
    "pointer": lambda w: ctypes.memset(w.data_ptr(), 0, 64),
    "buffer": lambda w: memoryview(w.detach().numpy()).cast("B").__setitem__(3, 0),
    "typed storage": lambda w: w.storage().fill_(0.5),
    "an element of a storage": lambda w: w.storage().__setitem__(0, 9.0),
    "copy to a storage": lambda w: w.storage().copy_(torch.ones(w.shape).storage()),
    "byteswap": lambda w: w.untyped_storage()[1:3].byteswap(torch.int16),
    "resized storage": lambda w: w.untyped_storage().resize_(0).resize_(w.nbytes).fill_(0),
    "swap": lambda w: torch.utils.swap_tensors(w, nn.Parameter(torch.ones(w.shape))),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_kind_of_write_takes_effect(x, write):
    model = Model(nn.Linear(24, 16))
    assert model.kernels(x) == PACKED
    with torch.no_grad():
        before = model.run(x)
        WRITES[write](model.module.weight)
        model.kernels(x)
        assert not torch.equal(model.module(x), before)


def test_weights_are_read_in_place_while_numpy_can_write_to_them(x):
    model = Model(nn.Linear(24, 16))
    assert [model.kernels(x) for _ in range(9)][-1] == PACKED
    row = model.module.weight.detach().numpy()[2]
    for value in (1, 2):
        row[:] = value
        assert model.kernels(x) == PLAIN
    del row
    assert model.kernels(x) == PACKED


def test_memory_from_numpy_is_never_packed(x):
    array, layer = np.ones((16, 24), np.float32), nn.Linear(24, 16)
    layer.weight = nn.Parameter(torch.from_numpy(array))
    model = Model(layer)
    for value in (2, 3):
        array[0] = value
        assert model.kernels(x) == PLAIN


def test_weights_that_keep_changing_are_packed_again_once_they_rest(x):
    model = Model(nn.Linear(24, 16))
    for expected in [PACKED] * 3 + [PLAIN] * 2:
        model.module.bias.data.add_(1)
        assert model.kernels(x) == expected
    assert [model.kernels(x) for _ in range(9)][-1] == PACKED


def test_deterministic_mode_always_runs_one_program(x):
    model = Model(nn.Linear(24, 16))
    model.kernels(x)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(6):
            model.module.weight.data.add_(1)
            assert model.kernels(x) == PACKED
        array = model.module.weight.detach().numpy()
        for value in (1, 2):
            array[0] = value
            assert model.kernels(x) == PACKED
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "pointer",
    [
        lambda w: w.data_ptr(),
        lambda w: w[1].data_ptr() + 8,
        lambda w: 8 + w.untyped_storage().data_ptr() - 4,
        lambda w: w.storage().data_ptr(),
    ],
)
def test_weights_are_read_in_place_while_python_holds_their_pointer(x, pointer):
    model = Model(nn.Linear(24, 16))
    model.kernels(x)
    held = pointer(model.module.weight)
    for value in (0, 1):
        ctypes.memset(held, value, 64)
        assert model.kernels(x) == PLAIN
    del held
    assert model.kernels(x) == PACKED


def test_looking_at_pointers_does_not_stop_packing(x):
    layer = nn.Linear(24, 16)
    assert len({each.data_ptr() for each in layer.parameters()}) == 2
    model, address = Model(layer), layer.weight.const_data_ptr()
    assert model.kernels(x) == PACKED and address == layer.weight.data_ptr()


def test_sizes_share_one_copy_which_goes_with_the_weights(x):
    gc.collect()
    before, model = len(preparation._results), Model(nn.Linear(24, 16), dynamic=False)
    assert model.kernels(x) == model.kernels(x[:11]) == PACKED
    assert len(preparation._results) == before + 1
    model.module.weight.data = torch.zeros(16, 24)
    gc.collect()
    assert len(preparation._results) == before


def test_one_graph_serves_the_weights_of_many_modules(x):
    run, layers = torch.compile(lambda layer, x: layer(x)), [nn.Linear(24, 16) for _ in range(3)]
    with torch.no_grad():
        for layer in layers * 2:
            assert_same(run(layer, x), layer(x))


def test_it_can_be_turned_off(x, monkeypatch):
    monkeypatch.setattr(torch.compiler.config, "prepare_weights", False)
    assert Model(nn.Linear(24, 16)).kernels(x) == PLAIN


def test_work_on_weights_alone_leaves_the_call(x):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(24, 16))
    model = Model(layer)
    assert model.kernels(x) == PACKED
    layer.parametrizations.weight.original0.data.mul_(2)
    model.kernels(x)


def test_a_result_is_never_what_is_kept(x):
    model = Model(Lambda(lambda x, layer: (layer(x), layer.bias * 2), nn.Linear(24, 16)))
    with torch.no_grad():
        model.run(x)[1].zero_()
    model.kernels(x)
