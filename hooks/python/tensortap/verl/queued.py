"""The `PPOTrainer`s of 0.8 and 0.9, whose batches are keys into a TransferQueue of unpadded samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensortap.verl.adapter import Adapter
from tensortap.verl.settings import GENERATE

_LAYOUT = "queued"
_TRAIN = "train"
_STEP_TAGS = ("global_steps", "min_global_steps", "max_global_steps")


class QueuedTrainer(Adapter):
    def attach_to_rollout(self, manager: Any) -> None:
        # Samples arrive in any order and under random keys. The order of their prompts is the same in every run.
        self._prompt_numbers: dict[str, int] = {}
        self._submitted = 0
        self._keys: list[str] = []
        self.wrap(manager, "generate_sequences", self._submit)
        self.wrap(self.trainer.replay_buffer, "sample", self._sample)
        # 0.9 announces prompts in the queue before it submits them, and its `sample` also returns metrics.
        self._is_v1 = hasattr(self.trainer, "_submit_batch_to_rollout")
        if self._is_v1 and self.collector.is_replaying:
            self.wrap(self.trainer, "_submit_batch_to_rollout", lambda _submit, prompts: len(prompts))

    def fields(self, batch: Any, result: Any, names: Iterable[str]) -> Mapping[str, torch.Tensor]:
        present = set(batch.keys)
        columns = _columns([key for key in self._keys if key in present], list(names))
        if "input_ids" in columns and "attention_mask" not in columns:
            columns["attention_mask"] = [torch.ones_like(row) for row in columns["input_ids"]]
        return {name: _padded(rows) for name, rows in columns.items() if isinstance(rows[0], torch.Tensor)}

    def metrics(self, result: Any, arguments: list[Any]) -> Mapping[str, Any]:
        return dict(arguments[0])

    def _submit(self, generate: Any, prompts: Any) -> Any:
        if "validate" in prompts:
            return generate(prompts)
        if self.collector.is_replaying:
            return None
        self._prompt_numbers.update({uid: number for number, uid in enumerate(prompts["uid"], self._submitted)})
        self._submitted += len(prompts)
        self.collector.start(GENERATE)
        return generate(prompts)

    def _sample(self, sample: Any, *, partition_id: str, **kwargs: Any) -> Any:
        if partition_id != _TRAIN:
            return sample(partition_id=partition_id, **kwargs)
        if self.collector.is_replaying:
            batch = self._replay()
            result: Any = (batch, {}) if self._is_v1 else batch
        else:
            result = sample(partition_id=partition_id, **kwargs)
            self.collector.stop(GENERATE)
            batch = result[0] if self._is_v1 else result
            self._keys = sorted(batch.keys, key=self._place)
            for key in batch.keys:
                self._prompt_numbers.pop(key.rsplit("_", 2)[0], None)
            self.collector.save_rollout(lambda: self._whole(batch))
        self.save_rollout_tensors(batch)
        return result

    def _place(self, key: str) -> tuple[int, list[tuple[int, str]]]:
        """A key is `<uid>_<response>_<turn>`."""
        uid, *numbers = key.rsplit("_", 2)
        return self._prompt_numbers.get(uid, -1), [(len(number), number) for number in numbers]

    def _whole(self, batch: Any) -> dict[str, object]:
        meta = {"keys": batch.keys, "tags": batch.tags, "extra_info": batch.extra_info, "sorted_keys": self._keys}
        return {"layout": _LAYOUT, "step": self.trainer.global_steps, "columns": _columns(batch.keys, None), **meta}

    def _replay(self) -> Any:
        import transfer_queue
        from verl.utils.tensordict_utils import list_of_dict_to_tensordict

        saved = self.collector.load_rollout(_LAYOUT)
        keys, tags, columns, self._keys = saved["keys"], saved["tags"], saved["columns"], saved["sorted_keys"]
        # So that the samples are as stale as they were.
        for tag in tags:
            steps = {name: tag[name] for name in _STEP_TAGS if tag.get(name) is not None}
            tag.update({name: step + self.trainer.global_steps - saved["step"] for name, step in steps.items()})
        # One by one, as the agent loop puts them.
        for key, tag, *row in zip(keys, tags, *columns.values()):
            fields = list_of_dict_to_tensordict([dict(zip(columns, row))])
            transfer_queue.kv_batch_put(keys=[key], partition_id=_TRAIN, fields=fields, tags=[tag])
        return transfer_queue.KVBatchMeta(keys=keys, tags=tags, partition_id=_TRAIN, extra_info=saved["extra_info"])


def _columns(keys: list[str], names: list[str] | None) -> dict[str, list[Any]]:
    """For each field, each sample's value."""
    import transfer_queue

    data = transfer_queue.kv_batch_get(keys=keys, partition_id=_TRAIN, select_fields=names)
    return {
        name: list(column.unbind()) if isinstance(column, torch.Tensor) else column.tolist()
        for name, column in data.items()
    }


def _padded(rows: list[torch.Tensor]) -> torch.Tensor:
    """With zeros on the right."""
    shape = [max(sizes) for sizes in zip(*(row.shape for row in rows))]
    padded = rows[0].new_zeros([len(rows), *shape])
    for target, row in zip(padded, rows):
        target[tuple(map(slice, row.shape))] = row
    return padded
