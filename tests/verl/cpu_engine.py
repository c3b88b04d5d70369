"""Stands in for the FSDP and Megatron engines: one whole model, run sample by sample."""

import contextlib

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils
from verl.workers.engine import BaseEngine
from verl.workers.engine.utils import postprocess_batch_func


class CpuEngine(BaseEngine):
    is_param_offload_enabled = is_optimizer_offload_enabled = False
    train_mode = eval_mode = staticmethod(lambda **_: contextlib.nullcontext())
    get_data_parallel_size = is_mp_src_rank_with_outputs = staticmethod(lambda: 1)
    get_data_parallel_rank = staticmethod(lambda: 0)
    get_data_parallel_group = staticmethod(lambda: dist.group.WORLD)
    get_per_tensor_param = staticmethod(lambda **_: (iter(()), None))
    lr_scheduler_step = staticmethod(lambda: 1e-3)

    def __init__(self, model_config, engine_config, **_):
        self.path, self.is_critic = model_config.path, model_config.model_type == "value_model"
        self.role = "critic" if self.is_critic else "ref" if engine_config.forward_only else "actor"

    def initialize(self):
        from stand_ins import build

        self.module, self.optimizer, _ = build(self.role, self.path)

    def optimizer_zero_grad(self):
        self.optimizer.zero_grad()

    def optimizer_step(self):
        norm = torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
        self.optimizer.step()
        return norm.item()

    def forward_backward_batch(self, data, loss_function, forward_only=False):
        tokens = data["loss_mask"].sum().item()
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=tokens, dp_size=1, use_dynamic_bsz=False)
        rows = [self.run(tokens) for tokens in data["input_ids"].unbind()]
        output = {
            key: torch.nested.as_nested_tensor([row[key] for row in rows], layout=torch.jagged) for key in rows[0]
        }
        loss, metrics = torch.tensor(0.0), {}
        if loss_function is not None:
            loss, metrics = loss_function(model_output=output, data=data, dp_group=dist.group.WORLD)
        if not forward_only:
            loss.backward()
        return postprocess_batch_func([{"model_output": output, "loss": loss.item(), "metrics": metrics}], None, data)

    def run(self, tokens):
        logits = self.module(tokens[None], use_cache=False).logits[0]
        if self.is_critic:
            return {"values": logits[:, 0]}
        scores = logits.log_softmax(-1)
        return {
            "log_probs": scores.gather(-1, tokens.roll(-1)[:, None])[:, 0],
            "entropy": -(scores.exp() * scores).sum(-1),
        }
