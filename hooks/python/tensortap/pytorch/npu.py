"""What level L2 needs of torch_npu. The operators themselves are recorded by the library."""

import torch


def drain_task_queue() -> None:
    """torch_npu launches from a thread of its own, so operators could land on the wrong side of a start or stop."""
    npu = getattr(torch, "npu", None)
    if npu is not None and npu.is_initialized():
        # Waiting would break a graph that is being captured. Older releases cannot capture.
        is_capturing = getattr(npu, "is_current_stream_capturing", lambda: False)
        if not is_capturing():
            npu.synchronize()
