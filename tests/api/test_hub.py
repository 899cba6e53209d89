"""Addresses on the Hugging Face Hub, with a folder in the place of the Hub."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import edgefuse as ef
from tests.api.files import WIDTH, perceptron
from tests.backends import assert_matches

ADDRESSES = {
    "hf://a/b/m.onnx": ("model", None, "m.onnx"),
    "hf://a/b@v2/onnx/m.onnx": ("model", "v2", "onnx/m.onnx"),
    "hf://a/b/m@2x.onnx": ("model", None, "m@2x.onnx"),
    "hf://a/b@refs/pr/3/m.onnx": ("model", "refs/pr/3", "m.onnx"),
    "hf://a/b@refs%2Fpr%2F3/onnx/m.onnx": ("model", "refs/pr/3", "onnx/m.onnx"),
    "hf://a/b@work%2Fint8/m.onnx": ("model", "work/int8", "m.onnx"),
    "hf://models/a/b/m.onnx": ("model", None, "m.onnx"),
    "hf://datasets/a/b@refs/convert/onnx/x/m.onnx": ("dataset", "refs/convert/onnx", "x/m.onnx"),
    "hf://spaces/a/b@main/m.onnx": ("space", "main", "m.onnx"),
}


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The downloads so far. Each copies a file from `remote` to `local`."""
    downloads = []

    def hf_hub_download(repository, name, *, repo_type, revision):
        downloads.append((repository, repo_type, revision, name))
        local = tmp_path / "local" / name
        local.parent.mkdir(parents=True, exist_ok=True)
        local.write_bytes((tmp_path / "remote" / name).read_bytes())
        return str(local)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    return downloads


def publish(path):
    model, function = perceptron(4)
    path.parent.mkdir(parents=True)
    onnx.save(model, path, save_as_external_data=True, location="w.bin")
    return function


@pytest.mark.parametrize("address", ADDRESSES)
def test_a_model_comes_with_the_external_data_beside_it(address, asked, tmp_path):
    kind, revision, name = ADDRESSES[address]
    function = publish(tmp_path / "remote" / name)
    x = np.random.default_rng(0).standard_normal((4, WIDTH), np.float32)
    assert_matches(ef.load(address, "reference").run([x])["y"], function(x))
    weights = name.removesuffix(name.rpartition("/")[2]) + "w.bin"
    assert asked == [("a/b", kind, revision, name), ("a/b", kind, revision, weights)]


def test_a_missing_file_is_named(asked, tmp_path):
    with pytest.raises(ef.ModelError, match=r"cannot download hf://a/b/none\.onnx"):
        ef.load("hf://a/b/none.onnx")
    publish(tmp_path / "remote/m.onnx")
    (tmp_path / "remote/w.bin").unlink()
    with pytest.raises(ef.ModelError, match=r"cannot download w\.bin, the external data of hf:"):
        ef.load("hf://a/b/m.onnx")


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://", ""),
        ("hf://a/b", "names no file"),
        ("hf://datasets/a/b", "names no file"),
        ("hf://a/b@refs/pr/3", "names no file"),
        ("hf://a/b@/m.onnx", "revision"),
        ("hf://dataset/a/b/m.onnx", "plural"),
        ("hf://buckets/a/b/m.onnx", "bucket"),
    ],
)
def test_an_address_of_no_file_downloads_nothing(address, cause, asked):
    with pytest.raises(ef.InputError, match=f"not of the form hf://owner/repo/file: .*{cause}"):
        ef.load(address)
    assert not asked


def test_a_client_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("edgefuse.source.hub.huggingface_hub", SimpleNamespace(__version__="0.36"))
    with pytest.raises(ef.ModelError, match=r"needs huggingface-hub 1\.16, and this is 0\.36"):
        ef.load("hf://owner/repo/model.onnx")
