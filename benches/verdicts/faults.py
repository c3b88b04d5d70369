"""Faults to plant. Each changes a loaded model, and the change is undone when its context ends."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Distortion = Callable[[Tensor, float], Tensor]


@dataclass
class Fault:
    label: str
    module: str
    phase: str
    plant: Callable[[Any, Fault], contextlib.AbstractContextManager[object]]
    # The relative error that it causes where it is planted, measured as it runs.
    sizes: list[float] = field(default_factory=list)

    def measured(self, right: Tensor, wrong: Tensor) -> Tensor:
        self.sizes.append(((wrong.float() - right.float()).norm() / right.float().norm()).item())
        return wrong


def _last_channels(x: Tensor, size: float) -> Tensor:
    width = x.shape[-1]
    return torch.arange(width) >= width - max(1, round(width * size**2))


DISTORTIONS: dict[str, Distortion] = {
    "scaled": lambda x, size: x * (1 + size),
    "shifted": lambda x, size: x + size * x.detach().float().square().mean().sqrt().to(x.dtype),
    "noisy": lambda x, size: x * (1 + size * torch.randn(x.shape)).to(x.dtype),
    "tail not written": lambda x, size: x.masked_fill(_last_channels(x, size), 0),
    "tail misplaced": lambda x, size: torch.where(_last_channels(x, size), x.roll(1, -1), x),
}


def _in_forward(change: Callable[[Any, tuple[Any, ...], Tensor], Tensor]) -> Callable[[Any, Fault], Any]:
    def plant(model: Any, fault: Fault) -> Any:
        def hook(module: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
            right = result if isinstance(result, Tensor) else result[0]
            wrong = fault.measured(right, change(module, args, right))
            return wrong if isinstance(result, Tensor) else (wrong, *result[1:])

        return model.get_submodule(fault.module).register_forward_hook(hook)

    return plant


def _in_backward(distort: Distortion, size: float) -> Callable[[Any, Fault], Any]:
    def plant(model: Any, fault: Fault) -> Any:
        def hook(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            own = args[0].clone()
            own.grad_fn.register_hook(lambda grads, _: (fault.measured(grads[0], distort(grads[0], size)),))
            return (own, *args[1:])

        return model.get_submodule(fault.module).register_forward_pre_hook(hook)

    return plant


def _in_weight(distort: Distortion, size: float) -> Callable[[Any, Fault], Any]:
    def plant(model: Any, fault: Fault) -> Any:
        module = model.get_submodule(fault.module)
        wrong = nn.Parameter(fault.measured(module.weight, distort(module.weight.detach(), size)))
        return mock.patch.dict(module._parameters, weight=wrong)

    return plant


def random_faults(sites: dict[str, list[str]], count: int, sizes: tuple[float, float], seed: int) -> Iterator[Fault]:
    """`sites` lists the modules that can take each kind: `output`, `gradient` and `weight`."""
    draw = random.Random(seed)
    for _ in range(count):
        kind, name = draw.choice(["output"] * 3 + ["gradient"] * 2 + ["weight"]), draw.choice(list(DISTORTIONS))
        distort, size = DISTORTIONS[name], sizes[0] * (sizes[1] / sizes[0]) ** draw.random()
        plant = {
            "output": _in_forward(lambda _, __, right, distort=distort, size=size: distort(right, size)),  # type: ignore[misc]
            "gradient": _in_backward(distort, size),
            "weight": _in_weight(distort, size),
        }[kind]
        yield Fault(f"{kind} {name}", draw.choice(sites[kind]), "backward" if kind == "gradient" else "forward", plant)


def _other_epsilon(module: Any, args: tuple[Any, ...], _: Tensor) -> Tensor:
    name = "eps" if hasattr(module, "eps") else "variance_epsilon"
    with mock.patch.object(module, name, 1e-3):
        result: Tensor = module.forward(*args)
    return result


def _other_gelu(module: Any, args: tuple[Any, ...], _: Tensor) -> Tensor:
    return F.gelu(args[0], approximate="none" if "New" in type(module).__name__ else "tanh")


def _rotary_angles_in_bf16(model: Any, fault: Fault) -> Any:
    def hook(module: Any, _: Any, kwargs: dict[str, Tensor], result: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        angles = (kwargs["position_ids"][..., None].bfloat16() * module.inv_freq.bfloat16()).float().repeat(1, 1, 2)
        return angles.cos().to(result[0]), fault.measured(result[1], angles.sin().to(result[1]))

    return model.get_submodule(fault.module).register_forward_hook(hook, with_kwargs=True)


def _other_rotary_pairing(model: Any, fault: Fault) -> Any:
    attention = model.get_submodule(fault.module)
    forward = attention.forward

    def rotate_neighbours(x: Tensor) -> Tensor:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    def faulty(*args: Any, **kwargs: Any) -> Any:
        fault.sizes.append(1.0)
        with mock.patch(f"{type(attention).__module__}.rotate_half", rotate_neighbours):
            return forward(*args, **kwargs)

    return mock.patch.object(attention, "forward", faulty)


def _mean_of_means(model: Any, fault: Fault) -> Any:
    loss = model.loss_function

    def faulty(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
        means = [loss(logits[row : row + 1], labels[row : row + 1], **options) for row in range(len(labels))]
        return fault.measured(loss(logits, labels, **options), torch.stack(means).mean())

    return mock.patch.object(type(model), "loss_function", staticmethod(faulty))


@contextlib.contextmanager
def _on_top_of_int8(model: Any, fault: Fault) -> Iterator[None]:
    with contextlib.ExitStack() as changes:
        for module in model.modules():
            if getattr(module, "weight", None) is not None and module.weight.dim() > 1:
                step = module.weight.detach().abs().flatten(1).amax(1).view(-1, *[1] * (module.weight.dim() - 1)) / 127
                rounded = nn.Parameter((module.weight.detach() / step).round().nan_to_num() * step)
                changes.enter_context(mock.patch.dict(module._parameters, weight=rounded))
        with _in_forward(lambda _, args, __: F.elu(args[0]))(model, fault):
            yield


def field_faults(model: Any) -> Iterator[Fault]:
    """Bugs from public reports, wherever this model has the part that each needs."""

    def paths(*words: str) -> list[str]:
        return [path for path, module in model.named_modules() if any(word in type(module).__name__ for word in words)]

    if norms := paths("LayerNorm", "RMSNorm", "BatchNorm"):
        yield Fault("a norm with a fixed epsilon", norms[0], "forward", _in_forward(_other_epsilon))
    if gelus := paths("GELU"):
        yield Fault("the other GELU", gelus[len(gelus) // 2], "forward", _in_forward(_other_gelu))
    if activations := paths("GELU", "SiLU", "ReLU"):
        yield Fault(
            "int8 everywhere, and a wrong activation", activations[len(activations) // 2], "forward", _on_top_of_int8
        )
    if rotary := paths("RotaryEmbedding"):
        yield Fault("rotary angles in bf16", rotary[0], "forward", _rotary_angles_in_bf16)
        yield Fault("the other rotary pairing", paths("Attention")[5], "forward", _other_rotary_pairing)
    if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        yield Fault("a mean of micro-batch means", "", "forward", _mean_of_means)
