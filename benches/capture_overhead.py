"""The time that capture adds to a step, for tensortap and for msprobe, each in a process of its own.

    python benches/capture_overhead.py [CASE ...]      # such as small/L0/statistics; all by default

msprobe 26.2 needs torch 2.11 or older. A captured step lasts until its data can be read. Plain and
captured steps take turns where the tool allows it, so that a machine's changing speed meets both alike.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable

CASES = [f"{work}/{level}/statistics" for level in ("L0", "mix") for work in ("small", "decode", "large")]
CASES += ["small/L0/tensor", "small/mix/tensor"]
SECONDS_PER_CASE = 3


def _workload(name: str) -> tuple[Any, Callable[[], object]]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model: Any
    if name == "small":
        widths = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model("llama", vocab_size=1024, num_hidden_layers=8, **widths)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        dtype = torch.bfloat16 if name == "decode" else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    text = torch.randint(1024, {"small": (2, 32), "large": (1, 256), "decode": (1, 16)}[name])
    if name == "decode":
        return model, lambda: model.generate(text, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)

    def train() -> None:
        model(text, labels=text, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, train


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(tool: str, case: str) -> dict[str, float]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    name, level, task = case.split("/")
    model, step = _workload(name)
    plain = [_seconds(step) for _ in range(4)][1:]
    peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as scratch:
        config, dump = Path(scratch, "config.json"), Path(scratch, "dump")
        config.write_text(
            json.dumps({"dump_path": str(dump), "level": level, "task": task, "step": ["0-999"], task: {}})
        )
        debugger = importlib.import_module(f"{tool}.pytorch").PrecisionDebugger(config_path=str(config))

        def bracketed() -> None:
            debugger.start(model=model)
            step()
            debugger.stop()
            debugger.step()
            getattr(debugger, "flush", lambda: None)()

        captured: list[float] = []
        while len(captured) < 5 or (sum(captured) < SECONDS_PER_CASE and task != "tensor"):
            captured.append(_seconds(bracketed))
            # msprobe slows a step even while it is stopped.
            plain += [_seconds(step)] if tool == "tensortap" else []
        sizes = [path.stat().st_size for path in (dump / "step1").rglob("*") if path.is_file()]
        result = {
            "plain ms": 1e3 * statistics.median(plain),
            "added ms": 1e3 * (statistics.median(captured) - statistics.median(plain)),
            "MB": sum(sizes) / 1e6,
            "files": len(sizes),
            "added MiB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before) / 1024,
        }
        if tool == "tensortap" and case == CASES[0]:
            debugger.set_init_step(1000)
            result["unselected %"] = 100 * statistics.median(
                _seconds(bracketed) / _seconds(step) - 1 for _ in range(200)
            )
        return result


def main() -> None:
    for case in sys.argv[1:] or CASES:
        for tool in filter(importlib.util.find_spec, ("tensortap", "msprobe")):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(measure, tool, case).result()
            print(
                f"{case:<22}{tool:<10}", ", ".join(f"{key} {value:.1f}" for key, value in figures.items()), flush=True
            )


if __name__ == "__main__":
    main()
