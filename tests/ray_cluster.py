"""A Ray cluster on the loopback address, which a busy machine makes slow and no more.

As a program, it starts a node in each folder that it is given, prints its address, and lives until its input is closed.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    # Or Ray kills its tasks when other programs fill the machine's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "100",
    "RAY_gcs_server_port_wait_time_s": "600",
    "RAY_gcs_server_request_timeout_seconds": "600",
}


@contextlib.contextmanager
def running(home, folders, environment, **resources):
    """Gives the environment for a program that is to use the cluster."""
    # Without this file, Ray asks the clouds' metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "ray").mkdir()
    environment = {**environment, **SETTINGS, "HOME": str(home), "RAY_TMPDIR": str(home)}
    environment.pop("RAY_ADDRESS", None)
    command = [sys.executable, __file__, json.dumps(resources), *folders]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), address
        yield {**environment, "RAY_ADDRESS": address}


def serve(resources, *folders):
    import ray._private.services as services
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The tests need no API server, which is the part that looks for a cloud.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    # Ray gives a node 30 seconds to appear, which no setting changes. It checks the time only after this has failed.
    services.get_node = functools.partial(patiently, services.get_node)
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20, "include_dashboard": False}
    # A socket's path must be short, and a test's folder is not.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        cluster = Cluster()
        try:
            for folder in folders:
                os.chdir(folder)
                cluster.add_node(temp_dir=scratch, **node, **json.loads(resources))
            print(cluster.address, flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()


def patiently(ask, *arguments):
    for _ in range(6000):
        with contextlib.suppress(RuntimeError):
            return ask(*arguments)
        time.sleep(0.1)
    return ask(*arguments)


if __name__ == "__main__":
    serve(*sys.argv[1:])
