"""Getting from any kind of tensor to plain numbers in host memory, without the program noticing."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_DLPACK_CODES = {
    0: ("int8", "int16", "int32", "int64"),
    1: ("uint8", "uint16", "uint32", "uint64"),
    2: ("float16", "float32", "float64"),
    4: ("bfloat16",),
    5: ("complex32", "complex64", "complex128"),
    6: ("bool",),
    10: ("float8_e4m3fn",),
    12: ("float8_e5m2",),
}
DTYPE_CODES: dict[torch.dtype, int] = {
    dtype: code | dtype.itemsize * 8 << 8
    for code, names in _DLPACK_CODES.items()
    for dtype in (getattr(torch, name) for name in names if hasattr(torch, name))
}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_storage_numbers = itertools.count(1)


class Unreadable(Exception):
    """A tensor has no numbers to read; the message says why."""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Torch operations in here reach no dispatch mode, ours or selective checkpointing's, and no graph."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def storage_number(storage: torch.UntypedStorage) -> int:
    """Names an allocation. Its address would not do, since addresses are reused."""
    number: int = storage.__dict__.setdefault("_tensortap", next(_storage_numbers))
    return number


def unwrapped(tensor: Any) -> tuple[Tensor, str]:
    """The plain tensor that holds a wrapper's local numbers, and how they relate to the whole."""
    if type(tensor) in PLAIN_TYPES:
        return tensor, ""
    if hasattr(tensor, "_local_tensor"):
        spec = tensor._spec
        placements = ", ".join(map(repr, spec.placements))
        return unwrapped(tensor._local_tensor)[0], f"DTensor {list(spec.shape)} [{placements}] {_mesh_ranks(spec.mesh)}"
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        if not tensor.completed:
            raise Unreadable("a collective is still writing it")
        return unwrapped(tensor.elem)
    if tensor.is_nested and tensor.layout == torch.jagged:
        return tensor._values, "nested"
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        raise Unreadable(f"it is a {type(tensor).__name__}")
    return tensor, ""


def _mesh_ranks(mesh: Any) -> str:
    with unobserved():
        return str(mesh.mesh.tolist())


def on_host(tensor: Tensor) -> tuple[Tensor, str, int]:
    """A dense CPU tensor of a known dtype with the same numbers, its layout note, and its storage's number."""
    tensor, layout = unwrapped(tensor)
    with unobserved():
        if tensor.is_meta:
            raise Unreadable("it is on the meta device")
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
            raise Unreadable("it is inside a function transform")
        if not tensor.is_cpu and is_capturing_graph(tensor.device.type):
            raise Unreadable("a device graph was being captured")
        number = 0
        if tensor.is_nested:
            tensor, layout = torch.cat([part.flatten() for part in tensor.unbind()]), "nested"
        elif tensor.is_quantized:
            tensor, layout = tensor.dequantize(), "dequantised"
        elif tensor.is_mkldnn:
            tensor = tensor.to_dense()
        elif tensor.layout != torch.strided:
            tensor, layout = (tensor.coalesce() if tensor.is_sparse else tensor).values(), "sparse values"
        else:
            number = storage_number(tensor.untyped_storage())
            if tensor._is_zerotensor():
                tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            elif not tensor.is_cpu and tensor.numel() and not tensor.untyped_storage().nbytes():
                raise Unreadable("it has no memory, or its memory was freed")
        if tensor.dtype not in DTYPE_CODES:
            tensor, layout = _in_known_dtype(tensor), str(tensor.dtype)
        return tensor.cpu().resolve_conj().resolve_neg(), layout, number


def _in_known_dtype(tensor: Tensor) -> Tensor:
    if str(tensor.dtype).startswith("torch.float8"):
        return tensor.float()
    if tensor.dtype.itemsize == 1:
        return tensor.view(torch.uint8)
    raise Unreadable(f"its dtype is {tensor.dtype}")


def is_capturing_graph(device: str) -> bool:
    is_capturing = getattr(getattr(torch, device, None), "is_current_stream_capturing", None)
    return bool(is_capturing and is_capturing())
