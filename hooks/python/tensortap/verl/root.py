"""The folder that one run writes. The other side is `compare/src/read/collector.rs`."""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path

from tensortap.core.files import write_json
from tensortap.verl.log import alarm, logger
from tensortap.verl.settings import SWITCHES, Settings

_MANIFEST, _CONFIGURATIONS = "collector.json", "configurations.json"
_CONTENTS = (*SWITCHES, "data", "memory_snapshot", _CONFIGURATIONS, _MANIFEST)


class Root:
    def __init__(self, settings: Settings) -> None:
        self.path, self._settings = Path(settings.dump_path), settings
        self._gaps: list[str] = []
        if settings.enable_mock_inference and settings.dump_path == settings.mock_data_path:
            self.path = _unused(self.path, "replay")
            logger.warning(
                "The dump_path and mock_data_path in the configuration are the same. "
                "The saved run stays as it is, and this one writes to %s",
                self.path,
            )

    def begin(self) -> None:
        """What an earlier run left must not pass for this run's."""
        if (self.path / _MANIFEST).exists():
            aside = _unused(self.path, "earlier")
            aside.mkdir(0o750)
            for name in _CONTENTS:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
            logger.warning("An earlier run is in the way: it was moved to %s", aside)
        self._write_manifest()

    def write_configurations(self, config: object) -> None:
        write_json(self.path / _CONFIGURATIONS, config)

    def add_gap(self, why: str) -> None:
        """Says that something that was asked for is not in the dump, so that no comparison passes without it."""
        if why not in self._gaps:
            self._gaps.append(why)
            alarm(why)
            try:
                self._write_manifest()
            except OSError as error:
                alarm(f"the dump could not be marked as incomplete: {error}")

    def _write_manifest(self) -> None:
        write_json(self.path / _MANIFEST, {**dataclasses.asdict(self._settings), "gaps": self._gaps})


def _unused(folder: Path, prefix: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := folder / f"{prefix}{number}").exists())
