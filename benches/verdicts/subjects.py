"""Pretrained models with real inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
import transformers
from torch import Tensor, nn

TEXTS = [
    "The harbour froze over in the second week of January, and for the first time in forty years the ferry stayed at "
    "its berth. Children walked out to the lighthouse, while their parents argued about whether the ice would hold. "
    "By March the thaw had come, and nobody spoke of it again except the harbour master, who kept a photograph.",
    "To invert a matrix, reduce it to the identity by row operations, and apply the same operations to the identity. "
    "If a pivot is zero, swap rows; if every candidate is zero, the matrix is singular.",
]
Batch = dict[str, Tensor]


def _tokens(name: str, repeats: int) -> Batch:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer([" ".join([text] * repeats) for text in TEXTS], return_tensors="pt", padding=True)
    batch = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _masked_tokens(name: str, repeats: int) -> Batch:
    batch = _tokens(name, repeats)
    hidden = torch.arange(batch["labels"].shape[1]) % 7 == 3
    mask_token = transformers.AutoTokenizer.from_pretrained(name).mask_token_id
    batch["input_ids"] = batch["input_ids"].masked_fill(hidden, mask_token)
    batch["labels"] = batch["labels"].masked_fill(~hidden, -100)
    return batch


def _photographs(name: str, repeats: int) -> Batch:
    """The two photographs that scikit-learn ships, with the ImageNet classes of a palace and a daisy."""
    from sklearn.datasets import load_sample_images

    images = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    pixels = nn.functional.interpolate(images, (224, 224), mode="bilinear", antialias=True).contiguous()
    return {"pixel_values": (pixels - 0.45) / 0.25, "labels": torch.tensor([698, 985])}


@dataclass(frozen=True)
class Subject:
    name: str
    head: str
    make_batch: Callable[[str, int], Batch]
    has_fused_attention: bool = True

    def load(self, dtype: torch.dtype = torch.float32, attention: str | None = None) -> Any:
        options = {"attn_implementation": attention} if attention and self.has_fused_attention else {}
        return getattr(transformers, self.head).from_pretrained(self.name, dtype=dtype, **options).eval()

    def batch(self, dtype: torch.dtype = torch.float32, repeats: int = 1) -> Batch:
        batch = self.make_batch(self.name, repeats)
        return {key: value.to(dtype) if value.is_floating_point() else value for key, value in batch.items()}


# The rules were developed on these.
DEVELOPMENT = {
    "smollm2": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", _tokens),
    "bert": Subject("google-bert/bert-base-uncased", "AutoModelForMaskedLM", _masked_tokens),
    "resnet": Subject("microsoft/resnet-50", "AutoModelForImageClassification", _photographs, False),
}
HELD_OUT = {
    "gpt2": Subject("openai-community/gpt2", "AutoModelForCausalLM", _tokens),
    "vit": Subject("google/vit-base-patch16-224", "AutoModelForImageClassification", _photographs),
    "t5": Subject("google-t5/t5-small", "AutoModelForSeq2SeqLM", _tokens, False),
}
