"""Runs an example on a Ray cluster of its own, which talks to nothing beyond loopback.

usage: on_local_ray.py EXAMPLE ARGUMENT...
"""

import os
import runpy
import socket
import sys
import tempfile
from unittest import mock

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Despite its name, this is Ray's switch for listening on loopback alone, on any system.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
from ray import _raylet
from ray._private.node import Node


def start_raylet(node, *arguments, start=Node.start_raylet, **keywords):
    """The raylet gives its agents 15 s to name their ports, and a busy machine needs longer."""
    for unused in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        name = getattr(_raylet, f"{unused}_PORT_NAME")
        _raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        node._ray_params.runtime_env_agent_port = probe.getsockname()[1]
    start(node, *arguments, **keywords)


# The folder holds sockets, whose paths must be short.
with tempfile.TemporaryDirectory(prefix="ray") as folder:
    # Even with no dashboard and no usage statistics, Ray's API server asks the metadata addresses
    # of three clouds where it is running. Ray Data does without that server.
    with mock.patch.multiple(Node, start_api_server=mock.DEFAULT, start_raylet=start_raylet):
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
