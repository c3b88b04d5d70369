"""Times every feature, beside msprobe where it has one, and prints the tables of docs/performance.md.

`make bench` installs what this needs: tensortap, msprobe, and a torch that msprobe accepts. It also needs Chromium,
7 GB of memory and 16 GB of room in the temporary folder.
"""

from __future__ import annotations

import argparse
import importlib
import tempfile
from pathlib import Path

SUITES = ("torch_steps", "c_api", "preload", "commands", "scale", "page", "logs", "key_data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    for suite in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            importlib.import_module(suite).measure(Path(scratch))


if __name__ == "__main__":
    main()
