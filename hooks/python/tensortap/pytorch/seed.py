"""Making two runs draw the same random numbers."""

from __future__ import annotations

import functools
import importlib.util
import os
import random
from typing import Any, Callable

import torch
import torch.nn.functional as F

_ASCEND_DETERMINISM = {
    "HCCL_DETERMINISTIC": "True",
    "LCCL_DETERMINISTIC": "1",
    "CLOSE_MATMUL_K_SHIFT": "1",
    "ATB_LLM_LCOC_ENABLE": "0",
}


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seeds Python, NumPy and torch on every device.

    `mode` sets `torch.use_deterministic_algorithms`. `rm_dropout` turns dropout off, which is the only
    way to make it agree between different kinds of device.
    """
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}")
    if is_enhanced:
        raise ValueError("tensortap does not support is_enhanced; use rm_dropout=True, or seed before each step")
    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    if importlib.util.find_spec("numpy"):
        import numpy

        numpy.random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(mode)
    # Set without asking for a GPU: asking would start CUDA, which a later fork cannot survive.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if importlib.util.find_spec("torch_npu"):
        os.environ.update(_ASCEND_DETERMINISM)
        importlib.import_module("torch_npu").npu.manual_seed_all(seed)
    if rm_dropout:
        _remove_dropout()


@functools.cache
def _remove_dropout() -> None:
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        setattr(F, name, _with_zero(getattr(F, name), 1, "p"))
    F.scaled_dot_product_attention = _with_zero(F.scaled_dot_product_attention, 4, "dropout_p")


def _with_zero(function: Callable[..., torch.Tensor], position: int, keyword: str) -> Callable[..., torch.Tensor]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **{**kwargs, keyword: 0.0})

    return call
