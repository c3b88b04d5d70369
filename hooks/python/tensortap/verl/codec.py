"""A rollout as one safetensors file: its tensors and arrays as they are, and the objects around them as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch

_STRUCTURE = "structure.json"
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


def encode(value: object) -> tuple[bytes, set[str]]:
    """Also returns the types that only a pickle could hold. Their values come back as None."""
    encoder = _Encoder()
    structure = json.dumps(encoder.add(value)).encode()
    return safetensors.torch.save({**encoder.tensors, _STRUCTURE: _as_tensor(structure)}), encoder.left_out


def decode(path: Path) -> Any:
    try:
        tensors = safetensors.torch.load_file(path)
        structure = _as_bytes(tensors[_STRUCTURE])
        return json.loads(structure, object_hook=lambda node: _rebuild(node, tensors))
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is cut short, or is no saved rollout: {error!r}") from None


def check(path: Path) -> None:
    """Reads the header alone, which tells a file that was copied in part."""
    try:
        safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is no saved rollout: {error}") from None


class _Encoder:
    """Whatever JSON lacks becomes an object whose one key names its kind."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.left_out: set[str] = set()

    def add(self, value: Any) -> object:
        if isinstance(value, numpy.generic):
            return {"scalar": self.add(numpy.asarray(value))}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, torch.Tensor):
            return {"nested": self.add(list(value.unbind()))} if value.is_nested else {"tensor": self._keep(value)}
        if isinstance(value, numpy.ndarray) and value.dtype == object:
            return {"objects": [value.shape, self.add(list(value.flat))]}
        if isinstance(value, numpy.ndarray) and value.dtype.names is None:
            return {"array": [value.shape, value.dtype.str, self.add(value.tobytes())]}
        if isinstance(value, bytes):
            return {"bytes": self._keep(_as_tensor(value))}
        if isinstance(value, list):
            return [self.add(item) for item in value]
        if isinstance(value, Mapping):
            return {"dict": [[self.add(key), self.add(item)] for key, item in value.items()]}
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {name: self.add(list(value))}
        if "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):
            return {"image": [value.mode, value.size, self.add(value.tobytes()), value.getpalette()]}
        self.left_out.add(f"{type(value).__module__}.{type(value).__qualname__}")
        return None

    def _keep(self, tensor: torch.Tensor) -> str:
        name = str(len(self.tensors))
        # A copy, since safetensors refuses tensors that share memory.
        self.tensors[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        return name


def _rebuild(node: dict[str, Any], tensors: dict[str, torch.Tensor]) -> object:
    ((kind, content),) = node.items()
    if kind == "tensor":
        # A copy, so that the run does not depend on the mapped file.
        return tensors[content].clone()
    if kind == "nested":
        return torch.nested.as_nested_tensor(content, layout=torch.jagged)
    if kind == "bytes":
        return _as_bytes(tensors[content])
    if kind == "scalar":
        return content[()]
    if kind == "dict":
        return dict(content)
    if kind == "objects":
        shape, items = content
        return numpy.fromiter(items, object, len(items)).reshape(shape)
    if kind == "array":
        shape, dtype, data = content
        return numpy.frombuffer(data, dtype).reshape(shape).copy()
    if kind == "image":
        from PIL import Image

        mode, size, data, palette = content
        image = Image.frombytes(mode, size, data)
        if palette:
            image.putpalette(palette)
        return image
    return _COLLECTIONS[kind](content)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(numpy.frombuffer(data, numpy.uint8).copy())


def _as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()
