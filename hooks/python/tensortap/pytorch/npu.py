"""What is peculiar to torch_npu."""

import torch

from tensortap._tap import is_plain_npu_format
from tensortap.pytorch.uncommon import is_capturing_graph

_ND = 2


def in_logical_order(tensor: torch.Tensor) -> torch.Tensor:
    """A private format such as FRACTAL_NZ is tiled and padded, so its memory can be neither sliced nor viewed."""
    if tensor.device.type != "npu" or is_plain_npu_format(torch.ops.npu.get_npu_format(tensor)):
        return tensor
    plain: torch.Tensor = torch.ops.npu.npu_format_cast(tensor, _ND)
    return plain


def drain_task_queue() -> None:
    """For level L2. torch_npu launches from its own thread, so operators could land beyond a start or stop."""
    npu = getattr(torch, "npu", None)
    # Waiting would break a graph that is being captured.
    if npu is not None and npu.is_initialized() and not is_capturing_graph("npu"):
        npu.synchronize()
