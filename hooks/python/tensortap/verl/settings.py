"""`precision_collector.yaml`."""

from __future__ import annotations

import dataclasses
import difflib
from pathlib import Path
from typing import Any

import yaml

from tensortap._native import Session

GENERATE, LOG_PROB, UPDATE = "actor_generate_sequences", "actor_compute_log_prob", "actor_update"
REFERENCE, VALUES, CRITIC_UPDATE = "reference_compute_log_prob", "critic_compute_values", "critic_update"
SWITCHES = {
    GENERATE: "actor_infer_dump",
    LOG_PROB: "actor_train_dump",
    REFERENCE: "reference_dump",
    VALUES: "critic_train_dump",
    CRITIC_UPDATE: "critic_train_dump",
    UPDATE: "actor_train_dump",
}
# The second is MindSpeed-RL's name for it.
_SECTIONS = ("precision_collector", "msprobe_config")
_RANGES = ("step", "token_range", "mock_step")
_UNLIMITED = 2**32 - 1
_KINDS = {bool: "True or False", int: "a whole number", str: "text"}


@dataclasses.dataclass
class Settings:
    msprobe: bool = False
    dump_path: str = "./collector_save_path"
    configurations_dump: bool = False
    key_data_dump: bool = False
    actor_infer_dump: bool = False
    actor_train_dump: bool = False
    reference_dump: bool = False
    critic_train_dump: bool = False
    memory_dump: bool = False
    step_start: int = 0
    step_end: int = 0
    token_range_start: int = 0
    token_range_end: int = 0
    level: str = "L0"
    task: str = "statistics"
    enable_mock_inference: bool = False
    mock_random_seed: int | None = None
    mock_data_path: str = "./collector_saved_path"
    mock_step_start: int = 0
    mock_step_end: int = 0

    @classmethod
    def read(cls, path: Path, folder: Path) -> Settings:
        """The paths in the file are relative to `folder`."""
        try:
            self = cls(**_checked_keys(yaml.safe_load(path.read_bytes())))
            for name in _RANGES:
                self._check_range(name)
            Session.open(None, {"level": self.level, "task": self.task})
        except OSError as error:
            raise ValueError(f"{path}: {error.strerror}. It must be on the node that runs the trainer") from None
        except (yaml.YAMLError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
        self.dump_path, self.mock_data_path = (
            str((folder / Path(given).expanduser()).resolve()) for given in (self.dump_path, self.mock_data_path)
        )
        return self

    def span(self, name: str) -> range:
        """One of the inclusive ranges. -1 leaves that end open."""
        start, end = getattr(self, f"{name}_start"), getattr(self, f"{name}_end")
        return range(max(start, 0), (_UNLIMITED if end == -1 else min(end, _UNLIMITED)) + 1)

    def dumps(self, stage: str) -> bool:
        return bool(getattr(self, SWITCHES[stage])) and not (stage == GENERATE and self.enable_mock_inference)

    def _check_range(self, name: str) -> None:
        start, end = getattr(self, f"{name}_start"), getattr(self, f"{name}_end")
        if start < -1 or not self.span(name):
            raise ValueError(f"{name}_start is {start} and {name}_end is {end}; give a rising range from 0, or -1")


def _checked_keys(document: Any) -> dict[str, Any]:
    sections = [document[name] for name in _SECTIONS if name in document] if isinstance(document, dict) else []
    if not sections or not isinstance(sections[0], dict):
        raise ValueError(f"it has no section `{_SECTIONS[0]}:` with keys indented below it")
    defaults = dataclasses.asdict(Settings())
    # The usual template writes None, which to YAML is text.
    keys = {key: value for key, value in sections[0].items() if value not in (None, "None")}
    for key, value in keys.items():
        if key not in defaults:
            close = difflib.get_close_matches(str(key), defaults, 1)
            raise ValueError(
                f"`{key}` is not a key of the collector" + "".join(f"; did you mean `{k}`?" for k in close)
            )
        kind = int if defaults[key] is None else type(defaults[key])
        if type(value) is not kind:
            raise ValueError(f"`{key}` must be {_KINDS[kind]}, not {value!r}")
    return keys
