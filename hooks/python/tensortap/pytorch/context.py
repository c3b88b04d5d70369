"""What every hook shares: the session, and which calls are under way on this thread."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

import torch

from tensortap._native import FORWARD, Session
from tensortap._tap import Region, Tap
from tensortap.pytorch.stacks import Stacks


class Scope:
    """A call that is under way and may enclose others."""

    __slots__ = ("call", "frame", "phase", "region", "stack", "task")

    def __init__(self, call: int, phase: int, frame: FrameType | None, stack: int, task: int = -1) -> None:
        self.call, self.phase = call, phase
        # The backward pass during which it began, if any.
        self.task = task
        # Stacks inside the scope are read only as far as this frame.
        self.frame, self.stack = frame, stack
        self.region: Region | None = None

    @classmethod
    def outermost(cls) -> Scope:
        return cls(0, FORWARD, None, 0)

    def encloses(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        # Stands for the program when no module is running, or for the optimizer.
        self.outside = Scope.outermost()
        self.muted = 0
        # Whether a module is running that was called while capture was paused.
        self.is_in_paused_call = False


class Context:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.tap = Tap(session)
        self.stacks = Stacks(session)
        self.thread = _Thread()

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
        self.session.add_gap(f"capture failed at {place.filename}:{place.lineno}: {type(error).__name__}: {error}")


def autocast_dtype() -> torch.dtype | None:
    for device in ("cpu", "cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return None
