"""Launching the operations that bring a parcel of device tensors to pinned memory. Nothing here waits for the device.

All goes onto the current stream, so it sees the numbers of this moment, and the allocator may reuse a tensor's memory
as soon as the program lets go of it. `hooks/torch/src/parcel.rs` says what to send, and where.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tensortap._tap import device_constants
from tensortap.pytorch.npu import in_logical_order
from tensortap.pytorch.reduction import BLOCK, Reducer
from tensortap.pytorch.uncommon import current_stream, reading

# The numbers that are worked on at once, which bounds the extra memory on the device.
CHUNK = 1 << 23
_ALIGNMENT: int = device_constants()["alignment"]


def pinned(device: torch.device, size: int) -> Tensor:
    with reading(), torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")


class _Constants:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.mark = torch.ones(1, dtype=torch.uint8, device=device)

    @functools.cached_property
    def reducer(self) -> Reducer:
        return Reducer(self._device)


@functools.cache
def _constants(device: torch.device, stream: Any) -> _Constants:
    return _Constants(device)


class Transfer:
    def __init__(self, pool: Tensor, device: torch.device, tensors: list[tuple[Tensor, bool, bool]]) -> None:
        self._pool, self._place = pool, (device, current_stream(device))
        self._parts = _parts(tensors, self._place)
        # The part that the last piece ended in, and how many of its elements were sent.
        self._unfinished: tuple[Tensor, int] | None = None

    def send(self, start: int, length: int) -> None:
        """Sends the parcel's next `length` bytes to `start` in the pool."""
        end = start + length
        with reading():
            while start < end:
                part, sent = self._unfinished or (next(self._parts), 0)
                self._unfinished = None
                if part is None:
                    start += -start % _ALIGNMENT
                    continue
                stop = min(part.numel(), sent + CHUNK, sent + (end - start) // part.element_size())
                for box in _boxes(part, sent, stop):
                    place = self._pool[start : start + box.nbytes]
                    place.view(box.dtype).view(box.shape).copy_(box, non_blocking=True)
                    start += box.nbytes
                if stop < part.numel():
                    self._unfinished = (part, stop)

    def mark(self, at: int) -> None:
        with reading():
            self._pool[at : at + 1].copy_(_constants(*self._place).mark, non_blocking=True)


def _parts(tensors: list[tuple[Tensor, bool, bool]], place: tuple[torch.device, Any]) -> Iterator[Tensor | None]:
    """What to copy, each part made only when its turn comes. None stands for the padding after a tensor."""
    for tensor, is_reduced, is_hashed in tensors:
        tensor = in_logical_order(tensor)
        whole_blocks = tensor.numel() // BLOCK * BLOCK if is_reduced else 0
        for first in range(0, whole_blocks, CHUNK):
            reducer = _constants(*place).reducer
            yield reducer.rows(_flat(tensor, first, min(first + CHUNK, whole_blocks)), is_hashed)
        yield from _boxes(tensor, whole_blocks, tensor.numel())
        yield None


def _flat(tensor: Tensor, start: int, stop: int) -> Tensor:
    boxes = [box.contiguous().view(-1) for box in _boxes(tensor, start, stop)]
    return boxes[0] if len(boxes) == 1 else torch.cat(boxes)


def _boxes(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """A few views that hold the elements from `start` to `stop` in row-major order."""
    if start == stop:
        return
    if stop - start == tensor.numel():
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        row = tensor.numel() // len(tensor)
        (first, skipped), (last, extra) = divmod(start, row), divmod(stop, row)
        if skipped:
            yield from _boxes(tensor[first], skipped, extra if first == last else row)
            first += 1
        if first < last:
            yield tensor[first:last]
        if extra and first <= last:
            yield from _boxes(tensor[last], 0, extra)
