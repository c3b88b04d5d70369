"""Reads a dump with nothing but docs/format.md to go by, so that the page and the code cannot part."""

import os
import signal
import struct
import zlib
from pathlib import Path

import numpy
import pytest
import tensortap
import torch

MASK = 2**64 - 1


def mix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def random(stream, index):
    return mix((stream << 56 | index) * 0x9E3779B97F4A7C15 & MASK)


def content_hash(data):
    keys = [random(1, word // 2) >> 32 * (word % 2) & 0xFFFFFFFF | 1 for word in range(1024)]
    words = numpy.frombuffer(data + bytes(-len(data) % 4096), "<u4").reshape(-1, 1024).astype("u8")
    sums = (words * numpy.array(keys, "u8")).sum(1, dtype="u8")
    return sum(mix(int(total) ^ random(2, page)) for page, total in enumerate(sums)) & MASK


def sketch(numbers):
    buckets = [0.0] * 64
    for index, number in enumerate(numbers):
        block, within = divmod(index, 4096)
        inner = (within + random(4, within // 256)) % 64
        flips = random(3, within) + (random(5, block) >> inner)
        buckets[(inner + random(6, block)) % 64] += -number if flips % 2 else number
    return buckets


def entries(path):
    data = path.read_bytes()
    assert data[:12] == b"TENSRTAP\x01\0\0\0"
    offset = 12
    while (head := struct.unpack_from("<II", data, offset))[0]:
        body = data[offset + 8 : offset + 8 + head[0]]
        assert zlib.crc32(body) == head[1]
        yield body
        offset += 8 + head[0]


def test_the_hash_the_sketch_and_the_log_are_as_specified(python):
    tensor = torch.randn(9001, generator=torch.Generator().manual_seed(0)).bfloat16()
    source = f"""
        import os, torch
        from tensortap.pytorch import PrecisionDebugger
        debugger = PrecisionDebugger(dump_path="dump", level="debug")
        debugger.save(torch.randn(9001, generator=torch.Generator().manual_seed(0)).bfloat16(), "x")
        debugger.flush()
        os.kill(os.getpid(), {signal.SIGKILL.value})
    """
    python(source, status=-signal.SIGKILL, env=os.environ)
    expected_hash = content_hash(tensor.view(torch.uint8).numpy().tobytes())
    assert int(tensortap.load("dump").records[0]["output.0"].hash, 16) == expected_hash

    (content,) = (body for body in entries(Path("dump/step0/rank0/records.ttlog")) if body[0] == 3)
    # The sketch is followed by two absent options.
    assert struct.unpack("<64f", content[-258:-2]) == pytest.approx(sketch(tensor.tolist()), abs=1e-4)
