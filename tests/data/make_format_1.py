"""Made `format_1/` and `format_1.jsonl`, which every later release must read alike. Do not run it over them again.

python tests/data/make_format_1.py NEW_FOLDER
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import tensortap
import torch
from tensortap._native import Session
from torch import nn

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32
float64 complex32 complex64 complex128"""


class Fails(nn.Module):
    def forward(self, x):
        raise ValueError


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.fails = nn.Linear(3, 2, bias=False), Fails()
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x, flag, count, rate, mode, absent):
        with contextlib.suppress(ValueError):
            self.fails(x)
        return self.linear(x) * self.scale


def train(model):
    x = torch.arange(6.0).reshape(2, 3).requires_grad_()
    absent = torch.empty(1, device="meta")
    model(x, True, -7, rate=0.25, mode="模式", absent=absent).backward(torch.eye(2))


def record(rank, dump):
    frame = Session.frame
    Session.frame = lambda self, caller, file, *rest, **keys: frame(self, caller, Path(file).name, *rest, **keys)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    torch.manual_seed(0)
    model = Model()
    saved = {name: torch.arange(3.0).to(getattr(torch, name)) for name in DTYPES.split()}
    saved["spoiled"] = torch.tensor([1.5, torch.nan, torch.inf, -torch.inf])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    config = [
        {"task": "tensor", "level": "mix", "compress_tensors": True, "summary_mode": "md5"},
        {"task": "statistics", "tensor_list": ["linear"], "summary_mode": "xor", "step": [1]},
    ][rank]
    with tensortap.capture(model, dump, **config) as run:
        train(model)
        optimizer.step()
        run.step()
        if rank == 0:
            run.save(saved, "each", False)
            run.step()
            run.session.add_gap("a gap that the program declared")
            return
        train(model)
        run.session.add_unseen("something out of sight")
        run.flush()
        os._exit(0)


def content(dump):
    """What `show` says of each unit and record, with a checksum of each stored tensor."""
    shown = json.loads(subprocess.run(["tensortap", "show", dump, "--json"], capture_output=True).stdout)
    loaded = iter(tensortap.load(dump))
    for unit in shown["units"]:
        yield {key: value for key, value in unit.items() if key not in ("path", "records")}
        for each in unit["records"]:
            for value, twin in zip(each["values"], next(loaded).values):
                if value.get("stored"):
                    value["crc32"] = zlib.crc32(twin.torch().contiguous().flatten().view(torch.uint8).numpy())
            yield each


def make(dump):
    for rank in "01":
        subprocess.run([sys.executable, __file__, dump, rank], check=True)
    shutil.rmtree(dump / ".locks")
    # Most of the space that the killed rank had reserved.
    for path in (dump / "step1/rank1").iterdir():
        path.write_bytes(path.read_bytes().rstrip(b"\0") + bytes(64))
    dump.with_suffix(".jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in content(dump)))


if __name__ == "__main__":
    record(int(sys.argv[2]), sys.argv[1]) if sys.argv[2:] else make(Path(sys.argv[1], "format_1"))
