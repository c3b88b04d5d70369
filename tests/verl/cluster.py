"""A Ray cluster on the loopback address. It prints where it is, and lives until its input is closed."""

import sys
import tempfile

from ray._private.node import Node
from ray.cluster_utils import Cluster

# The tests need no API server, which is the part that looks for a cloud.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *_, **__: None

# The GPU is only a number that verl's scheduling asks for.
NODE = {"num_cpus": 12, "num_gpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}


def started(folder, attempts=4):
    """Ray gives a node 30 seconds, which no setting changes, and a busy machine may need more."""
    cluster = Cluster()
    try:
        cluster.add_node(node_ip_address="127.0.0.1", temp_dir=folder, **NODE)
    except Exception:
        if attempts == 1:
            raise
        return started(folder, attempts - 1)
    return cluster


# A socket's path must be short, and a test's folder is not. Ray stops the processes of every attempt at exit.
with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
    cluster = started(folder)
    try:
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
