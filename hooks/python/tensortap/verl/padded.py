"""`RayPPOTrainer`, whose batches are `DataProto`s of padded tensors: 0.7, 0.8, and 0.9 with `use_v1=false`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch

from tensortap.verl.adapter import Adapter
from tensortap.verl.settings import GENERATE

_LAYOUT = "padded"
_POSITION = "tensortap_position"


class PaddedTrainer(Adapter):
    # What the trainer keeps of the prompts while the rollout runs, and then joins to its result.
    _prompts: Any = None
    # Where each of the rollout's samples is after balancing.
    _rows: torch.Tensor | None = None

    def attach_to_rollout(self, manager: Any) -> None:
        self.wrap(self.trainer, "_get_gen_batch", self._split_prompts)
        self.wrap(manager, "generate_sequences", self._generate)
        self.wrap(self.trainer, "_balance_batch", self._balance)

    def fields(self, batch: Any, result: Any, names: Iterable[str]) -> Mapping[str, torch.Tensor]:
        result = result[0] if isinstance(result, tuple) else result
        sources = [batch.batch] if result is None else [batch.batch, result.batch]
        found = {name: source[name] for source in sources for name in names if name in source}
        return found if self._rows is None else {name: tensor[self._rows] for name, tensor in found.items()}

    def metrics(self, result: Any, arguments: list[Any]) -> Mapping[str, Any]:
        return dict(result.meta_info["metrics"])

    def _split_prompts(self, split: Any, batch: Any) -> Any:
        self._prompts = batch
        return split(batch)

    def _generate(self, generate: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.meta_info.get("validate"):
            return generate(request, *args, **kwargs)
        if self.collector.is_replaying:
            result = self._replay(request)
        else:
            with self.collector.stage(GENERATE):
                result = generate(request, *args, **kwargs)
            self.collector.save_rollout(
                lambda: {"layout": _LAYOUT, "prompts": _parts(self._prompts), "result": _parts(result)}
            )
        self._rows = None
        self.save_rollout_tensors(result)
        return result

    def _replay(self, request: Any) -> Any:
        saved = self.collector.load_rollout(_LAYOUT)
        result = _joined(type(request), saved["result"])
        if len(result) != len(request):
            raise ValueError(
                f"the saved rollout has {len(result)} samples, and this step asks for {len(request)}. "
                "Use the saved run's data.train_batch_size and rollout.n"
            )
        if self._prompts is not None and saved["prompts"] is not None:
            # Or the responses would be rewarded by the answers to other questions.
            prompts = _joined(type(request), saved["prompts"])
            self._prompts.batch, self._prompts.non_tensor_batch = prompts.batch, prompts.non_tensor_batch
        return result

    def _balance(self, balance: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch.non_tensor_batch[_POSITION] = numpy.arange(len(batch))
        try:
            return balance(batch, *args, **kwargs)
        finally:
            self._rows = torch.from_numpy(batch.non_tensor_batch.pop(_POSITION)).argsort()


def _parts(data: Any) -> dict[str, object] | None:
    if data is None:
        return None
    tensors = None if data.batch is None else dict(data.batch.items())
    return {"size": len(data), "tensors": tensors, "others": data.non_tensor_batch, "meta_info": data.meta_info}


def _joined(data_proto: Any, parts: Mapping[str, Any]) -> Any:
    from tensordict import TensorDict

    batch = None if parts["tensors"] is None else TensorDict(parts["tensors"], batch_size=[parts["size"]])
    return data_proto(batch=batch, non_tensor_batch=parts["others"], meta_info=parts["meta_info"])
