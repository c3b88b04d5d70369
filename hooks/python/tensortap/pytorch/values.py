"""Finding the tensors and scalars in a Python value, and describing them in the words that the library reads."""

from __future__ import annotations

import dataclasses
import numbers
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tensortap._native import BOOL, FLOAT, INT, RUNNING, TENSOR, TEXT, UNREADABLE, Session
from tensortap.pytorch.tensors import DTYPE_CODES, PLAIN_TYPES, Unreadable, on_host, storage_number, unobserved

Leaves = list[tuple[str, Any]]

_MAX_DEPTH = 16
_MAX_LISTED_NUMBERS = 16
_MAX_TEXT = 1000
_SCALARS = frozenset((bool, int, float, str))
_NAMED = (torch.dtype, torch.memory_format, torch.layout, complex, slice)
# A complex tensor may be a lazy conjugate, so it goes the slow way.
_DIRECT_CODES = {dtype: code for dtype, code in DTYPE_CODES.items() if not dtype.is_complex}
_POSITIONS = [str(position) for position in range(256)]
_pack_float, _unpack_word = struct.Struct("d").pack, struct.Struct("q").unpack


def leaves(named: Iterable[tuple[str, Any]], found: Leaves | None = None, within: tuple[int, ...] = ()) -> Leaves:
    """The tensors and scalars inside containers, each under its dotted path. Other objects are left out."""
    if found is None:
        found = []
    for slot, value in named:
        if isinstance(value, Tensor) or type(value) in _SCALARS:
            found.append((slot, value))
        elif value is None or id(value) in within or len(within) == _MAX_DEPTH:
            continue
        elif (items := _items(value)) is not None:
            leaves([(f"{slot}.{key}", item) for key, item in items], found, (*within, id(value)))
        elif (plain := _as_leaf(value)) is not None:
            found.append((slot, plain))
    return found


def positional(values: tuple[Any, ...] | list[Any]) -> Iterable[tuple[str, Any]]:
    return zip(_POSITIONS if len(values) <= len(_POSITIONS) else map(str, range(len(values))), values)


def result_leaves(result: object) -> Leaves:
    if isinstance(result, Tensor):
        return [("0", result)]
    return leaves(positional(result if type(result) is tuple else (result,)))


def _items(value: Any) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, (list, tuple)):
        if hasattr(value, "_fields"):
            return zip(value._fields, value)
        return None if all(type(item) in (int, float, bool) for item in value) else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def _as_leaf(value: Any) -> object:
    if isinstance(value, (list, tuple)):
        if len(value) <= _MAX_LISTED_NUMBERS:
            return str(list(value)) if value else None
        with unobserved():
            return torch.tensor(value, dtype=torch.float64, device="cpu")
    if isinstance(value, _NAMED):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value).__name__ == "ndarray" and value.dtype.kind in "biufc" and value.dtype.isnative:
        with unobserved():
            return torch.from_numpy(value.copy())
    return None


class Values:
    """Hands leaves to a session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._texts = session.texts

    def send(self, call: int, role: int, found: Iterable[tuple[str, Any]], outcome: int = RUNNING, layout: str = "") -> None:
        """Returns once the tensors have been read."""
        words: list[int] = []
        if call >> role & 1:
            texts, role_bits = self._texts, role << 8
            for slot, value in found:
                head = texts[slot] << 32 | role_bits
                if type(value) in PLAIN_TYPES and not layout:
                    # This runs for nearly every tensor, so it asks as little as it can.
                    try:
                        if value.is_cpu and not value.is_neg():
                            code = _DIRECT_CODES[value.dtype] | value.requires_grad << 16
                            words += _tensor_words(head, code, value, 0)
                            continue
                    except (KeyError, RuntimeError):
                        pass
                if isinstance(value, Tensor):
                    words = self._send_with_copy(call, words, head, value, layout)
                elif value is not None:
                    words += self._scalar_words(head, value)
        if words or outcome:
            self._session.values(call, words, outcome)

    def _send_with_copy(self, call: int, words: list[int], head: int, tensor: Tensor, layout: str) -> list[int]:
        """Sends at once, so that only one copy is alive at a time. Returns the words that are still unsent."""
        try:
            plain, own_layout, number = on_host(tensor)
            with unobserved():
                code = DTYPE_CODES[plain.dtype] | tensor.requires_grad << 16 | self._texts[layout or own_layout] << 32
                words += _tensor_words(head, code, plain, number)
        except (Unreadable, RuntimeError) as error:
            return [*words, head | UNREADABLE, self._texts[str(error).partition("\n")[0]]]
        self._session.values(call, words)
        return []

    def _scalar_words(self, head: int, value: object) -> tuple[int, int]:
        if isinstance(value, bool):
            return head | BOOL, value
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return head | INT, value
        if isinstance(value, float):
            return head | FLOAT, _unpack_word(_pack_float(value))[0]
        return head | TEXT, self._texts[str(value)[:_MAX_TEXT]]


def _tensor_words(head: int, code: int, tensor: Tensor, number: int) -> tuple[Any, ...]:
    storage, strides = tensor.untyped_storage(), tensor.stride()
    return (
        head | TENSOR,
        code,
        number or storage_number(storage),
        storage.data_ptr(),
        storage.nbytes(),
        tensor.storage_offset(),
        len(strides),
        *tensor.shape,
        *strides,
    )
