"""The few files that Python writes itself. They hold training data, so they are as private as the library's."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path


def write_private(path: Path, content: bytes) -> None:
    """A reader sees the whole file or none of it."""
    for folder in reversed(path.parents):
        folder.mkdir(0o750, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.touch(0o640)
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=4, ensure_ascii=False, default=_plain)
    write_private(path, f"{text}\n".encode(errors="backslashreplace"))


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
