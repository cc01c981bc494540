import errno
import io
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import tracemalloc

import pytest

import opweave as torch
from opweave.serialization import files

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def path(tmp_path):
    torch.save("old", path := tmp_path / "run.pt")
    return path


def fail_with(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_may_change_between_any_two_writes(zipped):
    tensor = torch.zeros(300_000)

    class Meddling(io.BytesIO):
        def write(self, data):
            tensor.add_(1)
            return super().write(data)

    torch.save(tensor, file := Meddling(), _use_new_zipfile_serialization=zipped)
    found = torch.load(io.BytesIO(file.getvalue()))
    assert 0 < found.min() <= found.max() <= tensor[0]


def test_saving_makes_no_whole_copy(path):
    tensor = torch.zeros(1 << 22)
    tracemalloc.start()
    try:
        torch.save(tensor, path)
        assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_reader_keeps_the_whole_old_version(path):
    with open(path, "rb") as reader:
        torch.save("new", path)
        assert (torch.load(reader), torch.load(path)) == ("old", "new")


def test_loads_during_the_saves_of_two_threads_are_whole(path):
    def save():
        for _ in range(40):
            torch.save("old", path)

    writers = [threading.Thread(target=save) for _ in range(2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        with open(path, "rb") as reader:
            before = os.fstat(reader.fileno()).st_mtime_ns
            assert torch.load(reader) == "old"
            assert os.fstat(reader.fileno()).st_mtime_ns == before


@as_root
def test_owner_group_and_mode_are_kept_by_an_atomic_save(path):
    os.chown(path, 1234, 4321)
    path.chmod(0o2640)
    before = path.stat()
    torch.save("new", path)
    after = path.stat()
    assert (after.st_uid, after.st_gid, after.st_mode) == (1234, 4321, before.st_mode)
    assert after.st_ino != before.st_ino


def test_extended_attributes_are_kept(path):
    try:
        os.setxattr(path, "user.run", b"7")
    except (OSError, AttributeError):
        pytest.skip("the file system has none")
    torch.save("new", path)
    assert os.getxattr(path, "user.run") == b"7"


def test_a_draft_is_private_and_a_new_file_can_follow_another(path):
    path.chmod(0o640)
    with files.replacing(str(data := path.with_suffix(".data")), like=str(path)) as draft:
        assert os.fstat(draft.fileno()).st_mode & 0o777 == 0o600
    assert data.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("call", "number"), [("replace", errno.EBUSY), ("replace", errno.EPERM), ("chmod", errno.EPERM)]
)
def test_a_file_that_cannot_be_replaced_is_overwritten(path, monkeypatch, call, number):
    before = path.stat()
    monkeypatch.setattr(os, call, fail_with(number))
    torch.save("", path)
    assert torch.load(path) == "" and os.path.samestat(path.stat(), before)
    assert os.listdir(path.parent) == [path.name]


def test_hard_links_see_the_save(path):
    os.link(path, twin := path.with_name("twin"))
    torch.save("new", path)
    assert torch.load(twin) == "new"


def test_handles_for_writing_see_each_save():
    with tempfile.NamedTemporaryFile() as file:
        for value in (torch.ones(900), torch.zeros(2)):
            torch.save(value, file.name)
            file.seek(0)
            assert torch.load(file).equal(value)
        save = "import opweave, sys; opweave.save('child', sys.argv[1])"
        subprocess.run([sys.executable, "-c", save, file.name], check=True)
        file.seek(0)
        assert torch.load(file) == "child"


def test_a_nameless_file_and_a_pipe_are_reached_by_path(tmp_path):
    with tempfile.TemporaryFile() as file:
        torch.save(1, f"/dev/fd/{file.fileno()}")
        assert torch.load(file) == 1
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=torch.save, args=(2, pipe))
    writer.start()
    assert torch.load(pipe) == 2
    writer.join()


def test_a_failed_overwrite_is_undone(path, monkeypatch):
    os.link(path, path.with_name("twin"))
    before, inode = path.read_bytes(), path.stat().st_ino
    full = fail_with(errno.ENOSPC)
    monkeypatch.setattr(os, "fsync", lambda file: os.fstat(file).st_ino == inode and full())
    with pytest.raises(OSError, match="No space"):
        torch.save(torch.ones(900), path)
    assert path.read_bytes() == before and len(os.listdir(path.parent)) == 2


def test_mapped_tensors_outlive_an_overwrite(path):
    os.link(path, path.with_name("twin"))
    torch.save(torch.arange(9000), path)
    mapped = torch.load(path, mmap=True)
    mapped[-1] = 5
    torch.save(mapped[:2].clone(), path)
    assert mapped.tolist() == [*range(8999), 5] and torch.load(path).tolist() == [0, 1]


def test_checkpoints_in_one_stream_load_in_order():
    torch.save("inner", inner := io.BytesIO())
    values = [inner.getvalue().decode("latin1"), list(range(200_000)), "legacy", "last"]
    file = io.BytesIO()
    for value in values:
        torch.save(value, file, _use_new_zipfile_serialization=value != "legacy")
    pickle.dump("after", file)
    file.seek(0)
    assert [torch.load(file) for _ in values] == values and pickle.load(file) == "after"


def test_pytorchs_checkpoint_loads_ahead_of_another(path):
    with open(f"{os.path.dirname(__file__)}/files/pytorch_zip.pt", "rb") as first:
        file = io.BytesIO(first.read() + path.read_bytes())
    assert "state" in torch.load(file) and torch.load(file) == "old"


def test_a_later_checkpoint_does_not_stand_in_for_a_truncated_one(path):
    with pytest.raises(RuntimeError, match="truncated"):
        torch.load(io.BytesIO(path.read_bytes()[:100] + path.read_bytes()))


@pytest.mark.parametrize("name", ["", "new/", "new/.", "new/.."])
def test_a_path_without_a_files_name_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="a file's name"):
        torch.save(1, name)
    assert not os.listdir()
