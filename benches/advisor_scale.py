"""What the advisor costs on many ranks.

    python benches/advisor_scale.py ranks [--counts 64 256 1024]
    python benches/advisor_scale.py peer MSPROBE_RANK_FOLDER [--counts 64]

`ranks` records two data-parallel steps of an 8-layer Llama at level mix as one rank of many, with a NaN in the
second, and takes that for every rank. `peer` copies one rank of a dump of msprobe's, and needs `msprobe` on PATH.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from processes import run


def record(path: Path, world_size: int) -> None:
    import tensortap
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import LlamaConfig, LlamaForCausalLM

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    sizes = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig.from_dict({**sizes, "num_hidden_layers": 8}))
    optimizer = torch.optim.AdamW(model.parameters())
    with tensortap.capture(model, path, level="mix") as capture:
        for _ in range(2):
            tokens = torch.randint(1024, (2, 32))
            model(input_ids=tokens, labels=tokens).loss.backward()
            for weight in model.parameters():
                dist.all_reduce(cast(torch.Tensor, weight.grad))
            optimizer.step()
            optimizer.zero_grad()
            capture.step()
            model.get_submodule("model.layers.1.mlp.act_fn").forward = torch.log
    dist.destroy_process_group()


def ranks(scratch: Path, counts: Sequence[int]) -> None:
    print(f"{'ranks':>6} {'tensors':>11} {'s':>7} {'CPU s':>7} {'peak MiB':>9} {'CPU ms a rank':>14}  found")
    for count in counts:
        record(dump := scratch / str(count), count)
        for step in dump.glob("step*"):
            for rank in range(1, count):
                (step / f"rank{rank}").symlink_to("rank0")
        seconds, cpu, peak, stdout = run(["tensortap", "advisor", "-i", str(dump), "--json"], scratch)
        answer = json.loads(stdout)
        found, each = answer["findings"][0]["module"], 1e3 * cpu / count
        print(f"{count:>6} {answer['tensors']:>11} {seconds:>7.2f} {cpu:>7.2f} {peak:>9.0f} {each:>14.1f}  {found}")


def peer(scratch: Path, folder: Path, counts: Sequence[int]) -> None:
    for count in counts:
        step = scratch / str(count) / "step0"
        for rank in range(count):
            shutil.copytree(folder, step / f"rank{rank}")
        megabytes = sum(file.stat().st_size for file in step.rglob("*.json")) / 1e6
        for tool in ("tensortap", "msprobe"):
            cost = min(run([tool, "overflow_check", "-i", str(step), "-o", "output"], scratch) for _ in range(3))
            print(f"{count} ranks, {megabytes:.0f} MB, {tool}: {cost.seconds:.2f} s, {cost.peak_mib:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["ranks", "peer"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--counts", type=int, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "ranks":
            ranks(Path(scratch), options.counts or [64, 256, 1024])
        else:
            peer(Path(scratch), options.folder, options.counts or [64])


if __name__ == "__main__":
    main()
