import argparse
import collections
import errno
import gzip
import io
import mmap
import os
import pickle
import struct
import tarfile
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.core import dtypes

# Written by PyTorch 2.13 and by opweave 0.1.0, which later versions must go on reading.
FILES = Path(__file__).parent / "files"
both_formats = pytest.mark.parametrize("zipped", [True, False])


def saved(value, zipped=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped, **options)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), **options)


def plainly_pickled(value):
    return pickle.loads(pickle.dumps(value))


def edited(data, method=zipfile.ZIP_STORED, **changes):
    """A zip checkpoint with some records, named by their stems, passed through functions."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", method) as new:
        for name in old.namelist():
            change = changes.get(f"of_{Path(name).stem}", bytes)
            new.writestr(name, change(old.read(name)))
    return result.getvalue()


@pytest.mark.parametrize(
    ("name", "mmap"),
    [
        ("pytorch_zip", False),
        ("pytorch_zip", True),
        ("pytorch_legacy", False),
        ("opweave_zip", False),
    ],
)
def test_reads_stored_files(name, mmap):
    found = torch.load(FILES / f"{name}.pt", mmap=mmap)
    state = found["state"]
    assert state["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state._metadata == {"": {"version": 1}}
    state["column"].zero_()
    assert state["weight"].tolist() == [[0, 0, 2], [3, 0, 5]]
    assert (found["half"].dtype, found["half"].tolist()) == (torch.bfloat16, [1.5, -2])
    assert type(found["parameter"]) is nn.Parameter and found["parameter"].requires_grad
    assert found["marked"].note == "kept"
    assert found["empty"].shape == (0, 2)
    assert found["plain"] == [(2,), torch.float16, torch.device("cpu"), {1}, 1j, b"\xff", 0.5]


@both_formats
@pytest.mark.parametrize("dtype", [each for each in dtypes.ALL if each.kind != "q"], ids=str)
def test_every_dtype_survives_with_its_strides(dtype, zipped):
    tensor = torch.tensor([[1, 2, 4], [8, 4, 1]]).to(dtype).t()[1:]
    found = loaded(saved(tensor, zipped))
    assert (found.dtype, found.stride(), found.storage_offset()) == (dtype, (1, 3), 1)
    assert found.tolist() == tensor.tolist()


def test_files_use_pytorchs_names_and_aligned_records(tmp_path):
    torch.save([nn.Linear(30, 3), torch.strided, torch.empty(1, device="meta")], tmp_path / "a")
    assert b"opweave" not in (tmp_path / "a").read_bytes()
    layer, layout, meta = torch.load(tmp_path / "a", weights_only=False, mmap=True)
    assert [each.data_ptr() % 64 for each in layer.parameters()] == [0, 0]
    assert layout is torch.strided and meta.is_meta


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_and_numpy_load_by_default(protocol):
    plain = [{1}, frozenset([2]), b"", bytearray(b"a"), collections.Counter("aab"), ((1,), 2)]
    grid = np.arange(24, dtype=">i2").reshape(2, 3, 4)
    arrays = [grid, grid.T, grid.transpose(1, 0, 2), np.array(["ab"]), np.empty(0), np.float32(2)]
    ours = saved([plain, arrays], pickle_protocol=protocol)
    for data in (ours, edited(ours, of_data=lambda _: pickle.dumps([plain, arrays], protocol))):
        found_plain, found_arrays = loaded(data)
        assert found_plain == plain
        for found, array in zip(found_arrays, arrays, strict=True):
            assert type(found) is type(array) and found.tolist() == array.tolist()


@both_formats
def test_map_location(zipped):
    data = saved(torch.ones(2), zipped)
    on_gpu = lambda text: text.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0")  # noqa: E731
    data = edited(data, of_data=on_gpu) if zipped else on_gpu(data)
    seen = []
    for rule in (None, "cpu", {"cuda:0": "cpu"}, lambda s, where: seen.append(where) or s.clone()):
        assert loaded(data, map_location=rule).tolist() == [1, 1]
    assert seen == ["cuda:0"]
    assert loaded(data, map_location="meta").is_meta
    with pytest.raises(RuntimeError, match="'cuda' is not available"):
        loaded(data, map_location="cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int64, torch.uint16])
def test_other_byte_order(dtype):
    tensor, width = torch.tensor([1, 2]).to(dtype), dtype.to_real().itemsize
    data = edited(
        saved([tensor, tensor[1:]]),
        of_byteorder=lambda _: b"big",
        of_0=lambda data: np.frombuffer(data, f"u{width}").byteswap().tobytes(),
    )
    assert [each.tolist() for each in loaded(data)] == [[1, 2], [2]]


def test_compressed_archives_streams_and_offsets():
    data = saved(torch.arange(3))
    assert loaded(edited(data, zipfile.ZIP_DEFLATED)).tolist() == [0, 1, 2]
    packed = io.BytesIO()
    with gzip.open(packed, "wb") as file:
        torch.save(torch.arange(3), file)
    assert gzip.decompress(packed.getvalue()) == data
    file = io.BytesIO(b"header" + data)
    file.seek(6)
    assert torch.load(file).tolist() == [0, 1, 2]
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert torch.load(pipe).tolist() == [0, 1, 2]


def test_mapped_tensors_never_write_to_the_file_and_outlive_it(tmp_path):
    torch.save(torch.ones(3), path := tmp_path / "a")
    mapped = torch.load(path, mmap=True)
    mapped[0] = 5
    assert torch.load(path).tolist() == [1, 1, 1]
    torch.save(None, path)
    assert mapped.tolist() == [5, 1, 1]


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    torch.save("old", path := tmp_path / "a")

    def full_disk(descriptor):
        assert torch.load(path) == "old"  # what a kill would leave
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        torch.save(torch.ones(9), path)
    assert torch.load(path) == "old" and os.listdir(tmp_path) == ["a"]


def test_save_keeps_links_and_permissions(tmp_path):
    torch.save(1, real := tmp_path / "real")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    torch.save(2, link)
    assert link.is_symlink() and torch.load(real) == 2 and real.stat().st_mode & 0o777 == 0o600
    with pytest.raises(RuntimeError, match="does not exist"):
        torch.save(1, tmp_path / "missing" / "a")


@pytest.mark.parametrize(
    "copied", [lambda x: loaded(saved(x)), lambda x: loaded(saved(x, False)), plainly_pickled]
)
@pytest.mark.parametrize("order", [1, -1])
def test_one_storage_with_several_dtypes(copied, order):
    whole = torch.arange(10, dtype=torch.uint8)
    views = [whole, whole[:8].view(torch.int32), whole[2:].view(torch.uint16)][::order]
    found = copied(views)
    assert [(x.dtype, x.tolist()) for x in found] == [(x.dtype, x.tolist()) for x in views]
    assert len({id(each.untyped_storage()) for each in found}) == 1


@both_formats
def test_objects_can_read_their_tensors_while_they_are_built(zipped):
    generator = torch.Generator().manual_seed(3)
    with torch.serialization.safe_globals([torch.Generator]):
        found = loaded(saved(generator, zipped))
    assert torch.rand(3, generator=found).equal(torch.rand(3, generator=generator))


def first_format(pickled, count=4, size=2):
    """The tensor with the key 3 is every other element of a view of a storage of 0, 1, 2, 3."""
    header = b"(I1\nVcuda:0\nctorch.cuda\nFloatStorage\nt."
    data = struct.pack("<q4f", count, 0, 1, 2, 3)
    members = {
        "storages": pickle.dumps(1) + header + data + pickle.dumps([(2, 1, 1, 3)]),
        "tensors": pickle.dumps(1)
        + b"(I3\nI2\nctorch\nFloatTensor\nt."
        + struct.pack("<iiqqq", 1, 0, size, 2, 0),
        "pickle": pickled,
    }
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize("weights_only", [True, False])
def test_tar_checkpoints_load(weights_only):
    # A list of the tensor and of a parameter, which then had its data in its state too.
    data = first_format(b"(P3\nctorch.nn.parameter\nParameter\n(P3\ntR(P3\nNNI00\nI00\ntbl.")
    tensor, parameter = loaded(data, weights_only=weights_only)
    assert tensor.tolist() == parameter.tolist() == [1, 3]
    assert type(parameter) is nn.Parameter and not parameter.requires_grad
    assert loaded(data, weights_only=weights_only, map_location="meta")[0].is_meta


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (first_format(pickle.dumps(os.getcwd)), "getcwd"),
        (first_format(b"P3\n.", count=1 << 40), "no room"),
        (first_format(b"P3\n.", size=3), "out of bounds"),
        (first_format(b"P9\n."), "lacks"),
        (first_format(b"P3\n.")[:1100], "truncated"),
    ],
    ids=range(5),
)
def test_tar_checkpoints_are_checked_like_others(data, cause):
    with pytest.raises((pickle.UnpicklingError, RuntimeError), match=cause):
        loaded(data)


@pytest.mark.parametrize("protocol", [2, 4])
def test_safe_globals_can_allow_builtins(protocol):
    values = [collections.defaultdict(list, a=[1]), slice(2), range(3), int, str]
    data = saved(values, pickle_protocol=protocol)
    with torch.serialization.safe_globals([collections.defaultdict, list, slice, range, int, str]):
        assert loaded(data) == values
    with pytest.raises(pickle.UnpicklingError):
        loaded(saved(range(3), pickle_protocol=protocol))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (pickle.dumps([1]), "plain pickle"),
        (b"hello", "no known format"),
    ],
)
def test_other_files_are_named(data, cause, tmp_path):
    (tmp_path / "model.bin").write_bytes(data)
    with pytest.raises(RuntimeError, match=rf"model\.bin.*{cause}"):
        torch.load(tmp_path / "model.bin")


@both_formats
@pytest.mark.parametrize("weights_only", [True, False])
def test_truncation_anywhere_is_named(zipped, weights_only):
    data = saved({"a": torch.ones(3)}, zipped)
    for length in range(1, len(data)):
        with pytest.raises(pickle.UnpicklingError, match="truncated"):
            loaded(data[:length], weights_only=weights_only)


def test_changed_data_fails_its_checksum():
    data = saved(torch.tensor(list(b"weights"), dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="checksum"):
        loaded(data.replace(b"weights", b"weighty"))


@both_formats
def test_random_damage_gives_a_clear_error_or_a_value(zipped):
    data = saved({"a": torch.ones(2, 3).t(), "b": np.ones(2), "c": nn.Parameter()}, zipped)
    rng, failures = np.random.default_rng(0), 0

    def damage(text):
        changed = bytearray(text)
        changed[rng.integers(len(text))] = rng.integers(256)
        return bytes(changed)

    for trial in range(400):
        try:
            loaded(edited(data, of_data=damage) if zipped and trial % 2 else damage(data))
        except (RuntimeError, pickle.UnpicklingError):
            failures += 1
    assert failures > 100


class Call:
    """Pickles as the given recipe."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize(
    ("count", "offset", "size", "stride"),
    [
        (4, 0, (5,), (1,)),
        (4, 1, (4,), (1,)),
        (4, 0, (2,), (-1,)),
        (4, 0, (5,), (1 << 60,)),
        (4, 0, (1 << 40,), (1,)),
        (0, 0, (3,), (2,)),
    ],
)
def test_tensors_outside_their_storage_are_refused(count, offset, size, stride):
    rebuild, (storage, *_) = torch.ones(count).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match=r"out of bounds|negative"):
        loaded(saved(Call(rebuild, (storage, offset, size, stride, False, None))))


@both_formats
def test_storages_larger_than_the_file_are_refused(zipped):
    def inflate(text):
        return text.replace(b"K\x4d", b"\x8a\x06" + (1 << 44).to_bytes(6, "little"), 1)

    data = saved(torch.ones(0x4D), zipped)
    with pytest.raises(RuntimeError, match=f"{4 << 44} bytes"):
        loaded(edited(data, of_data=inflate) if zipped else inflate(data))


def test_no_code_runs_by_default(tmp_path):
    data = saved(Call(os.mkdir, (str(tmp_path / "made"),)))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        loaded(data)
    assert not (tmp_path / "made").exists()
    loaded(data, weights_only=False)
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "value",
    [
        Call(bytearray, (1 << 40,)),
        Call(torch.Tensor, (1 << 40,)),
        Call(np.ndarray, ((1 << 40,),)),
        Call(set, (torch.ones(1).expand(1 << 40),)),
        Call(*torch.ones(1).__reduce_ex__(2), (None, {"_shape": (99,)})),
        Call(*torch.ones(1).__reduce_ex__(2), None, None, iter([(0, 1)])),
        Call(collections.OrderedDict, (), {"items": 1}),
        np.array([None]),
    ],
    ids=range(8),
)
def test_allowed_names_cannot_be_misused(value):
    with pytest.raises(pickle.UnpicklingError):
        loaded(saved(value))


def test_deep_tuples_are_refused():
    data = edited(saved(None), of_data=lambda _: b"\x80\x02)" + b"\x85" * 600 + b".")
    with pytest.raises(pickle.UnpicklingError, match="500 deep"):
        loaded(data)


def test_safe_globals():
    data = saved([argparse.Namespace(rate=2), nn.ReLU()])
    with torch.serialization.safe_globals([argparse.Namespace, nn.ReLU]):
        options, layer = loaded(data)
    assert options.rate == 2 and type(layer) is nn.ReLU
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        loaded(data)
    torch.serialization.add_safe_globals([(argparse.Namespace, "argparse.Namespace"), nn.ReLU])
    try:
        assert loaded(data)[0].rate == 2
    finally:
        torch.serialization.clear_safe_globals()
    assert torch.serialization.get_safe_globals() == []


@both_formats
def test_quantized_tensors_from_pytorch_load_and_save_again(zipped):
    grid, original = torch.arange(12.0).view(3, 4), torch.load(FILES / "pytorch_quantized.pt")
    for found in (original, loaded(saved(original, zipped))):
        assert found.pop("scheme", None) is torch.per_tensor_affine
        assert [x.dtype for x in found.values()] == [*[torch.qint8] * 2, torch.quint8, torch.qint32]
        assert all(found[name].dequantize().equal(grid) for name in ("tensor", "channels", "wide"))
        assert found["view"].dequantize().equal(grid[1:].t())
        assert found["view"].untyped_storage() is found["tensor"].untyped_storage()
        assert found["channels"].q_per_channel_zero_points().tolist() == [0, 1, 2]


def test_an_impossible_length_is_refused_even_where_no_data_is_read():
    data = saved(torch.ones(77).untyped_storage(), zipped=False)
    length = pickle.dumps(308, 2)[2:-1]
    assert data.count(length) == 1
    with pytest.raises(pickle.UnpicklingError, match="another length"):
        loaded(data.replace(length, pickle.dumps(2**64, 2)[2:-1]), map_location="meta")


@both_formats
def test_load_from_a_memory_map(zipped):
    data = saved(torch.arange(3), zipped)
    with mmap.mmap(-1, len(data)) as memory:
        memory[:] = data
        assert torch.load(memory).tolist() == [0, 1, 2]


@pytest.mark.parametrize("base", [pickle.Pickler, pickle._Pickler])
def test_a_pickle_module_may_extend_either_of_pythons_picklers(base):
    class Pickler(base):
        dispatch_table = types.MappingProxyType({memoryview: lambda view: (list, ([*view],))})

        def reducer_override(self, obj):
            is_lambda = getattr(obj, "__name__", None) == "<lambda>"
            return (str, (obj(),)) if is_lambda else NotImplemented

    value = nn.ReLU(), memoryview(b"a"), lambda: "called"
    data = saved(value, pickle_module=types.SimpleNamespace(Pickler=Pickler))
    layer, *rest = torch.load(io.BytesIO(data), weights_only=False)
    assert type(layer) is nn.ReLU and rest == [[97], "called"]
    assert b"torch.nn.modules.activation" in data
