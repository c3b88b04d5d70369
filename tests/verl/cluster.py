"""A Ray cluster on the loopback address. It prints where it is, and lives until its input is closed."""

import sys
import tempfile

from ray._private.node import Node
from ray.cluster_utils import Cluster

# The tests need no API server, which is the part that looks for a cloud.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *_, **__: None

# A socket's path must be short, and a test's folder is not.
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    cluster = Cluster()
    try:
        # The GPU is only a number that verl's scheduling asks for.
        sizes = {"num_cpus": 12, "num_gpus": 1, "object_store_memory": 80 << 20}
        cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, temp_dir=folder, **sizes)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
