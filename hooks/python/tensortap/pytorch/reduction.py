"""Reducing a large tensor's blocks on its device. `format/src/summary/reduction.rs` defines the rows and finishes them.

Every operation here is one that torch_npu has a kernel for. None is in float64, none has a result whose shape depends
on the numbers, and none is a matrix product, which TF32 and HF32 would round.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tensortap._tap import device_constants

_FORMAT = device_constants()
BLOCK: int = len(_FORMAT["signs"])
_BUCKETS: int = _FORMAT["buckets"]
_RUNS: int = len(_FORMAT["columns"]) // _BUCKETS
_LARGEST = torch.finfo(torch.float32).max
_EXPONENT_BITS = 0x7F800000
# Within these, a scale's reciprocal is a normal number too.
_SCALES = (2.0**-100, 2.0**100)


class Reducer:
    """Belongs to one stream, since another might read its constants before they have arrived."""

    def __init__(self, device: torch.device) -> None:
        self._signs, self._columns, self._hash_keys = (
            constant.to(device, non_blocking=True) for constant in _host_constants(device.type != "cpu")
        )

    def rows(self, numbers: Tensor, is_hashed: bool) -> Tensor:
        """`numbers` is flat, contiguous, and whole blocks long."""
        blocks = numbers.view(-1, BLOCK)
        pages = [self._page_sums(numbers).view(len(blocks), -1)] if is_hashed else []
        return torch.cat([part.view(torch.int32) for part in self._statistics(blocks.float()) + pages], 1)

    def _statistics(self, blocks: Tensor) -> list[Tensor]:
        count = len(blocks)
        least = blocks.nan_to_num(_LARGEST, _LARGEST, _LARGEST).amin(1, keepdim=True)
        greatest = blocks.nan_to_num(-_LARGEST, -_LARGEST, -_LARGEST).amax(1, keepdim=True)
        finite = blocks.nan_to_num(0.0, 0.0, 0.0)
        codes = (blocks - finite).nan_to_num_(*_FORMAT["non_finite_codes"])
        counts = codes.view(count, -1, _FORMAT["counted_together"]).sum(2)
        del blocks, codes

        # Dividing by a power of two is exact, and keeps sums and squares from overflowing or vanishing.
        magnitude = torch.maximum(greatest, -least)
        scale = (magnitude.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(*_SCALES)
        finite /= scale
        total, squares = finite.sum(1, keepdim=True), (finite * finite).sum(1, keepdim=True)

        columns = finite.mul_(self._signs).view(count, _RUNS, -1, _BUCKETS).sum(2).view(count, -1)
        buckets = columns.index_select(1, self._columns).view(count, _RUNS, _BUCKETS).sum(1)
        return [least, greatest, scale, total, squares, buckets, counts]

    def _page_sums(self, numbers: Tensor) -> Tensor:
        is_aligned = numbers.storage_offset() * numbers.element_size() % 4 == 0
        words = (numbers if is_aligned else numbers.clone()).view(torch.int32).view(-1, len(self._hash_keys))
        return words.long().bitwise_and_(0xFFFFFFFF).mul_(self._hash_keys).sum(1)


@functools.cache
def _host_constants(is_pinned: bool) -> list[Tensor]:
    """A copy from memory that is not pinned would wait for the device."""
    dtypes = {"signs": torch.float32, "columns": torch.int64, "hash_keys": torch.int64}
    constants = [torch.tensor(_FORMAT[name], dtype=dtype, device="cpu") for name, dtype in dtypes.items()]
    return [constant.pin_memory() for constant in constants] if is_pinned else constants
