import numpy as np
import pytest

from edgefuse import checksums


@pytest.mark.parametrize("length", [0, 1, 64, 65, 200, 256])
def test_every_byte_counts_in_a_file_as_in_memory(length, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_PIECE", 16)
    monkeypatch.setattr(checksums, "_CHUNK", 64)
    data = np.random.default_rng(length).bytes(length)
    (tmp_path / "plain").write_bytes(data)
    (tmp_path / "headed").write_bytes(b"head" + data)
    with open(tmp_path / "plain", "rb") as plain, open(tmp_path / "headed", "rb") as headed:
        assert checksums.digest(plain.fileno()) == checksums.digest(data)
        assert checksums.checksum("key", headed.fileno(), 4) == checksums.checksum("key", data)
    changed = [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(length)]
    others = {data + b"\0", data[64:] + data[:64], *changed} - {data}
    assert checksums.digest(data) not in map(checksums.digest, others)
    assert checksums.checksum("key", data) not in [checksums.checksum("key", x) for x in others]
    assert checksums.checksum("key", data) != checksums.checksum("other", data)
