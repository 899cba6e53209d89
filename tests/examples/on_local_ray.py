"""Runs an example on a Ray cluster of its own, which talks to nothing beyond loopback.

usage: on_local_ray.py EXAMPLE ARGUMENT...
"""

import os
import runpy
import sys
import tempfile
from unittest import mock

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Despite its name, this is Ray's switch for listening on loopback alone, on any system.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
from ray._private.node import Node

# The folder holds sockets, whose paths must be short.
with tempfile.TemporaryDirectory(prefix="ray") as folder:
    # Even with no dashboard and no usage statistics, Ray's API server asks the metadata addresses
    # of three clouds where it is running. Ray Data does without that server.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=folder,
        )
    try:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        ray.shutdown()
