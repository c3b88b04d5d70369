"""Layer dumps, in a process that holds a model. The trainer sends these functions here through Ray."""

from __future__ import annotations

import contextlib
import operator
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tensortap._native import Session
from tensortap.core.files import write_private
from tensortap.pytorch.automatic import Automatic
from tensortap.pytorch.names import Models, as_list
from tensortap.pytorch.recorder import Recorder

# Where the engine workers, then 0.7's FSDP and Megatron workers, keep each model.
_ACTOR = ("actor.engine.module", "actor_module_fsdp", "actor_module")
_MODELS = {
    "actor": _ACTOR,
    # With LoRA, the reference is the actor without its adapter.
    "reference": ("ref.engine.module", "ref_module_fsdp", "ref_module", *_ACTOR),
    "critic": ("engine.module", "critic_module"),
}


class Order(NamedTuple):
    """All that a process needs to know to record one stage of one step."""

    root: str
    stage: str
    step: int
    level: str
    task: str
    with_memory: bool
    first_token: int
    last_token: int
    # Each rollout replica counts its ranks from 0.
    first_rank: int = 0


class Stage:
    """One recorder serves all of a stage's steps, since a new one would move the earlier steps aside."""

    def __init__(self, order: Order) -> None:
        config = {"dump_path": Path(order.root, order.stage), "level": order.level, "task": order.task}
        self._recorder = Recorder(Session.open(None, config))
        self._span = contextlib.ExitStack()
        Automatic.give_way()

    def start(self, order: Order, model: Models) -> None:
        rank = order.first_rank + (dist.get_rank() if dist.is_available() and dist.is_initialized() else 0)
        self._recorder.set_step(order.step)
        self._recorder.start(model, rank_id=rank)
        if order.with_memory:
            self._span.enter_context(self._memory_history(order, rank))

    def stop(self) -> None:
        self._recorder.stop()
        self._span.close()

    def end_step(self) -> None:
        """Returns once the step can be read as complete, since Ray kills its actors without an exit."""
        self.stop()
        self._recorder.step()
        self._recorder.flush()

    def finish(self) -> None:
        self.stop()
        self._recorder.finish()

    @contextlib.contextmanager
    def _memory_history(self, order: Order, rank: int) -> Iterator[None]:
        # Not the model's own device, which is the CPU while it is offloaded.
        devices = (getattr(torch, name) for name in ("npu", "cuda") if hasattr(torch, name))
        memory = next((device.memory for device in devices if device.is_available()), None)
        if memory is None:
            self._recorder.session.add_unseen("memory_dump: this process has no NPU or GPU allocator")
            self._recorder.session.warn("memory_dump is on, but this process has no NPU or GPU allocator to ask")
            yield
            return
        memory._record_memory_history(max_entries=1_000_000)
        try:
            yield
            # A pickle is what torch's and Ascend's viewers open. Nothing of ours reads it.
            snapshot = pickle.dumps(memory._snapshot())
        finally:
            memory._record_memory_history(enabled=None)
        write_private(
            Path(order.root, "memory_snapshot", order.stage, f"step{order.step}", f"rank{rank}.pickle"), snapshot
        )


_stages: dict[str, Stage] = {}


def stage_of(order: Order) -> Stage:
    if order.stage not in _stages:
        _stages[order.stage] = Stage(order)
    return _stages[order.stage]


def start(worker: Any, order: Order) -> None:
    stage_of(order).start(order, _model_of(worker, order.stage.partition("_")[0]))


def stop(_worker: object, order: Order) -> None:
    stage_of(order).stop()


def end_step(_worker: object, order: Order) -> None:
    stage_of(order).end_step()


def finish(_worker: object, order: Order) -> None:
    if (stage := _stages.pop(order.stage, None)) is not None:
        stage.finish()


def _model_of(worker: Any, role: str) -> Models:
    colocated = getattr(worker, "worker_dict", None) or worker.fused_worker_dict or {"": worker}
    for path in _MODELS[role]:
        for holder in colocated.values():
            with contextlib.suppress(AttributeError, TypeError):
                if as_list(model := operator.attrgetter(path)(holder)):
                    found: Models = model
                    return found
    raise LookupError(f"the worker has no {role} model under any of {', '.join(_MODELS[role])}")
