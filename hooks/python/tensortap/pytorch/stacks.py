"""Call stacks, interned so that a place met again costs one dictionary look-up."""

from __future__ import annotations

import inspect
import linecache
from pathlib import Path
from types import CodeType, FrameType

import torch

from tensortap._native import Session

_OURS = f"{Path(__file__).parents[1]}/"
_TORCH = f"{Path(torch.__file__).parent}/"
_MODULE_PLUMBING = ("_wrapped_call_impl", "_call_impl", "inner")


class Stacks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[tuple[int, ...], int] = {}
        # The keys hold ids, as hashing code is slow. These references keep the ids from being reused.
        self._code: dict[int, CodeType] = {}

    def at(self, frame: FrameType | None, anchor: FrameType | None, anchor_stack: int) -> int:
        """The id of the stack that ends in `frame`. Only frames above `anchor`, whose stack is known, are read."""
        places, current = [anchor_stack], frame
        while current is not anchor and current is not None:
            places += (id(current.f_code), current.f_lasti)
            current = current.f_back
        key = tuple(places)
        stack = self._known.get(key)
        if stack is None:
            stack = self._known[key] = self._intern(frame, current, anchor_stack if current else 0)
        return stack

    def definition(self, function: object) -> int:
        """The id of a frame at the head of `function`, or 0 if it is not written in Python."""
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        return self._frame(0, code, code.co_firstlineno) if code else 0

    def _intern(self, frame: FrameType | None, anchor: FrameType | None, stack: int) -> int:
        frames = []
        while frame is not anchor and frame is not None:
            frames.append(frame)
            frame = frame.f_back
        for frame in reversed(frames):
            code = self._code[id(frame.f_code)] = frame.f_code
            is_plumbing = code.co_name in _MODULE_PLUMBING and code.co_filename.startswith(_TORCH)
            if not is_plumbing and not code.co_filename.startswith(_OURS):
                stack = self._frame(stack, code, frame.f_lineno or 0)
        return stack

    def _frame(self, caller: int, code: CodeType, line: int) -> int:
        file = code.co_filename
        text = linecache.getline(file, line).strip()
        # Torch's deprecated functions are called through a wrapper of typing_extensions.
        is_internal = file.startswith(_TORCH) or file.endswith("/typing_extensions.py")
        return self._session.frame(caller, file, line, code.co_name, text, internal=is_internal)
