import numpy as np
import pytest

import edgefuse as ef
from edgefuse.importers import Request, open_model
from tests.importers.tflite.test_models import photo


def metadata_of(data):
    return open_model(memoryview(data), Request()).metadata


@pytest.fixture
def classifier(models):
    return (models / "mobilenet_v1_025_128_uint8.tflite").read_bytes()


def test_labels_and_normalisation(models, classifier):
    found = metadata_of(classifier)
    assert (found["mean"], found["std"], len(found["labels"])) == ([127.5], [127.5], 1001)
    cat = photo(models / "chelsea_cat.png", (1, 128, 128, 3), np.dtype(np.uint8))
    (scores,) = ef.load(classifier, "reference").run([cat]).values()
    assert "cat" in found["labels"][scores.argmax()]


def test_a_file_without_metadata(models):
    assert metadata_of((models / "mlperf_kws_int8.tflite").read_bytes()) == {}


def test_a_lost_archive_loses_only_the_labels(classifier):
    found = metadata_of(classifier[: classifier.rindex(b"PK\3\4")])
    assert "labels" not in found
    assert found["mean"] == [127.5]


def test_damaged_labels_are_an_error_and_the_model_still_loads(classifier):
    damaged = classifier.replace(b"goldfish", b"g0ldfish")
    with pytest.raises(ef.ModelError, match="labels packed in the model are damaged"):
        metadata_of(damaged)
    assert ef.load(damaged, "reference").outputs[0].shape == (1, 1001)
