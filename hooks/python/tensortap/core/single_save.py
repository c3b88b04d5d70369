from __future__ import annotations

import multiprocessing.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from tensortap.core.files import write_json

if TYPE_CHECKING:
    from tensortap._command import AnyPath
    from tensortap.core.key_data import KeyData


class SingleSave:
    """Saves values by tag, with their own dtypes. A process has one at a time, so its methods work on the class too.

    Constructing it again with the same path gives the same saver. Another path ends the run and begins another.
    """

    _instance: ClassVar[SingleSave | None] = None
    dump_path: Path
    _step: int
    _pid: int
    _data: KeyData

    def __new__(cls, dump_path: AnyPath, fmk: str = "pytorch") -> SingleSave:
        if fmk != "pytorch":
            raise ValueError(f"fmk={fmk!r} is not supported; tensortap saves from 'pytorch'")
        path, previous = Path(dump_path).resolve(), SingleSave._instance
        if previous is not None:
            if previous.dump_path == path:
                return previous
            previous._data.finish()
        self = SingleSave._instance = super().__new__(cls)
        self.dump_path, self._step = path, 0
        self._open()
        return self

    @classmethod
    def save(cls, data: Mapping[str, object]) -> None:
        """Each value is a tensor, an array, a number, or a list or dict of those. Each tag counts its micro steps."""
        cls.save_ex(data)

    @classmethod
    def save_ex(cls, data: Mapping[str, object], micro_batch: int | None = None) -> None:
        """As `save`, with the number of the micro step."""
        from tensortap.pytorch.recorder import checked_count

        if not isinstance(data, Mapping) or not all(isinstance(tag, str) and tag for tag in data):
            raise TypeError("data must be a dict whose keys are tags, such as {'responses': tensor}")
        cls._current()._data.save(data, None if micro_batch is None else checked_count("micro_batch", micro_batch))

    @classmethod
    def step(cls) -> None:
        """Ends the current step and begins the next."""
        self = cls._current()
        self._step += 1
        self._data.go_to(self._step)

    @classmethod
    def save_config(cls, data: object) -> None:
        """Writes `<dump_path>/configurations.json`."""
        write_json(cls._current().dump_path / "configurations.json", data)

    @classmethod
    def _current(cls) -> SingleSave:
        self = SingleSave._instance
        if self is None:
            raise RuntimeError("construct a SingleSave first: SingleSave('dump_path')")
        if self._pid != os.getpid():
            self._open()
        return self

    def _open(self) -> None:
        # Here, so that comparing needs no torch.
        from tensortap.core.key_data import KeyData

        self._pid, self._data = os.getpid(), KeyData(self.dump_path)
        self._data.go_to(self._step)
        # multiprocessing's children leave without running atexit.
        multiprocessing.util.Finalize(None, self._data.finish, exitpriority=100)
