import numpy as np
import pytest

import opweave as torch
from opweave.core.symbolic import ShapeEnv


def test_a_view_of_another_dtype_shares_its_bytes():
    words = torch.arange(12, dtype=torch.int32).view(3, 4)[1:, 2:]
    for dtype in (torch.uint8, torch.float32, torch.int64):
        assert words.view(dtype).tolist() == words.numpy().view(dtype.numpy).tolist()
    words.view(torch.int64).zero_()
    assert words.tolist() == [[0, 0], [0, 0]]
    assert not torch.ones(2, requires_grad=True).view(torch.float16).requires_grad


@pytest.mark.parametrize(
    "cut", [lambda x: x[1:5], lambda x: x[:6], lambda x: x[::2], lambda x: x[0]]
)
def test_a_wider_dtype_needs_whole_elements(cut):
    with pytest.raises(RuntimeError, match="can't view"):
        cut(torch.zeros(8, dtype=torch.uint8)).view(torch.float32)


def test_unaligned_memory_is_shared_and_works_in_kernels():
    values = np.arange(128 * 128, dtype=np.float32).reshape(128, 128) % 7
    memory = np.frombuffer(bytearray(b"\0" + values.tobytes()), np.uint8)
    x = torch.from_numpy(memory[1:]).view(torch.float32).view(128, 128)
    assert x.data_ptr() % 4
    np.testing.assert_array_equal((x @ x).numpy(), values @ values)
    np.testing.assert_array_equal(x.t().contiguous().sum(1).numpy(), values.sum(0))
    x.mul_(2)
    assert memory[1:].tobytes() == (values * 2).tobytes()


def test_transposing_properties():
    x = torch.tensor([[[1j, 2, 3]], [[4, 5, 6j]]])
    assert x.T.tolist() == x.numpy().T.tolist()
    assert x.mT.tolist() == x.numpy().mT.tolist()
    assert x.mH.tolist() == x.numpy().mT.conj().tolist()
    assert x[0].H.tolist() == [[-1j], [2], [3]]
    with pytest.raises(RuntimeError, match="at most 2"):
        _ = x.H


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.t().reshape(-1),
        lambda x: x.repeat(2, 1),
        lambda x: x.repeat_interleave(2, 0),
        lambda x: x.roll(1),
        lambda x: x.rot90(),
        lambda x: torch.stack([x, x]),
        lambda x: torch.empty_strided((2, 2), (1, 4)),
        lambda x: torch.view_copy(x, (6,)),
    ],
)
def test_copies_are_no_views_to_autograd(copy):
    with torch.no_grad():
        made = copy(torch.ones(2, 3))
    assert made.mul_(torch.ones((), requires_grad=True)).requires_grad
    assert made._base is None


def test_broadcast_shapes():
    assert torch.broadcast_shapes((2, 1), 3, [1, 1, 1]) == torch.Size([1, 2, 3])
    assert torch.broadcast_shapes() == ()
    for bad in [((2,), (3,)), ((-1,),), ((1.5,),)]:
        with pytest.raises(RuntimeError):
            torch.broadcast_shapes(*bad)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x, x[1:]]),
        lambda x: torch.stack([x, x], 1),
        lambda x: x.flatten().unflatten(0, (-1, 2)),
        lambda x: x.chunk(2, 1)[1].narrow(0, 1, x.shape[0] - 1),
        lambda x: x.repeat(2, 1).roll(1, 0).flip(0).tril(),
        lambda x: x.unfold(0, 2, 2),
        lambda x: torch.ops.aten.pad(x.t(), (2, -1), "reflect"),
        lambda x: torch.ops.aten.pad(x, (0, 0, 1, x.shape[0])),
        lambda x: torch.arange(1, x.shape[0], 2, device="meta"),
        lambda x: torch.arange(0, x.shape[0], 0.5, device="meta"),
        lambda x: torch.eye(x.shape[0], device="meta"),
    ],
)
def test_symbolic_sizes_stay_symbolic(function):
    env = ShapeEnv()
    rows = env.create_size(7, "rows")
    found = function(torch.empty(rows, 4, device="meta")).shape
    assert any(isinstance(size, torch.SymInt) for size in found)
    assert isinstance(rows + 0, torch.SymInt)
    assert tuple(map(int, found)) == function(torch.empty(7, 4, device="meta")).shape
