import hashlib
import zipfile

import pytest

import opweave
from opweave import hub


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    opweave.save({"w": opweave.ones(2)}, path := tmp_path / "model.pth")
    return path


def test_a_checkpoint_is_downloaded_once(source):
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:8]
    named = source.rename(source.with_name(f"model-{digest}.pth"))
    for _ in range(2):
        assert hub.load_state_dict_from_url(named.as_uri(), check_hash=True)["w"].sum() == 2
        named.unlink(missing_ok=True)
    assert (source.parent / "home/hub/checkpoints" / named.name).exists()


def test_a_wrong_hash_leaves_nothing(source):
    with pytest.raises(RuntimeError, match="invalid hash"):
        hub.load_state_dict_from_url(source.as_uri(), check_hash=True, file_name="m-00000000.pth")
    assert not any((source.parent / "home/hub/checkpoints").iterdir())


def test_a_zipped_checkpoint(source):
    with zipfile.ZipFile(zipped := source.with_suffix(".zip"), "w") as archive:
        archive.write(source, "model.pth")
    assert hub.load_state_dict_from_url(zipped.as_uri())["w"].sum() == 2


def test_hubconf(tmp_path):
    (tmp_path / "hubconf.py").write_text("def double(x): return 2 * x")
    assert hub.load(tmp_path, "double", 4, source="local") == 8
    with pytest.raises(NotImplementedError, match="local"):
        hub.load("owner/name", "double")
