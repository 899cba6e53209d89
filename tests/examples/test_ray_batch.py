"""Batch inference on a local Ray cluster."""

import csv
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.importers.tflite.builder import GraphBuilder, options

HERE = Path(__file__).parent
COLOURS = ("red", "lime", "blue")


@pytest.mark.skipif(not find_spec("ray"), reason="needs ray[data]")
def test_actors_classify_a_folder(tmp_path):
    g = GraphBuilder()
    x = g.input(np.zeros((1, 4, 4, 3), np.uint8), scale=1)
    g.output(
        g.add("REDUCE_MAX", [x, g.constant([1, 2])], g.tensor("uint8", scale=1), options("Reducer"))
    )
    (tmp_path / "colours.tflite").write_bytes(g.build())
    (tmp_path / "labels.txt").write_text("\n".join(COLOURS))
    (tmp_path / "photos").mkdir()
    expected = {f"{n}.png": COLOURS[n % 3] for n in range(7)}
    for name, colour in expected.items():
        Image.new("RGB", (9, 7), colour).save(tmp_path / "photos" / name)

    paths = [tmp_path / name for name in ("colours.tflite", "photos", "labels.txt", "answers")]
    example = HERE.parents[1] / "examples" / "ray_batch.py"
    command = [sys.executable, HERE / "on_local_ray.py", example, *paths, "--actors", "1"]
    # Ray keeps a token in the home folder.
    subprocess.run(command, check=True, env={**os.environ, "HOME": str(tmp_path)}, timeout=600)

    tables = [csv.DictReader(path.read_text().splitlines()) for path in paths[-1].glob("*.csv")]
    assert {Path(row["path"]).name: row["label"] for table in tables for row in table} == expected
