"""`tensor[key]` and assignment, against NumPy and where PyTorch's rules differ from it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opweave as torch
from opweave.core.dispatch.overrides import TorchFunctionMode
from opweave.core.symbolic import ShapeEnv
from tests.operators.harness import contiguous, scattered

quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)
layouts = st.sampled_from([contiguous, scattered])


def counting(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float64).reshape(shape)


@st.composite
def basic_cases(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    key = draw(hnp.basic_indices(shape, allow_newaxis=True))

    def forwards(item):
        if isinstance(item, slice) and item.step:
            return slice(item.start, item.stop, abs(item.step))
        return item

    return counting(*shape), tuple(map(forwards, key)) if type(key) is tuple else forwards(key)


@st.composite
def advanced_cases(draw):
    """Keys with arrays, masks, slices and new axes: without integers, NumPy's rules hold."""
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=4, max_side=4))
    count, key, dim = draw(st.integers(1, 3)), [], 0
    while dim < len(shape):
        kind, size = draw(st.sampled_from(["array", "mask", "slice", "none"])), shape[dim]
        covered = 1
        if kind == "array":
            sizes = draw(st.sampled_from([(count,), (1,), (2, 1), (2, count)]))
            dtype = draw(st.sampled_from([np.int64, np.int32]))
            key.append(draw(hnp.arrays(dtype, sizes, elements=st.integers(-size, size - 1))))
        elif kind == "mask":
            covered = draw(st.integers(1, len(shape) - dim))
            key.append(draw(hnp.arrays(bool, shape[dim : dim + covered])))
        elif kind == "slice":
            key.append(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))))
        else:
            key += [None, slice(None)]
        dim += covered
    return counting(*shape), tuple(key)


def with_tensors(key):
    return tuple(torch.tensor(each) if isinstance(each, np.ndarray) else each for each in key)


@quick
@given(basic_cases(), layouts)
def test_basic_keys_make_the_views_that_numpy_does(case, make):
    array, key = case
    tensor = make(array)
    view = tensor[key]
    np.testing.assert_array_equal(view.numpy(), array[key], strict=True)
    assert view is not tensor
    view.fill_(-1)
    array[key] = -1
    np.testing.assert_array_equal(tensor.numpy(), array)
    array[key] = values = counting(*view.shape) + 100
    tensor[key] = torch.tensor(values)
    np.testing.assert_array_equal(tensor.numpy(), array)


@quick
@given(advanced_cases(), layouts)
def test_advanced_keys_read_write_and_differentiate_as_in_numpy(case, make):
    array, key = case
    tensor = make(array)
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            tensor[key]
        return
    for form in (key, with_tensors(key)):
        np.testing.assert_array_equal(tensor[form].numpy(), expected, strict=True)

    values, gradient = counting(*expected.shape) + 100, np.zeros_like(array)
    leaf = make(array).detach().requires_grad_()
    leaf[key].backward(torch.tensor(values))
    np.add.at(gradient, key, values)
    np.testing.assert_array_equal(leaf.grad.numpy(), gradient)

    array[key], tensor[key] = -expected, torch.tensor(-expected)
    np.testing.assert_array_equal(tensor.numpy(), array)
    array[key] = tensor[key] = 7
    np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ((0, slice(None), [0, 1]), (3, 2)),
        ((torch.tensor(0), slice(None), [0, 1]), (3, 2)),
        ((slice(None), [0], ..., [1]), (2, 1)),
        ((..., 0, ...), (2, 3)),
        ([], (0, 3, 4)),
        ([True, False], (1, 3, 4)),
        (((0, 1),), (2, 3, 4)),
        (range(1, -1, -1), (2, 3, 4)),
        (torch.Size([1, 2]), (4,)),
        (np.int32(1), (3, 4)),
        (np.array([1, 0], np.int16), (2, 3, 4)),
        (True, (1, 2, 3, 4)),
        (torch.tensor(False), (0, 2, 3, 4)),
        ((True, False), (0, 2, 3, 4)),
        ((True, [0, 1]), (2, 3, 4)),
        ((slice(None), True, slice(None), True), (1, 2, 3, 4)),
        (slice(torch.tensor([1]), np.int64(5), torch.tensor(1)), (1, 3, 4)),
        (slice(2**70), (2, 3, 4)),
    ],
)
def test_shapes_follow_pytorch(key, shape):
    assert torch.zeros(2, 3, 4)[key].shape == shape


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (2, IndexError, "index 2 .* size 2"),
        ((0, None, 3), IndexError, "index 3 .* dimension 1 with size 3"),
        ([0, -3], IndexError, "index -3 .* size 2"),
        (([0, 1], [0, 3]), IndexError, "index 3 .* size 3"),
        ((0, 0, 0), IndexError, "too many"),
        (([0, 1], [0, 1, 2]), IndexError, "broadcast"),
        (torch.tensor([True]), IndexError, "mask"),
        (torch.tensor([1.0]), IndexError, "float32"),
        (1.0, IndexError, "float"),
        (slice(None, None, -1), ValueError, "step"),
        (slice(1.0, None), TypeError, "float"),
    ],
)
def test_bad_keys_raise_and_write_nothing(key, error, message):
    tensor = torch.zeros(2, 3)
    with pytest.raises(error, match=message):
        tensor[key]
    with pytest.raises(error, match=message):
        tensor[key] = 1
    assert not tensor.numpy().any()


def test_a_list_of_lists_indexes_as_a_tuple():
    with pytest.warns(UserWarning, match="tuple"):
        assert torch.tensor(counting(2, 3))[[[0, 1], [2, 0]]].tolist() == [2, 3]


def test_assigned_values():
    tensor = torch.zeros(4, dtype=torch.float16)
    tensor[0], tensor[[1]] = -1e9, 1e9
    tensor[2:] = torch.ones(1, 1, 2, dtype=torch.int64)
    tensor[False] = 5
    assert tensor.tolist() == [-np.inf, np.inf, 1, 1]
    with pytest.raises(TypeError, match="list"):
        tensor[:1] = [1.0]
    with pytest.raises(RuntimeError, match="float32"):
        tensor[[0, 1]] = torch.ones(2)
    with pytest.raises(RuntimeError, match="shape mismatch"):
        tensor[[True, True, False, False]] = tensor[:3]
    with pytest.raises(TypeError, match="deleted"):
        del tensor[0]


@pytest.mark.parametrize("size", [6, 20_000])
def test_a_target_may_overlap_its_values_and_its_index(size):
    order = np.roll(np.arange(size), 1)
    for write in (
        lambda x: x.__setitem__(x, x),
        lambda x: x.scatter_(0, x, x),
        lambda x: x.index_copy_(0, x, x),
    ):
        tensor = torch.tensor(order)
        write(tensor)
        np.testing.assert_array_equal(tensor.numpy(), np.arange(size))
    tensor = torch.tensor(order)
    tensor.index_put_([tensor], tensor, accumulate=True)
    np.testing.assert_array_equal(tensor.numpy(), order + np.arange(size))
    tensor = torch.tensor(order)
    tensor[1:] = tensor[:-1]
    np.testing.assert_array_equal(tensor.numpy()[1:], order[:-1])


def test_gradients_flow_through_assignment():
    source, values = torch.ones(2, 3, requires_grad=True), torch.ones(2, requires_grad=True)
    result = source * 2
    result[0, 1:] = values
    result[1, [0, 2]] = values * 3
    result.sum().backward()
    assert source.grad.tolist() == [[2, 0, 0], [0, 2, 0]]
    assert values.grad.tolist() == [4, 4]


def test_tensors_without_data_can_be_indexed():
    tensor = torch.zeros(2, 3, 4, device="meta")
    position = torch.zeros((), dtype=torch.int64, device="meta")
    assert tensor[position, :, position].shape == (3,)
    assert tensor[:, [0, 1], None].shape == (2, 2, 1, 4)
    tensor[torch.zeros(2, 3, dtype=torch.bool, device="meta")] = 1


def test_modes_and_subclasses_see_one_call():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Marked(torch.Tensor):
        pass

    tensor = torch.zeros(2, 3)
    with Watch():
        tensor[0] = tensor[1, :]
    assert seen == [torch.Tensor.__getitem__, torch.Tensor.__setitem__]
    assert type(tensor.as_subclass(Marked)[0]) is Marked
    assert type(tensor[:, torch.tensor([0]).as_subclass(Marked)]) is Marked


def test_symbolic_sizes_stay_symbolic():
    env = ShapeEnv()
    batch, length = env.create_size(4, min=2), env.create_size(6, min=2)
    x = torch.empty(batch, length, 8, device="meta")
    ids = torch.empty(batch, length, dtype=torch.int64, device="meta")
    x[:, length - 1] = 0
    x[ids[:, 0]] = x
    results = [
        (x[:, -1, None], (batch, 1, 8)),
        (x[..., : length - 1, :], (batch, length - 1, 8)),
        (x[:, ids[0]], (batch, length, 8)),
        (x.gather(1, ids[..., None]), (batch, length, 1)),
        (x.index_add(1, ids[0], x), (batch, length, 8)),
        (torch.embedding(x[0], ids), (batch, length, 8)),
    ]
    for result, shape in results:
        assert str(tuple(result.shape)) == str(shape)
    assert env.check_guards({batch.node.expr: 9, length.node.expr: 3})
