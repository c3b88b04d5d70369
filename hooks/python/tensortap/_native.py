"""The calls into libtensortap.so. The other side of them is `ffi/src/binding.rs`."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import weakref
from collections import defaultdict
from collections.abc import Mapping
from ctypes import c_bool, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensortap._tap import VERSION

if TYPE_CHECKING:
    from tensortap._command import AnyPath

# Plain numbers, since enums are slow where these are used.
MODULE, FUNCTION, OPERATOR, COLLECTIVE, OPTIMIZER, SAVED = range(6)
FORWARD, BACKWARD, OPTIMIZING = range(3)
INPUT, PARAMETER, BUFFER, OUTPUT, GRAD_OUTPUT, GRAD_INPUT, PARAMETER_GRAD, ATTRIBUTE = range(8)
RUNNING, RETURNED, RAISED = range(3)
_FACT, _UNSEEN, _GAP, _WARNING = range(4)
_MAX_NOTES_PER_STEP = 100

# A kind of call, and the ids of its name, class and definition.
Identity = tuple[int, int, int, int]

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "open": (c_void_p, c_char_p, c_char_p),
    "close": (None, c_void_p),
    "set_rank": (None, c_void_p, c_uint32, c_uint32),
    "start": (None, c_void_p),
    "stop": (None, c_void_p),
    "is_recording": (c_bool, c_void_p),
    "step": (None, c_void_p),
    "set_step": (None, c_void_p, c_uint64),
    "flush": (None, c_void_p),
    "binding_reopen": (c_void_p, c_void_p),
    "binding_is_step_selected": (c_bool, c_void_p),
    "binding_finish": (None, c_void_p),
    "binding_settings": (c_char_p, c_void_p),
    "binding_text": (c_uint32, c_void_p, c_char_p),
    "binding_frame": (c_uint32, c_void_p, c_uint32, c_uint32, c_uint32, c_uint32, c_uint32, c_bool),
    "binding_note": (None, c_void_p, c_uint32, c_char_p, c_char_p),
    "binding_entries": (c_void_p,),
}


@functools.cache
def _library() -> dict[str, Any]:
    try:
        # A preloaded copy and a second one would be two runtimes.
        library = ctypes.CDLL("libtensortap.so", os.RTLD_NOLOAD)
    except OSError:
        library = ctypes.CDLL(str(next(Path(__file__).parent.glob("libtensortap*.so"))))
    functions = {name: ctypes.CFUNCTYPE(*types)((f"tensortap_{name}", library)) for name, types in _SIGNATURES.items()}
    if (version := functions["version"]().decode()) != VERSION:
        raise ImportError(f"libtensortap.so {version} is preloaded, and this package is {VERSION}; use one version")
    return functions


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class Texts(dict[str, int]):
    """Gives any text its id."""

    _REMEMBERED = 1 << 17

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __missing__(self, text: str) -> int:
        if len(self) >= self._REMEMBERED:
            self.clear()
        number: int = _library()["binding_text"](self._pointer, _encode(text))
        self[text] = number
        return number


class Session:
    def __init__(self, pointer: int | None) -> None:
        library = _library()
        if not pointer:
            raise ValueError(library["last_error"]().decode())
        self._pointer = pointer
        self.addresses: tuple[int, int] = (pointer, library["binding_entries"]())
        self.texts = Texts(pointer)
        # By kind, so that no number of notes crowds out a gap.
        self._noted: defaultdict[int, set[str]] = defaultdict(set)
        # Not at exit, when hooks may still run; the library finishes open sessions itself.
        weakref.finalize(self, library["close"], pointer).atexit = False

    @classmethod
    def open(cls, config_path: AnyPath | None, overrides: Mapping[str, object]) -> Session:
        path = None if config_path is None else os.fsencode(config_path)
        return cls(_library()["open"](path, json.dumps(overrides, default=_plain).encode()))

    def reopened(self) -> Session:
        return Session(self._call("binding_reopen"))

    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self._call("binding_settings")))

    def set_rank(self, rank: int, world_size: int) -> None:
        self._call("set_rank", rank, world_size)

    def start(self) -> None:
        self._call("start")

    def stop(self) -> None:
        self._call("stop")

    def is_recording(self) -> bool:
        return bool(self._call("is_recording"))

    def is_step_selected(self) -> bool:
        return bool(self._call("binding_is_step_selected"))

    def step(self) -> None:
        self._noted.clear()
        self._call("step")

    def set_step(self, step: int) -> None:
        self._noted.clear()
        self._call("set_step", step)

    def flush(self) -> None:
        self._call("flush")

    def finish(self) -> None:
        self._call("binding_finish")

    def frame(self, caller: int, file: str, line: int, function: str, code: str, internal: bool) -> int:
        texts = self.texts
        return int(self._call("binding_frame", caller, texts[file], line, texts[function], texts[code], internal))

    def add_fact(self, key: str, value: object) -> None:
        self._call("binding_note", _FACT, _encode(key), _encode(str(value)))

    def add_unseen(self, what: str) -> None:
        self._add_once(_UNSEEN, what)

    def add_gap(self, why: str) -> None:
        self._add_once(_GAP, why)

    def warn(self, message: str) -> None:
        self._call("binding_note", _WARNING, None, _encode(message))

    def _add_once(self, kind: int, text: str) -> None:
        noted = self._noted[kind]
        if text not in noted and len(noted) < _MAX_NOTES_PER_STEP:
            noted.add(text)
            self._call("binding_note", kind, None, _encode(text))

    def _call(self, name: str, *arguments: object) -> Any:
        return _library()[name](self._pointer, *arguments)


def _plain(value: Any) -> object:
    """Config values that JSON does not know: paths, and ranges or sets of steps."""
    return os.fspath(value) if isinstance(value, os.PathLike) else list(value)
