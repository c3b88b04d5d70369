"""Is the advisor quiet on healthy training of pretrained models, and does it still find a fault planted in them?

    python benches/advisor_models.py [RUN...] [--level L0] [--steps 20] [--ranks 4]

Each run trains with DDP and AdamW on padded batches of text that differ by rank and step. In one more step, the last
rank gets a fault. It downloads the models, and needs transformers.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tensortap
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAGRAPHS = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 12]
MAX_TOKENS = 24


@dataclass(frozen=True)
class Run:
    model: str
    head: str
    # The fault multiplies one element of this module's result.
    faulty_module: str
    factor: float
    dtype: torch.dtype = torch.float32
    scales_loss: bool = False
    attention: str = "eager"


RUNS = {
    "smollm2": Run(SMOLLM, "CausalLM", "model.layers.7.mlp.up_proj", 1e4, attention="sdpa"),
    "smollm2-bf16": Run(SMOLLM, "CausalLM", "model.layers.20.self_attn.v_proj", torch.inf, torch.bfloat16),
    "gpt2-fp16": Run("distilbert/distilgpt2", "CausalLM", "transformer.h.3.mlp.act", 1e6, scales_loss=True),
    "t5": Run("google-t5/t5-small", "Seq2SeqLM", "decoder.block.2.layer.2.DenseReluDense.wi", 1e4),
    # It is sure of most batches and wrong on some, so its gradients vary by orders of magnitude.
    "classifier": Run(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SequenceClassification",
        "distilbert.transformer.layer.4.ffn.lin1",
        1e4,
    ),
}


def batch(run: Run, tokenizer: Any, chance: random.Random) -> dict[str, Tensor]:
    texts = chance.sample(PARAGRAPHS, 2)
    encoded = tokenizer(texts, return_tensors="pt", padding=True, truncation=True, max_length=MAX_TOKENS)
    tokens, mask = encoded["input_ids"], encoded["attention_mask"]
    is_classifier = run.head == "SequenceClassification"
    labels = torch.tensor([0, chance.random() < 0.2]) if is_classifier else tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def plant(run: Run, model: Any) -> None:
    def spoil(module: object, arguments: object, result: Tensor) -> Tensor:
        factors = torch.ones_like(result, dtype=torch.float32)
        factors.view(-1)[result.abs().argmax()] = run.factor
        return (result * factors).to(result.dtype)

    model.get_submodule(run.faulty_module).register_forward_hook(spoil)


def train(run: Run, rank: int, folder: Path, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=options.ranks, rank=rank)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    load = getattr(transformers, f"AutoModelFor{run.head}").from_pretrained
    model = load(run.model, dtype=run.dtype, attn_implementation=run.attention).train()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=run.scales_loss)
    chance = random.Random(f"{options.seed} {rank}")
    torch.manual_seed(rank)
    with tensortap.capture(model, folder / "dump", level=options.level) as capture:
        for step in range(options.steps + 1):
            if (rank, step) == (options.ranks - 1, options.steps):
                plant(run, model)
            with torch.autocast("cpu", torch.float16, enabled=run.scales_loss):
                loss = wrapped(**batch(run, tokenizer, chance)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            capture.step()
    dist.barrier()


def advise(dump: Path) -> dict[str, Any]:
    command = ["tensortap", "advisor", "-i", str(dump), "-o", str(dump.with_name("advisor.log")), "--json"]
    answer: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    return answer


def mark(name: str, folder: Path, options: argparse.Namespace) -> bool:
    run, fork, healthy = RUNS[name], multiprocessing.get_context("fork"), folder / "healthy"
    if not healthy.exists():
        folder.mkdir(parents=True)
        ranks = [fork.Process(target=train, args=(run, rank, folder, options)) for rank in range(options.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        healthy.mkdir()
        for step in range(options.steps):
            shutil.copytree(folder / "dump" / f"step{step}", healthy / f"step{step}", copy_function=os.link)
    quiet, faulty = advise(healthy), advise(folder / "dump")
    said = [(one["rank"], one["step"], one["module"]) for one in faulty["findings"][:1]]
    is_placed = said == [(options.ranks - 1, options.steps, run.faulty_module)]
    counts = ", ".join(f"{len(quiet[key])} {key}" for key in ("findings", "missing", "dismissed"))
    print(f"{name} at {options.level}: healthy: {counts}; fault {'placed' if is_placed else 'MISSED'}: {said}")
    return is_placed and not quiet["findings"] and not quiet["missing"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--level", default="L0")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the dumps here, and use them again")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.keep or Path(temporary)).resolve()
        return sum(not mark(name, root / f"{name}-{options.level}", options) for name in options.runs or RUNS)


if __name__ == "__main__":
    sys.exit(main())
