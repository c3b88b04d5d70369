"""How long `config_check` takes on a usual log beside msprobe, and on logs of 2 GB beside reading them.

python benches/config_check.py [--msprobe PATH_OF_ITS_COMMAND]
"""

from __future__ import annotations

import argparse
import pprint
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

PREFIX = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
LARGE_BYTES = 2 * 10**9


def _config() -> str:
    """As many keys as verl 0.9 has."""
    group = {f"setting_{index}": [True, 1e-6, None, "token-mean", [0.9, 0.999]][index % 5] for index in range(19)}
    section = {f"role_{role}": {f"group_{index}": group for index in range(4)} for role in range(4)}
    tree = {"actor_rollout_ref": section, "critic": section, "trainer": section}
    return "".join(f"{PREFIX}{line}\n" for line in pprint.pformat(tree).splitlines())


def _steps(count: int) -> str:
    fields = " - ".join(f"actor/metric_{index}:0.123456789" for index in range(60))
    return "".join(f"{PREFIX}step:{step} - {fields}\n" for step in range(count))


def _seconds(command: list[str], folder: Path, runs: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode not in (0, 1, 3):
            raise SystemExit(done.stderr.decode())
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(runs))


def _peak_megabytes(command: list[str], folder: Path) -> float:
    """Sampled, since a child's own figure starts from the size of the Python that forked it."""
    peak = 0
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
            time.sleep(0.005)
    return peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--msprobe")
    peer = parser.parse_args().msprobe
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), _config()
        (folder / "usual.log").write_text(config + _steps(200))
        arguments = ["config_check", "-vc", "usual.log", "usual.log", "-o"]
        ours = _seconds(["tensortap", *arguments, "ours"], folder, 21)
        print(f"two usual logs: {ours * 1e3:.1f} ms")
        if peer:
            theirs = _seconds([peer, *arguments, "theirs"], folder, 3)
            same = len({(folder / name / "hyper_params_compare.csv").read_bytes() for name in ("ours", "theirs")}) == 1
            print(f"  msprobe: {theirs * 1e3:.0f} ms, {theirs / ours:.0f} times as long; the same CSV: {same}")

        fillers = {"metric lines": _steps(500), "one line": "x" * 10**6, "many configs": config}
        for name, filler in fillers.items():
            with (folder / "large.log").open("w") as file:
                file.write(config)
                file.writelines(filler for _ in range(LARGE_BYTES // len(filler)))
            command = ["tensortap", "config_check", "-vv", "large.log"]
            reading, ours = _seconds(["cat", "large.log"], folder, 3), _seconds(command, folder, 3)
            print(f"2 GB, {name}: {ours:.2f} s and {_peak_megabytes(command, folder):.0f} MB; cat {reading:.2f} s")


if __name__ == "__main__":
    main()
