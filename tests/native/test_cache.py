import os
import resource
import time

import platformdirs
import pytest

from opweave import native
from opweave.native import cache, jit
from tests.interpreters import run_script

KEY = "0" * 64


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(folder):
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"
    return folder / f"{KEY}.kernel"


def compilations():
    """How many it takes to get one kernel, as in a new process."""
    jit._runtime_symbols()
    known, before = set(jit._builtins), native.statistics().compiled
    assert native.kernel(lambda: native.scalar_arg("x", native.i64) + 41)()(1) == 42
    for key in jit._builtins.keys() - known:
        del jit._builtins[key]
    return native.statistics().compiled - before


def test_entries_are_private(entry):
    assert [each.stat().st_mode & 0o777 for each in (entry.parent, entry)] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_an_entry_that_others_may_write_is_not_run(entry, mode):
    entry.chmod(mode)
    assert cache.read(KEY) is None


def test_another_users_entry_is_not_run(entry, monkeypatch):
    if os.geteuid() == 0:
        os.chown(entry, 4242, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.read(KEY) is None


def test_any_damage_is_noticed(entry):
    good = entry.read_bytes()
    for place in range(len(good)):
        for bad in (good[:place], good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :]):
            entry.write_bytes(bad)
            assert cache.read(KEY) is None
    entry.write_bytes(good)
    entry.rename(entry.with_stem("1" * 64))
    assert cache.read("1" * 64) is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_an_entry_that_is_no_file_is_a_miss(entry, make):
    entry.unlink()
    make(entry)
    assert cache.read(KEY) is None
    cache.write(KEY, b"code")
    assert os.listdir(entry.parent) == [entry.name]


def test_a_damaged_entry_is_compiled_once_more(folder):
    assert [compilations(), compilations()] == [1, 0]
    for each in folder.iterdir():
        each.write_bytes(b"")
    assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize("change", [{"cpu": "other"}, {"features": ()}, {"l2_bytes": 1 << 30}])
def test_code_for_another_cpu_is_not_used(monkeypatch, change):
    assert compilations() == 1
    here, other = native.current_target(), native.current_target()._replace(**change)
    translate = jit.llvm.translate
    monkeypatch.setattr(jit, "current_target", lambda: other)
    monkeypatch.setattr(jit.llvm, "translate", lambda ir, *_: translate(ir, here.triple, here.cpu))
    assert compilations() == (other != here)


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        counts = [compilations(), compilations()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert counts == [1, 1] and not os.listdir(folder)


def test_a_folder_that_cannot_be_made_is_harmless(folder):
    folder.touch()
    assert [compilations(), compilations()] == [1, 1]
    assert native.statistics().cache_entries == 0


def test_a_user_without_a_home_gets_no_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("OPWEAVE_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name: f"~/.cache/{name}")
    monkeypatch.chdir(tmp_path)
    assert compilations() == 1 and not os.listdir(tmp_path)


def test_the_least_recently_used_entries_make_room(entry, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_MB", "1")
    monkeypatch.setattr(cache, "_allowances", {})
    cache.write("1" * 64, b"unused")
    abandoned, foreign = entry.with_suffix(".kernel.0f"), entry.with_name("notes.kernel")
    abandoned.touch()
    foreign.touch()
    for number in range(2, 100):
        for each in entry.parent.iterdir():
            os.utime(each, (time.time(), each.stat().st_mtime - 7200))
        assert cache.read(KEY) == b"code"
        cache.write(f"{number:064x}", bytes(40_000))
        assert sum(cache.entry_sizes()) <= 1 << 20
    assert sum(cache.entry_sizes()) > 1 << 19
    assert cache.read("1" * 64) is None and foreign.exists() and not abandoned.exists()


def test_the_limit_may_be_zero_but_must_be_a_number(folder, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_MB", "0")
    assert compilations() == 1 and not folder.exists()
    monkeypatch.setenv("OPWEAVE_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match=r"OPWEAVE_CACHE_MB.*1GB"):
        cache.limit()


def test_processes_write_read_and_trim_at_once(monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_MB", "1")
    script = """
        import multiprocessing, random
        from opweave.native import cache

        def hits(seed):
            count = 0
            for number in random.Random(seed).choices(range(60), k=300):
                key, code = f"{number:064x}", bytes([number]) * 30_000
                if (found := cache.read(key)) is None:
                    cache.write(key, code)
                assert found in (None, code)
                count += found == code
            return count

        with multiprocessing.get_context("fork").Pool(4) as pool:
            assert all(pool.map(hits, range(4)))
    """
    run_script(script)
    assert sum(cache.entry_sizes()) <= (1 << 20) * (1 + 4 / 16)
