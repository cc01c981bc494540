import argparse
import hashlib
import pickle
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


def published(folder, value, name="model.pth"):
    folder.mkdir(exist_ok=True)
    opweave.save(value, path := folder / "draft")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return path.rename(folder / name.format(digest)).as_uri()


def test_only_a_verified_download_may_run_code(source):
    value = argparse.Namespace(a=1)
    url = published(source.parent, value, "model-{:.8}.pth")
    for options in ({}, {"check_hash": True, "weights_only": True}):
        with pytest.raises(pickle.UnpicklingError):
            hub.load_state_dict_from_url(url, **options)
    assert hub.load_state_dict_from_url(url, check_hash=True) == value
    assert hub.load_state_dict_from_url(url, weights_only=False) == value
    with pytest.raises(pickle.UnpicklingError):
        hub.load_state_dict_from_url(published(source.parent, value, "m-{:.1}.pt"), check_hash=True)
    with pytest.raises(pickle.UnpicklingError), pytest.warns(UserWarning, match="no hash"):
        hub.load_state_dict_from_url(published(source.parent, value), check_hash=True)


def test_a_kept_file_is_verified_too(source):
    url = published(source.parent / "site", "right", "model-{:.8}.pth")
    published(cache := source.parent / "cache", "wrong", url.rpartition("/")[2])
    assert hub.load_state_dict_from_url(url, cache, check_hash=True) == "right"


def test_urls_that_end_alike_keep_their_own_downloads(source):
    urls = {name: published(source.parent / name, name) for name in "abc"}
    for _ in range(2):
        for name, url in urls.items():
            assert hub.load_state_dict_from_url(url) == name
            (source.parent / name / "model.pth").unlink(missing_ok=True)


def test_a_file_that_was_put_in_the_folder_is_found(source):
    url = (source.parent / "offline/model.pth").as_uri()
    with pytest.raises(OSError, match="No such file"):
        hub.load_state_dict_from_url(url, cache := source.parent / "cache")
    published(cache, "by hand")
    assert hub.load_state_dict_from_url(url + "?mirror", cache) == "by hand"


def test_a_zipped_checkpoint(source):
    with zipfile.ZipFile(zipped := source.with_suffix(".zip"), "w") as archive:
        archive.write(source, "model.pth")
    assert hub.load_state_dict_from_url(zipped.as_uri())["w"].sum() == 2


def test_hubconf(tmp_path):
    (tmp_path / "hubconf.py").write_text("def double(x): return 2 * x")
    assert hub.load(tmp_path, "double", 4, source="local") == 8
    with pytest.raises(NotImplementedError, match="local"):
        hub.load("owner/name", "double")
