"""Holds the code to docs/format.md, and to a dump of format version 1 that is checked in."""

import json
import os
import shutil
import signal
import struct
import zlib
from pathlib import Path

import numpy
import pytest
import tensortap
import torch
from data.make_format_1 import DTYPES, content

MASK = 2**64 - 1
SAMPLE = Path(__file__).parent / "data/format_1"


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

    (entry,) = (body for body in entries(Path("dump/step0/rank0/records.ttlog")) if body[0] == 3)
    # The sketch is followed by two absent options.
    assert struct.unpack("<64f", entry[-258:-2]) == pytest.approx(sketch(tensor.tolist()), abs=1e-4)


def as_far_as(found, expected):
    """Without the keys that later releases have added."""
    if isinstance(expected, dict):
        return {key: as_far_as(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list) and len(found) == len(expected):
        return [as_far_as(*pair) for pair in zip(found, expected)]
    return found


def test_a_dump_of_version_1_opens_whole(cli):
    cli("show", SAMPLE, status=0)
    expected = [json.loads(line) for line in SAMPLE.with_suffix(".jsonl").read_text().splitlines()]
    assert as_far_as(list(content(SAMPLE)), expected) == expected
    saved = tensortap.load(SAMPLE / "step1/rank0")["each.0.debug"]
    for name in DTYPES.split():
        tensor = saved[f"output.0.{name}"].torch()
        assert tensor.dtype == getattr(torch, name)
        assert tensor.to(torch.complex128).tolist() == [0, 1, 1 if name == "bool" else 2]


@pytest.mark.parametrize("command", [["show"], ["advisor", "-i"], ["compare", SAMPLE], ["export", "-o", "out"]])
def test_one_log_of_a_later_version_is_refused(cli, command):
    log = Path(shutil.copytree(SAMPLE, "dump"), "step1/rank1/records.ttlog")
    log.write_bytes(b"TENSRTAP\x02" + log.read_bytes()[9:])
    done = cli(*command, "dump")
    assert done.returncode != 0
    assert "format version 2, and this tensortap reads version 1: upgrade tensortap" in done.stdout + done.stderr


def test_half_an_entry_before_reserved_space_is_a_kill_and_no_damage(cli):
    log = Path(shutil.copytree(SAMPLE, "dump"), "step1/rank1/records.ttlog")
    torn = log.read_bytes().rstrip(b"\0")[:-3]
    log.write_bytes(torn + bytes(64))
    assert "6 records, INCOMPLETE" in cli("show", log.parent, status=0).stdout
    log.write_bytes(torn + b"\xff" * 64)
    assert "fails its checksum" in cli("show", log.parent, status=2).stdout
