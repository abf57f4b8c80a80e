import mmap
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

import forkwright as fw
from forkwright.hub.disk_cache import FOLDER_VARIABLE, LIMIT_VARIABLE, DiskCache, file_identity


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "cache", limit=100)


def write(cache, key, data):
    with cache.writing(cache.name("test", key), len(data)) as file:
        file.write(data)


def read(cache, key):
    if (file := cache.open(cache.name("test", key))) is None:
        return None
    with file:
        return file.read()


def age(cache, seconds):
    for path in cache.folder.iterdir():
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_an_entry_is_found_by_its_key_and_is_private(cache):
    assert read(cache, [1, "a"]) is None
    write(cache, [1, "a"], b"data")
    assert (read(cache, [1, "a"]), read(cache, [2, "a"])) == (b"data", None)
    assert not any(path.stat().st_mode & 0o077 for path in [cache.folder, *cache.folder.iterdir()])


def test_another_users_entry_is_a_miss(cache, monkeypatch):
    write(cache, "a", b"data")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert read(cache, "a") is None


def test_the_least_recently_used_entry_goes_first_and_other_files_stay(cache):
    for key in "ab":
        write(cache, key, bytes(40))
        (cache.folder / "notes.entry").write_bytes(bytes(200))
        age(cache, 10)
    read(cache, "a")
    write(cache, "c", bytes(40))
    assert [read(cache, key) is not None for key in "abc"] == [True, False, True]
    assert (cache.folder / "notes.entry").exists()


def test_an_entry_beyond_the_limit_is_refused_and_evicts_nothing(cache):
    write(cache, "a", b"data")
    with pytest.raises(OSError, match=LIMIT_VARIABLE):
        write(cache, "b", bytes(101))
    with pytest.raises(OSError, match=LIMIT_VARIABLE), cache.writing(cache.name("test", "b")) as file:
        file.write(bytes(101))
    assert read(cache, "a") == b"data"
    assert len(list(cache.folder.iterdir())) == 1


def test_a_short_disk_evicts_only_for_an_entry_that_then_fits(cache, monkeypatch):
    def usage(folder):
        return Mock(free=70 - sum(path.stat().st_size for path in folder.iterdir()))

    monkeypatch.setattr("shutil.disk_usage", usage)
    for key in "abcd":
        write(cache, key, bytes(20))
        age(cache, 10)
    with pytest.raises(OSError, match="free space"):
        write(cache, "e", bytes(40))
    assert [key for key in "abcde" if read(cache, key)] == ["c", "d"]


def test_a_partial_file_evicts_nothing(cache):
    with cache.writing(cache.name("test", "slow")) as file:
        file.write(bytes(90))
        file.flush()
        write(cache, "a", b"a" * 80)
        assert read(cache, "a")


def test_two_writers_at_once_leave_one_whole_entry(cache):
    with cache.writing(cache.name("test", "a")) as file:
        file.write(b"slow")
        assert read(cache, "a") is None
        write(cache, "a", b"the quick one")
        assert read(cache, "a") == b"the quick one"
    assert read(cache, "a") == b"slow"
    assert len(list(cache.folder.iterdir())) == 1


def test_a_mapped_entry_outlives_its_eviction(cache):
    write(cache, "a", b"a" * 80)
    age(cache, 10)
    with cache.open(cache.name("test", "a")) as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    write(cache, "b", b"b" * 80)
    assert (read(cache, "a"), mapped[:]) == (None, b"a" * 80)


def test_what_a_killed_writer_left_is_removed(cache):
    code = (
        "import os; from forkwright.hub.disk_cache import DiskCache; cache = DiskCache.from_environment()\n"
        "with cache.writing(cache.name('test', 'a')): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {FOLDER_VARIABLE: str(cache.folder)})
    assert read(cache, "a") is None
    assert len(list(cache.folder.iterdir())) == 1
    age(cache, 3600)
    cache.make_room(1)
    assert not list(cache.folder.iterdir())


def test_a_folder_that_cannot_be_made_is_a_miss(cache):
    cache.folder.write_text("a file")
    assert read(cache, "a") is None
    with pytest.raises(FileExistsError):
        write(cache, "a", b"data")


def test_the_environment_moves_bounds_and_turns_off_the_cache(cache, monkeypatch, tmp_path):
    write(cache, "a", b"data")
    monkeypatch.delenv(FOLDER_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert DiskCache.from_environment().folder == tmp_path / "forkwright" / "start"
    monkeypatch.setenv(FOLDER_VARIABLE, str(cache.folder))
    monkeypatch.setenv(LIMIT_VARIABLE, "1.5")
    assert DiskCache.from_environment() == DiskCache(cache.folder, 1_500_000_000)
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert read(DiskCache.from_environment(), "a") is None
    with pytest.raises(OSError, match=LIMIT_VARIABLE):
        write(DiskCache.from_environment(), "b", b"")


@pytest.mark.parametrize("limit", ["lots", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(limit, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, limit)
    with pytest.raises(fw.InputError, match=f"{LIMIT_VARIABLE} must be a number"):
        DiskCache.from_environment()


def test_a_file_that_is_replaced_has_another_identity_even_with_its_old_size_and_date(tmp_path):
    path, other = tmp_path / "weights", tmp_path / "other"
    path.write_text("old")
    before, status = file_identity(path), path.stat()
    assert file_identity(path) == before
    while not other.exists() or other.stat().st_ctime_ns == status.st_ctime_ns:  # The clock ticks coarsely.
        other.write_text("new")
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)
    assert file_identity(path) != before
