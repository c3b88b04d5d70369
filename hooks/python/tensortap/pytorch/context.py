"""What every hook shares: the session, and which calls are under way on this thread."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from tensortap._native import Session
from tensortap.pytorch.stacks import Stacks
from tensortap.pytorch.tensors import DTYPE_CODES
from tensortap.pytorch.values import Values

_is_autocasting = torch._C._is_any_autocast_enabled


class Scope:
    """A call that is under way and may enclose others."""

    __slots__ = ("call", "frame", "inner_exits", "phase", "stack")

    def __init__(self, call: int, phase: int, frame: FrameType | None, stack: int) -> None:
        self.call, self.phase = call, phase
        # Stacks inside the scope are read only as far as this frame.
        self.frame, self.stack = frame, stack
        # For each autograd node that an inner call returned, the edges by which its gradient leaves that call.
        self.inner_exits: dict[Any, Any] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes = [Scope(0, 0, None, 0)]
        self.muted = 0


class Context:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.values = Values(session)
        self.stacks = Stacks(session)
        self.thread = _Thread()
        # Hooks outlive a stop on graphs and on other threads, so each asks this first.
        self.active = False
        self._told: set[str] = set()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Leaves out whatever this thread runs in the block."""
        self.thread.muted += 1
        try:
            yield
        finally:
            self.thread.muted -= 1

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """For hooks that run seldom; the others spell out `try`, which is free."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """A failure to capture is never the program's problem: it goes on, and the dump says what happened."""
        place = traceback.extract_tb(error.__traceback__)[-1]
        why = f"capture failed at {place.filename}:{place.lineno}: {type(error).__name__}: {error}"
        if self._is_news(f"{place.filename}:{place.lineno}"):
            self.session.add_gap(why)

    def unseen(self, what: str) -> None:
        if self._is_news(what):
            self.session.add_unseen(what)

    def end_step(self) -> None:
        self._told.clear()

    def _is_news(self, key: str) -> bool:
        is_news = key not in self._told
        self._told.add(key)
        return is_news


def autocast_code() -> int:
    """The dtype that autocast computes in, or 0."""
    if _is_autocasting():
        for device in ("cpu", "cuda", "xpu", torch._C._get_privateuse1_backend_name()):
            if torch.is_autocast_enabled(device):
                return DTYPE_CODES[torch.get_autocast_dtype(device)]
    return 0
