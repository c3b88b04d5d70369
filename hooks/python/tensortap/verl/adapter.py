"""What verl's two kinds of trainer have in common: the methods that run the stages, and the names of the key data."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import torch

from tensortap.pytorch.patch import patched
from tensortap.verl.collector import Collector
from tensortap.verl.settings import CRITIC_UPDATE, GENERATE, LOG_PROB, REFERENCE, UPDATE, VALUES

# The tag of each of verl's fields. `compare/src/read/stage.rs` gives each tag its stage.
_TOKENS = ("prompts", "responses", "response_mask", "input_ids", "attention_mask", "position_ids")
_ROLLOUT = {**{name: name for name in _TOKENS}, "rollout_log_probs": "rollout_log_prob"}
_ADVANTAGES = {"rm_scores": "rewards", "advantages": "advantages", "returns": "returns"}
_FORWARDS = {
    "_compute_old_log_prob": (LOG_PROB, {"old_log_probs": "old_log_prob"}),
    "_compute_ref_log_prob": (REFERENCE, {"ref_log_prob": "ref_log_prob"}),
    "_compute_values": (VALUES, {"values": "values"}),
}
_UPDATES = {"_update_critic": (CRITIC_UPDATE, "critic"), "_update_actor": (UPDATE, "actor")}


class Adapter(abc.ABC):
    """Patches one trainer object until `patches` is closed."""

    def __init__(self, collector: Collector, trainer: Any, patches: contextlib.ExitStack) -> None:
        self.collector, self.trainer, self._patches = collector, trainer, patches
        self._has_advantages = False

    def attach(self, manager: Any) -> None:
        self.attach_to_rollout(manager)
        for method, (stage, tags) in _FORWARDS.items():
            self.wrap(self.trainer, method, functools.partial(self._forward, stage, tags))
        for method, (stage, role) in _UPDATES.items():
            self.wrap(self.trainer, method, functools.partial(self._update, stage, role))

    def wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original first."""
        self._patches.enter_context(patched(owner, method, functools.partial(wrapper, getattr(owner, method))))

    @abc.abstractmethod
    def attach_to_rollout(self, manager: Any) -> None: ...

    @abc.abstractmethod
    def fields(self, batch: Any, result: Any, names: Iterable[str]) -> Mapping[str, torch.Tensor]:
        """Those of `names` that the batch or a stage's result has, padded, with the samples in the rollout's order."""

    @abc.abstractmethod
    def metrics(self, result: Any, arguments: list[Any]) -> Mapping[str, Any]:
        """What an update reported."""

    def save_rollout_tensors(self, batch: Any) -> None:
        self._has_advantages = False
        self._save(GENERATE, batch, None, _ROLLOUT)

    def _forward(self, stage: str, tags: Mapping[str, str], run: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self.collector.stage(stage):
            result = run(batch, *args, **kwargs)
        self._save(stage, batch, result, tags)
        return result

    def _update(self, stage: str, role: str, run: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._has_advantages:
            self._has_advantages = True
            self._save("the advantages", batch, None, _ADVANTAGES)
        with self.collector.stage(stage):
            result = run(batch, *args, **kwargs)
        self.collector.save(stage, lambda: _losses(role, self.metrics(result, [*args, *kwargs.values()])))
        return result

    def _save(self, stage: str, batch: Any, result: Any, tags: Mapping[str, str]) -> None:
        def tagged() -> dict[str, torch.Tensor]:
            fields = self.fields(batch, result, {*tags, "response_mask"})
            return {tag: _unpadded(fields[name], fields) for name, tag in tags.items() if name in fields}

        self.collector.save(stage, tagged)


def _unpadded(tensor: torch.Tensor, fields: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """What a model computes for padding depends on its kernels and never reaches the loss, so it is saved as 0."""
    mask = fields.get("response_mask")
    is_per_token = mask is not None and tensor.is_floating_point() and tensor.shape == mask.shape
    return tensor.masked_fill(fields["response_mask"] == 0, 0) if is_per_token else tensor


def _losses(role: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    from verl.utils.metric import reduce_metrics

    own = {name: value for name, value in metrics.items() if name.startswith(f"{role}/")}
    chosen = reduce_metrics({name: own[name] for name in sorted(own) if name.endswith(("loss", "grad_norm"))})
    return {name.replace("/", "_"): float(value) for name, value in chosen.items()}
