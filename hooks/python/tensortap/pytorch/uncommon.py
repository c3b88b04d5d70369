"""What the extension asks of Python for values that are not plain host tensors, numbers, lists or tuples."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tensortap._native import Session

_SPELLED = (torch.dtype, torch.memory_format, torch.layout, complex, slice)
_RECORDED_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Unreadable(Exception):
    """A tensor has no numbers to read; the message says why."""


class InGraph(Unreadable):
    def __init__(self) -> None:
        super().__init__("a device graph was being captured")


def refuse_in_graph(tensor: Tensor) -> None:
    """Whatever was launched now would become part of the graph, and run at each replay."""
    if not tensor.is_cpu and is_capturing_graph(tensor.device.type):
        raise InGraph


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Torch operations in here reach no dispatch mode, ours or selective checkpointing's, and no graph."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """As `unobserved`, and no function transform wraps a result and no autocast narrows one."""
    with unobserved(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast():
        yield


def opened(value: Any) -> list[tuple[str, object]]:
    """What is inside a container, or the value in a plainer form, each with what to add to its slot."""
    items: Iterable[tuple[object, object]]
    if isinstance(value, (list, tuple)):
        if hasattr(value, "_fields"):
            items = zip(value._fields, value)
        elif type(value) in (list, tuple):
            with unobserved():
                return [("", torch.tensor(value, dtype=torch.float64, device="cpu"))]
        else:
            return [("", list(value))]
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif isinstance(value, numbers.Real):
        return [("", int(value) if isinstance(value, numbers.Integral) else float(value))]
    elif type(value).__name__ == "ndarray" and value.dtype.kind in "biufc" and value.dtype.isnative:
        with unobserved():
            return [("", torch.from_numpy(value.copy()))]
    else:
        return [("", str(value))] if isinstance(value, _SPELLED) else []
    return [(f".{key}", item) for key, item in items]


def is_reshape(view: Tensor, base: Tensor) -> bool:
    is_dense = type(view) is Tensor and not view.is_nested and view.layout == base.layout == torch.strided
    return is_dense and view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()


def reshaped(tensor: Tensor, shape: torch.Size) -> Tensor:
    refuse_in_graph(tensor)
    with unobserved():
        return tensor.reshape(shape)


def added(total: Tensor, part: Tensor) -> Tensor:
    refuse_in_graph(total)
    # The cheapest guard will do in an ordinary backward, where this runs for most modules.
    with unobserved() if torch.is_grad_enabled() else torch._C._DisableTorchDispatch():
        return part + total if total.is_sparse else total + part


def local_sum(parts: list[Tensor]) -> tuple[Tensor, str] | None:
    """The sum of wrapped tensors and its layout note, if they are laid out alike."""
    with contextlib.suppress(Unreadable):
        tensors, layouts = zip(*map(unwrapped, parts))
        if len(set(layouts)) == 1:
            return functools.reduce(added, tensors), layouts[0]
    return None


def unwrapped(tensor: Any) -> tuple[Tensor, str]:
    """The plain tensor that holds a wrapper's local numbers, and how they relate to the whole."""
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return tensor, ""
    if torch.nn.parameter.is_lazy(tensor):
        raise Unreadable("it is not initialised yet")
    if hasattr(tensor, "_local_tensor"):
        spec = tensor._spec
        placements = ", ".join(map(repr, spec.placements))
        return unwrapped(tensor._local_tensor)[0], f"DTensor {list(spec.shape)} [{placements}] {_mesh_ranks(spec.mesh)}"
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        if not tensor.completed:
            raise Unreadable("a collective is still writing it")
        return unwrapped(tensor.elem)
    if type(tensor).__name__ == "NestedTensor":
        return tensor._values, "nested"
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        raise Unreadable(f"it is a {type(tensor).__name__}")
    return tensor, ""


def _mesh_ranks(mesh: Any) -> str:
    with unobserved():
        return str(mesh.mesh.tolist())


def dense(tensor: Tensor, session: Session) -> tuple[Tensor | None, str, torch.UntypedStorage | None]:
    """A strided tensor with the same numbers, its layout note and the original's storage; or None, and why."""
    try:
        return _dense(tensor)
    except (Unreadable, RuntimeError) as error:
        if isinstance(error, InGraph):
            session.add_gap(f"tensors were not read: {error}; run eagerly to record them")
        return None, str(error).partition("\n")[0], None


def _dense(tensor: Tensor) -> tuple[Tensor, str, torch.UntypedStorage | None]:
    tensor, layout = unwrapped(tensor)
    with reading():
        if tensor.is_meta:
            raise Unreadable("it is on the meta device")
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
            raise Unreadable("it is inside a function transform")
        refuse_in_graph(tensor)
        storage = None
        if tensor.is_nested:
            tensor, layout = torch.cat([part.flatten() for part in tensor.unbind()]), "nested"
        elif tensor.is_quantized:
            tensor, layout = tensor.dequantize(), "dequantised"
        elif tensor.is_mkldnn:
            tensor = tensor.to_dense()
        elif tensor.layout != torch.strided:
            tensor, layout = (tensor.coalesce() if tensor.is_sparse else tensor).values(), "sparse values"
        else:
            storage = tensor.untyped_storage()
            if tensor._is_zerotensor():
                tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            elif tensor.numel() and not storage.nbytes():
                raise Unreadable("it has no memory, or its memory was freed")
        name = str(tensor.dtype)
        if name.startswith("torch.float8") and tensor.dtype not in _RECORDED_FLOAT8:
            tensor, layout = tensor.float(), name
        elif name.startswith(("torch.float4", "torch.bits")):
            tensor, layout = tensor.contiguous().view(torch.uint8), name
        return tensor.resolve_conj().resolve_neg().as_subclass(Tensor), layout, storage


def current_stream(device: torch.device) -> Any:
    """None for a device without streams."""
    current = getattr(getattr(torch, device.type, None), "current_stream", None)
    return current(device) if current and device.type != "cpu" else None


def is_capturing_graph(device: str) -> bool:
    is_capturing = getattr(getattr(torch, device, None), "is_current_stream_capturing", None)
    return bool(is_capturing and is_capturing())
