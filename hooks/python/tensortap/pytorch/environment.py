"""What a comparison needs to know of the run beyond its tensors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import zlib
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import nn

from tensortap.pytorch.context import Context
from tensortap.pytorch.names import Names
from tensortap.pytorch.patch import patched
from tensortap.pytorch.uncommon import is_capturing_graph, unobserved


@contextlib.contextmanager
def describing(context: Context, model: nn.Module, names: Names) -> Iterator[None]:
    """Goes around a step's first call of a model."""
    session, device, before = context.session, "cpu", ""
    with context.guard():
        device = next((parameter.device.type for parameter in model.parameters()), "cpu")
        session.add_fact("torch", torch.__version__)
        session.add_fact("device", device)
        for family in ("matmul", "conv"):
            if (precision := _float32_precision(device, family)) is not None:
                session.add_fact(f"float32_{family}", precision)
        before = _generator_state(device)
    yield
    with context.guard():
        after = _generator_state(device)
        session.add_fact("generator", f"{before} {after}")
        if before != after:
            session.add_fact(
                "dropout", "".join(f"{named.path}\n" for named in names.by_id.values() if _drops(named.module))
            )


def noting_loss_scalers(context: Context) -> contextlib.AbstractContextManager[None]:
    """A step that a scaler skips runs no optimizer. Torch's, FSDP's and Megatron's all check through this function."""
    check = torch._amp_foreach_non_finite_check_and_unscale_

    def checked(*args: Any, **kwargs: Any) -> None:
        context.session.add_fact("loss_scaler", "checks the gradients")
        check(*args, **kwargs)

    return patched(torch, "_amp_foreach_non_finite_check_and_unscale_", checked)


@contextlib.contextmanager
def noting_graph_replays(context: Context) -> Iterator[None]:
    """A replay runs no Python, so all that can be done is to say that it happened."""

    def noting(replay: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(replay)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if context.tap.active:
                context.session.add_unseen("all that ran in the replay of a device graph")
            return replay(*args, **kwargs)

        return noted

    with contextlib.ExitStack() as patches:
        for device, name in (("cuda", "CUDAGraph"), ("npu", "NPUGraph")):
            if (graph := getattr(getattr(torch, device, None), name, None)) is not None:
                patches.enter_context(patched(graph, "replay", noting(graph.replay)))
        yield


def _generator_state(device: str) -> str:
    source = torch if device == "cpu" else getattr(torch, device, None)
    if source is None or not hasattr(source, "get_rng_state") or is_capturing_graph(device):
        return ""
    if torch._C._are_functorch_transforms_active():
        return ""
    with unobserved():
        state = source.get_rng_state().cpu().contiguous()
    return f"{zlib.crc32(ctypes.string_at(state.data_ptr(), state.nbytes)):08x}"


def _drops(module: nn.Module) -> bool:
    """Whether it is a dropout layer, or has a dropout rate of its own as attention does."""
    rates = (rate for name, rate in vars(module).items() if "drop" in name or name == "p")
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)


def _float32_precision(device: str, family: str) -> str | None:
    """The shorter type that float32 products are really computed in, if any."""
    backends: Any = torch.backends
    if device == "npu":
        return "hf32" if getattr(getattr(torch, device), family).allow_hf32 else None
    if device == "cuda":
        switches = backends.cuda.matmul if family == "matmul" else getattr(backends.cudnn, "conv", backends.cudnn)
    else:
        switches = getattr(backends.mkldnn, family, None)
    # Once a program has set the newer switch, reading the older one raises.
    precision = getattr(switches, "fp32_precision", None)
    if precision is None and getattr(switches, "allow_tf32", False):
        return "tf32"
    return precision if precision in ("tf32", "bf16") else None
