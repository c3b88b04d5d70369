"""The PyTorch steps that are timed. Capture was tuned on the first three alone."""

from __future__ import annotations

from typing import Any, Callable

import torch
import transformers

Workload = tuple[Any, Callable[[], object]]

_PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NARROW = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}


def _training(model: Any, **batch: object) -> Workload:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def _on_text(model: Any, *shape: int) -> Workload:
    text = torch.randint(1024, shape)
    return _training(model, input_ids=text, labels=text, use_cache=False)


def _untrained(kind: str, **sizes: int) -> Any:
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def small() -> Workload:
    return _on_text(_untrained("llama", num_hidden_layers=8, num_key_value_heads=2, **_NARROW), 2, 32)


def decode() -> Workload:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(_PRETRAINED, dtype=torch.bfloat16)
    prompt = torch.randint(1024, (1, 16))
    return model, lambda: model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False)


def large() -> Workload:
    return _on_text(transformers.AutoModelForCausalLM.from_pretrained(_PRETRAINED, dtype=torch.float32), 1, 256)


def experts() -> Workload:
    return _on_text(_untrained("mixtral", num_hidden_layers=4, num_key_value_heads=2, **_NARROW), 4, 64)


def resnet() -> Workload:
    config = transformers.AutoConfig.for_model(
        "resnet", layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    model = transformers.AutoModelForImageClassification.from_config(config).to(memory_format=torch.channels_last)
    images = torch.randn(8, 3, 128, 128).contiguous(memory_format=torch.channels_last)
    return _training(model, pixel_values=images, labels=torch.randint(2, (8,)))


class _Float8Linear(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # Column-major, as fp8 kernels want it.
        self.weight = torch.nn.Buffer(torch.randn(width, width).to(torch.float8_e4m3fn).t())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float() @ self.weight.float()).div(len(self.weight) ** 0.5).to(torch.float8_e4m3fn)


def fp8() -> Workload:
    model = torch.nn.Sequential(*(_Float8Linear(1024) for _ in range(16)))
    return model, torch.no_grad()(lambda: model(torch.randn(256, 1024).to(torch.float8_e4m3fn)))


def make(name: str) -> Workload:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return {workload.__name__: workload for workload in (small, decode, large, experts, resnet, fp8)}[name]()
