"""Reading a dump from Python. The other side is `compare/src/cli/serve.rs`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING, Any, Callable, cast

from tensortap._command import AnyPath, Error, binary, reply_to

if TYPE_CHECKING:
    import io

    import numpy.typing
    import torch


@dataclass(frozen=True)
class Value:
    """A tensor or a scalar. Statistics cover the finite elements, and are None if there are none."""

    name: str
    role: str
    _read: Callable[[], bytearray] = field(repr=False, compare=False)
    scalar: bool | int | float | str | None = None
    unreadable: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    nan: int = 0
    pos_inf: int = 0
    neg_inf: int = 0
    hash: str | None = None
    md5: str | None = None
    requires_grad: bool = False
    layout: str = ""
    storage: int = 0
    stored: bool = False

    def torch(self) -> torch.Tensor:
        import torch

        data, dtype = self._bytes(), getattr(torch, str(self.dtype))
        return torch.frombuffer(data, dtype=dtype).reshape(self.shape) if data else torch.empty(self.shape, dtype=dtype)

    def numpy(self) -> numpy.typing.NDArray[Any]:
        """Types that NumPy lacks are widened exactly; for float8 and complex32 that needs torch."""
        import numpy

        if self.dtype == "bfloat16":
            bits = numpy.frombuffer(self._bytes(), numpy.uint16).astype(numpy.uint32) << 16
            return bits.view(numpy.float32).reshape(self.shape)
        if str(self.dtype).startswith(("float8", "complex32")):
            import torch

            return self.torch().to(torch.complex64 if self.dtype == "complex32" else torch.float32).numpy()
        return numpy.frombuffer(self._bytes(), self.dtype).reshape(self.shape)

    def _bytes(self) -> bytearray:
        if not self.stored:
            raise Error(f"{self.name} has no stored tensor; record it with task 'tensor' or 'tensor_list'")
        return self._read()


@dataclass(frozen=True)
class Record:
    """A call, its backward or its parameters' gradients. `record["output.0"]` is one of its values."""

    name: str
    step: int
    rank: int
    kind: str
    phase: str
    module: str
    parent: str | None
    origin: str | None
    source: str
    recomputed: bool
    raised: bool
    stack: list[str] = field(repr=False)
    values: list[Value] = field(repr=False)
    # In a verl collector's dump, the stage; "data" for key data.
    stage: str | None = None

    def __getitem__(self, name: str) -> Value:
        """After several backward passes a name stands more than once in `values`, and this is the last."""
        values = {value.name: value for value in self.values}
        if name not in values:
            raise KeyError(f"{self.name} has no value {name!r}, only {', '.join(values)}")
        return values[name]


class Dump:
    """Iterating gives the records of each step and rank in turn, reading each only when it is reached."""

    def __init__(self, path: AnyPath) -> None:
        self._server = _Server(path)
        self._units: list[tuple[int, int]] = [(step, rank) for step, rank in self._server.greeting["units"]]
        self._read: dict[int, tuple[list[Record], list[str], list[str]]] = {}
        self.steps = sorted({step for step, _ in self._units})
        self.ranks = sorted({rank for _, rank in self._units})

    def __iter__(self) -> Iterator[Record]:
        for index in range(len(self._units)):
            yield from self._unit(index)[0]

    def __getitem__(self, name: str) -> Record:
        """The first record of exactly this name."""
        for record in self:
            if record.name == name:
                return record
        raise KeyError(f"no record is named {name!r}; find() takes a part of a name")

    @cached_property
    def records(self) -> list[Record]:
        return list(self)

    @property
    def gaps(self) -> list[str]:
        """Why the dump is incomplete."""
        of_units = [gap for index in range(len(self._units)) for gap in self._unit(index)[1]]
        return [*self._server.greeting["gaps"], *of_units]

    @property
    def unseen(self) -> list[str]:
        """The parts of the program that ran out of sight."""
        return [what for index in range(len(self._units)) for what in self._unit(index)[2]]

    @property
    def complete(self) -> bool:
        return not self.gaps

    def find(self, text: str = "", step: int | None = None, rank: int | None = None) -> list[Record]:
        """The records whose name holds `text`."""
        chosen = (
            index for index, unit in enumerate(self._units) if step in (None, unit[0]) and rank in (None, unit[1])
        )
        return [record for index in chosen for record in self._unit(index)[0] if text in record.name]

    def _unit(self, index: int) -> tuple[list[Record], list[str], list[str]]:
        if index not in self._read:
            unit, _ = self._server.ask(str(index))
            stacks: list[list[str]] = [[]]
            for frame, caller in unit.get("frames", ()):
                stacks.append([frame, *stacks[caller]])
            for record in unit["records"]:
                record["stack"] = stacks[record["stack"]]
                record["values"] = [self._value(index, value) for value in record["values"]]
            place: dict[str, Any] = {key: unit.get(key) for key in ("step", "rank", "stage")}
            records = [Record(**place, **record) for record in unit["records"]]
            self._read[index] = (records, unit["gaps"], unit["unseen"])
        return self._read[index]

    def _value(self, unit: int, fields: dict[str, Any]) -> Value:
        read = partial(self._server.read_bytes, f"{unit} {fields.pop('index')}")
        return Value(_read=read, **{**fields, "shape": tuple(fields.get("shape", ()))})


class _Server:
    def __init__(self, path: AnyPath) -> None:
        self._path, self._folder, self._lock = path, Path.cwd(), threading.Lock()
        self.greeting = self._start()
        # The process whose next line from the server answers its next request.
        self._in_step_with: int | None = os.getpid()

    def ask(self, request: str) -> tuple[dict[str, Any], bytearray]:
        """The reply, and the bytes that follow it."""
        with self._lock:
            # After Ctrl-C a reply is left in the pipe, and a forked child shares its parent's pipes.
            if self._in_step_with != os.getpid():
                self._restart()
            self._in_step_with = None
            self._requests.write(f"{request}\n".encode())
            self._requests.flush()
            reply = reply_to(self._replies.readline())
            data = bytearray(reply.get("bytes", 0))
            if self._replies.readinto(data) != len(data):
                raise Error("the tensortap command stopped in the middle of a tensor")
            self._in_step_with = os.getpid()
            return reply, data

    def read_bytes(self, request: str) -> bytearray:
        return self.ask(request)[1]

    def _start(self) -> dict[str, Any]:
        command: list[AnyPath] = [binary(), "serve", "--json", "--", self._path]
        # In its own session, so that Ctrl-C in a notebook or a shell does not end it.
        process = subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd=self._folder, start_new_session=True
        )
        self._requests = cast("io.BufferedWriter", process.stdin)
        self._replies = cast("io.BufferedReader", process.stdout)
        self._stop = weakref.finalize(self, _end, process)
        return reply_to(self._replies.readline())

    def _restart(self) -> None:
        self._stop()
        known = self.greeting["units"]
        # A running job only adds steps.
        if self._start()["units"][: len(known)] != known:
            raise Error(f"{self._path} has changed since it was loaded; load it again")


def _end(process: subprocess.Popen[bytes]) -> None:
    # Closing fails if a request is left that the server never took.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def load(path: AnyPath) -> Dump:
    """Opens a whole run, a step, a rank or the root of a verl collector."""
    return Dump(path)
