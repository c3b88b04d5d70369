"""A pretrained model in bf16 against fp32: first as it is, then with a fault in one layer.

It needs `transformers`, and downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import tensortap
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed the stairs twice each night to wind the clockwork that turned the lamp. "
    "In winter the wind was so strong that he tied a rope from the cottage door to the tower, and followed it "
    "with his eyes shut. Ships that passed never knew his name, but every captain knew his light."
)


def run(dump: Path, dtype: torch.dtype, with_fault: bool = False) -> Path:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if with_fault:
        # As a fused attention kernel does when it scales by the model's width in place of the head's.
        model.model.layers[14].self_attn.scaling = model.config.hidden_size**-0.5
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with tensortap.capture(model, dump):
        model(input_ids=tokens, labels=tokens).loss.backward()
    return dump


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        golden = run(Path(scratch, "fp32"), torch.float32)
        for name, with_fault in (("bf16", False), ("bf16 with a fault", True)):
            answer = tensortap.compare(run(Path(scratch, name), torch.bfloat16, with_fault), golden)
            print(f"{name}: {answer.verdict}")
            if culprit := answer.culprit:
                print(f"  {culprit.module}, {culprit.phase}\n  {culprit.source}\n  {culprit.reason}")


if __name__ == "__main__":
    main()
