"""The extension in `hooks/torch`. Each method returns once the tensors that it was given have been read,
or their reading is on their device's stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensortap._native import Identity, Session

VERSION: str

def device_constants() -> dict[str, Any]:
    """The signs, keys and sizes of the format that a device needs."""

def is_plain_npu_format(format: int) -> bool: ...

class Region:
    """The part of the autograd graph that a call is making."""

class Tap:
    # Hooks outlive a stop on graphs and on other threads, so each asks this first.
    active: bool
    def __init__(self, session: Session) -> None: ...
    def begin(
        self,
        identity: Identity,
        phase: int,
        parent: int,
        stack: int,
        recomputed: bool = False,
        origin: int = 0,
        compute: torch.dtype | None = None,
    ) -> int:
        """Returns the call, in which bit `role` is set for each role that is wanted; or 0."""
    def send(self, call: int, role: int, named: Mapping[str, object], outcome: int = 0) -> None: ...
    def send_arguments(
        self,
        call: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        unread: int,
        unread_keywords: Sequence[str],
        is_last: bool,
    ) -> None: ...
    def enter(
        self, call: int, args: tuple[Any, ...], kwargs: dict[str, Any], builds_graph: bool, outer: Region | None
    ) -> Region | None:
        """Records a boundary's inputs. Returns a region if its gradients are to be recorded."""
    def leave(self, call: int, result: object, region: Region | None = None, outer: Region | None = None) -> None:
        """Records the results and ends the call. With a region, it hooks the call's gradients."""
    def watch_gradients(self, call: int, value: object) -> None:
        """Records the whole gradient of each tensor in a value, once."""
    def flush_gradients(self) -> None:
        """Records input gradients that are still waiting for a branch that backward never took."""
