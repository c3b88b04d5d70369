"""Compares dumps that sit on each node's own disk, without copying them.

    python examples/compare_with_ray.py /local/dump/npu /local/dump/gpu

Each node compares the ranks that it holds, and only its share of the answer travels. The node needs
`tensortap` on its PATH, and both runs' dumps of a rank. Flags that this script does not know go to
`tensortap compare` on the nodes, where the rows stay.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def compare_here(target: str, golden: str, flags: list[str]) -> bytes | None:
    """This node's share, or None if it holds neither dump."""
    if not (Path(target).exists() or Path(golden).exists()):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        share = Path(scratch, "share")
        command = ["tensortap", "compare", target, golden, "--save-share", str(share), *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return share.read_bytes()


def gather(target: str, golden: str, flags: list[str]) -> list[bytes]:
    def start(node: str) -> ray.ObjectRef[bytes | None]:
        # No CPU is reserved: a job that holds them all would keep the task waiting for ever.
        placed = ray.remote(compare_here).options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        )
        return placed.remote(target, golden, flags)

    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return [share for share in ray.get([start(node) for node in nodes]) if share]


def merge(shares: list[bytes], flags: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"share{number}") for number in range(len(shares))]
        for file, share in zip(files, shares):
            file.write_bytes(share)
        return subprocess.run(["tensortap", "compare", *flags, "--merge", *map(str, files)], check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("golden")
    parser.add_argument("--address", default="auto", help="of the Ray cluster")
    parser.add_argument("--rank", help="such as 0,5-7")
    parser.add_argument("--step", help="such as 0,5-7")
    parser.add_argument("--json", action="store_true")
    options, flags = parser.parse_known_args()
    selection = [f"--{name}={vars(options)[name]}" for name in ("rank", "step") if vars(options)[name]]

    try:
        ray.init(options.address, log_to_driver=False)
        shares = gather(options.target, options.golden, flags + selection)
        if not shares:
            parser.error(f"no node holds {options.target} or {options.golden}")
        return merge(shares, selection + ["--json"] * options.json)
    except (ray.exceptions.RayError, OSError) as error:
        # Not Python's status of 1, which would mean that a fault was found.
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
