"""Writing named values to `<dump_path>/data`, which is an ordinary dump of saved records."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

from tensortap._native import ATTRIBUTE, FORWARD, OUTPUT, RETURNED, SAVED, Session
from tensortap._tap import Tap
from tensortap.pytorch.uncommon import unobserved


class KeyData:
    def __init__(self, dump_path: Path, rank: int | None = None) -> None:
        """Without `rank`, it is the one that torch.distributed gives."""
        self._session = Session.open(None, {"dump_path": dump_path / "data", "level": "debug", "task": "tensor"})
        self._tap, self._rank = Tap(self._session), rank

    def save(self, values: Mapping[str, object], micro_step: int | None = None) -> None:
        """Without `micro_step`, each tag counts its own from 0."""
        session, tap = self._session, self._tap
        if self._rank is not None:
            session.set_rank(self._rank, 0)
        elif dist.is_available() and dist.is_initialized():
            session.set_rank(dist.get_rank(), dist.get_world_size())
        session.start()
        try:
            for tag, value in values.items():
                tensors = dict(self._tensors(tag, value, ""))
                call = tap.begin((SAVED, session.texts[tag], 0, 0), FORWARD, 0, 0)
                tap.send(call, ATTRIBUTE, {"micro_step": micro_step})
                tap.send(call, OUTPUT, tensors, RETURNED)
        finally:
            session.stop()
        session.flush()

    def go_to(self, step: int) -> None:
        """Returns once the step before can be read as complete, since Ray kills its actors without an exit."""
        self._session.set_step(step)
        self._session.flush()

    def finish(self) -> None:
        self._session.finish()

    def _tensors(self, tag: str, value: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor with its index or key. Those of nested containers are joined by dots."""
        if isinstance(value, torch.Tensor) and value.is_nested:
            value = value.unbind()
        if isinstance(value, torch.Tensor):
            yield path or "0", value
        elif (array := _as_array(value)) is not None:
            with unobserved():
                tensor = torch.from_numpy(array)
            yield path or "0", tensor
        elif isinstance(value, (Mapping, list, tuple)):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._tensors(tag, item, f"{path}.{key}" if path else str(key))
        elif value is not None:
            place = f"{tag}.{path}" if path else tag
            self._session.add_gap(f"{place} was not saved: it is a {type(value).__name__}, and not numbers")


def _as_array(value: object) -> numpy.typing.NDArray[numpy.generic] | None:
    items = value if isinstance(value, (list, tuple)) else [value]
    if isinstance(value, numpy.ndarray) or all(isinstance(item, (numbers.Number, numpy.bool_)) for item in items):
        array = numpy.asarray(value)
        return array.astype(array.dtype.newbyteorder("="), order="C") if array.dtype.kind in "biufc" else None
    return None
