import copy
import pickle

import pytest

import opweave as torch


def test_slices_share_and_copies_do_not():
    storage = torch.UntypedStorage([1, 2, 3])
    copies = [storage.clone(), copy.deepcopy(storage), pickle.loads(pickle.dumps(storage))]
    storage[1:].fill_(9)
    assert list(storage) == [1, 9, 9]
    assert [each.tolist() for each in copies] == [[1, 2, 3]] * 3


@pytest.mark.parametrize(("shared", "after"), [(False, b"abc"), (True, b"xbc")])
def test_from_file(tmp_path, shared, after):
    (path := tmp_path / "a").write_bytes(b"abc")
    torch.UntypedStorage.from_file(path, shared, 3)[0] = ord("x")
    assert path.read_bytes() == after
    with pytest.raises(RuntimeError, match="has 3 bytes"):
        torch.UntypedStorage.from_file(path, False, 4)


def test_meta_storage_has_only_a_length():
    storage = torch.UntypedStorage(1 << 50, device="meta")
    assert (storage.nbytes(), storage.data_ptr()) == (1 << 50, 0)
    with pytest.raises(NotImplementedError):
        storage.tolist()


def test_typed_storage_shows_a_tensors_elements():
    tensor = torch.tensor([1.0, 2.0])
    storage = tensor.storage()
    storage[0] = 5
    assert (tensor.tolist(), list(storage.clone()), storage.size()) == ([5, 2], [5, 2], 2)
    assert isinstance(storage, torch.FloatStorage) and not isinstance(storage, torch.IntStorage)
    assert torch.is_storage(storage) and not torch.is_storage(tensor)
    assert torch.empty(0).set_(torch.FloatStorage([3, 4])).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": torch.uint8}, b"abcdefgh"),
        ({"dtype": torch.int16, "byte_order": "big", "offset": 4}, b"fehg"),
        ({"dtype": torch.int16, "byte_order": "little", "count": 1, "offset": 2}, b"cd"),
        ({"dtype": torch.complex64, "byte_order": "big"}, b"dcbahgfe"),
    ],
)
def test_from_buffer_copies_into_this_machines_byte_order(options, expected):
    storage = torch.UntypedStorage.from_buffer(source := bytearray(b"abcdefgh"), **options)
    source[2:] = bytes(6)
    assert bytes(storage.tolist()) == expected


@pytest.mark.parametrize(
    "options", [{}, {"byte_order": "big", "count": 2}, {"byte_order": "big", "offset": -1}]
)
def test_from_buffer_refuses_what_the_buffer_lacks(options):
    with pytest.raises((RuntimeError, ValueError)):
        torch.ShortStorage.from_buffer(b"abc", **options)


def test_a_pointer_is_an_integer():
    tensor = torch.zeros(4)
    first, last = tensor.data_ptr(), tensor[3:].data_ptr()
    assert (last - first, first + 12, first % 4, hash(first)) == (12, last, 0, hash(int(first)))
    assert type(pickle.loads(pickle.dumps(first))) is int and repr(first) == repr(int(first))
    assert torch.tensor([first]).item() == torch.full((), first).item() == first
    assert tensor.resize_(1000).numel() == 1000


def test_a_slice_is_not_shared_apart_from_its_storage():
    storage = torch.UntypedStorage([1, 2, 3])
    with pytest.raises(RuntimeError, match="slice"):
        storage[1:].share_memory_()
    assert storage.share_memory_()[1:].share_memory_().is_shared()
