import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pullback.compiler import disk_cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(key, built):
    return disk_cache.cached(key, lambda: built)


def test_an_entry_is_built_once():
    assert fetch(["a"], b"first") == b"first"
    assert fetch(["a"], b"second") == b"first"


def test_the_parts_of_a_key_do_not_run_together():
    assert [fetch(key, str(key).encode()) for key in (["ab", "c"], ["a", "bc"])] == [
        b"['ab', 'c']",
        b"['a', 'bc']",
    ]


def test_a_key_cannot_choose_a_path(folder):
    fetch(["../../escape", "/absolute"], b"x")
    (entry,) = (path for path in folder.parent.rglob("*") if path.is_file())
    assert entry.parent.parent == folder


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:10], lambda b: b"", lambda b: b[:-1] + b"!"]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    fetch(["a"], b"first")
    (entry,) = folder.rglob("*.bin")
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch(["a"], b"second") == b"second"
    assert fetch(["a"], b"third") == b"second"


def test_an_entry_under_another_name_is_a_miss(folder):
    fetch(["a"], b"first"), fetch(["b"], b"other")
    one, other = folder.rglob("*.bin")
    contents = one.read_bytes(), other.read_bytes()
    one.write_bytes(contents[1]), other.write_bytes(contents[0])
    assert fetch(["a"], b"second") == b"second"


def test_a_folder_that_cannot_be_written_is_a_miss(folder):
    folder.write_text("a file, which stops even root")
    assert [fetch(["a"], built) for built in (b"first", b"second")] == [b"first", b"second"]
    assert disk_cache.usage() == (0, 0)


@pytest.mark.parametrize("word", ["none", "off", "memory", "OFF"])
def test_it_can_be_turned_off(word, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", word)
    assert disk_cache.directory() is None
    assert [fetch(["a"], built) for built in (b"first", b"second")] == [b"first", b"second"]


def test_it_is_on_by_default(monkeypatch):
    monkeypatch.delenv("PULLBACK_CACHE_DIR")
    assert "pullback" in disk_cache.directory().parts


def test_its_size_is_bounded_and_what_is_used_stays(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT", 100_000)
    fetch(["kept"], b"k" * 900)
    for number in range(300):
        for path in folder.rglob("*.bin") if number % 10 == 0 else ():
            os.utime(path, (0, path.stat().st_mtime - 100))  # the clock is too coarse to order them
        assert fetch(["kept"], b"rebuilt") == b"k" * 900
        fetch([str(number)], bytes(900))
    assert 50_000 < disk_cache.usage()[1] <= 100_000


def test_clear_spares_other_files(folder):
    fetch(["a"], b"first")
    (entry,) = folder.rglob("*.bin")
    mine = entry.with_name("notes.bin")
    mine.write_text("mine")
    disk_cache.clear()
    assert list(entry.parent.iterdir()) == [mine]


def test_racing_writers_and_clearers_never_see_part_of_an_entry():
    def work(number):
        if number % 7 == 0:
            disk_cache.clear()
        built = bytes([number % 3]) * 200_000
        return fetch([str(number % 3)], built) == built

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(200)))
