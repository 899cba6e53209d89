import errno
import os
import stat

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.cache import Codec, Store, key_of
from edgefuse.cache.keys import source_digest
from edgefuse.dtypes import BF16, F32
from edgefuse.importers import Quantization

KEY, OTHER = key_of(1), key_of(2)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache", 1 << 24)


@pytest.mark.parametrize("length", [0, 100, 3 << 20])
def test_entries_come_back_private_and_aligned(store, length):
    data = np.random.default_rng(0).bytes(length)
    assert store.write("weights", KEY, [data[:7], memoryview(data[7:])])
    mapped = store.map("weights", KEY)
    assert store.read("weights", KEY) == mapped.tobytes() == data
    assert not length or mapped.ctypes.data % 64 == 0
    for path in (store.folder, *store.folder.rglob("*")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "one bit": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"d"),
    "another entry": lambda path: path.with_name(OTHER).replace(path),
    "open to others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_doubtful_entry_is_a_miss(store, damage):
    for key in (KEY, OTHER):
        store.write("code", key, [b"machine code"])
    DAMAGE[damage](store.folder / "code" / KEY)
    assert store.read("code", KEY) is None and store.map("code", KEY) is None


def test_a_full_disk_leaves_the_old_entry_and_no_litter(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.write("code", KEY, [b"old"])
    monkeypatch.setattr(os, "replace", full)
    assert not store.write("code", KEY, [b"new"])
    assert store.read("code", KEY) == b"old" and store.trouble == os.strerror(errno.ENOSPC)
    assert os.listdir(store.folder / "code") == [KEY]


def test_the_least_recently_used_go_and_only_our_own(tmp_path):
    store, folder = Store(tmp_path, 100_000), tmp_path / "weights"
    store.write("weights", KEY, [bytes(20_000)])
    abandoned, foreign = folder / f"{OTHER}.{'0' * 16}.tmp", folder / "notes.txt"
    for path in (abandoned, foreign):
        path.write_text("old")
        os.utime(path, (0, 0))
    for n in range(10, 20):
        assert store.read("weights", KEY)
        store.write("weights", key_of(n), [bytes(20_000)])
        os.utime(folder / key_of(n), (n, n))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 100_000
    assert foreign.exists() and not abandoned.exists() and store.read("weights", key_of(19))
    assert not store.write("weights", OTHER, [bytes(100_000)])


def test_the_build_covers_every_source_file(tmp_path):
    (tmp_path / "templates").mkdir()
    path, never = tmp_path / "templates/conv.py", 1 << 80
    path.write_text("tile = 4")
    before = source_digest(tmp_path, never)
    path.write_text("tile = 6")
    assert None is not source_digest(tmp_path, never) != before
    assert source_digest(tmp_path, imported=path.stat().st_mtime_ns - 1) is None


def test_the_codec_restores_the_same_expressions_and_only_known_records():
    size = E.var("s0", bounds=(2, 99))
    x = E.select(E.symbol("k") < size // 3, E.const(np.inf, F32), (size * 5 + 1).cast(F32))
    record = Quantization(np.arange(3).astype(BF16.numpy), np.int8(-3), None)
    data = Codec([Quantization]).encode((x, {4: record, "type": BF16}))
    again, table = Codec([Quantization]).decode(data)
    assert again is x and table["type"] is BF16
    assert repr(table[4]) == repr(record)
    with pytest.raises(KeyError):
        Codec([]).decode(data)
