"""What verl lacks on a CPU: a device, a training engine and a rollout engine. verl loads this in each process.

The trainers, workers, agent loops, queues and losses are verl's own.
"""

import contextlib
import importlib
import sys
from unittest.mock import AsyncMock, Mock

import ray
import torch
import torch.distributed as dist
from tensortap._imports import after_import

# Each model and optimizer in this process, by role.
MODELS = {}


def on_import(module):
    return lambda patch: after_import(module, lambda: patch(sys.modules[module]))


def build(role, path):
    from transformers import LlamaForCausalLM, LlamaForTokenClassification

    torch.manual_seed(0)
    if role == "critic":
        model = LlamaForTokenClassification.from_pretrained(path, num_labels=1)
        model.dropout.p = 0.0
    else:
        model = LlamaForCausalLM.from_pretrained(path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    MODELS[role] = model, optimizer, {name: weight.clone() for name, weight in model.state_dict().items()}
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)


def join_group(*_, **__):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


for name in ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved", "empty_cache"):
    setattr(torch.cpu, name, lambda *_: 0)
torch.cpu.mem_get_info = lambda: (0, 0)
torch.cpu.get_device_name = lambda *_: "CPU"

with contextlib.suppress(ImportError):
    from verl.plugin.platform import platform_cuda, platform_manager

    class Cpu(platform_cuda.PlatformCUDA):
        device_name, device_module = "cpu", torch.cpu
        current_device = staticmethod(lambda: "cpu")
        set_allocator_settings = empty_cache = staticmethod(lambda *_: None)

    platform_manager.set_platform(Cpu())


@on_import("verl.utils.distributed")
def _(module):
    module.initialize_global_process_group_ray = join_group


@on_import("verl.utils.attention_utils")
def _(module):
    """verl has plain torch versions of flash-attn's padding functions, and takes them on an NPU."""

    def functions():
        own = importlib.import_module("verl.utils.npu_flash_attn_utils")
        return own.index_first_axis, own.pad_input, own.rearrange, own.unpad_input

    module._get_attention_functions = functions


@on_import("verl.workers.rollout.replica")
def _(module):
    from rollout_server import Server

    class Replica(module.RolloutReplica):
        sleep = wake_up = start_profile = stop_profile = AsyncMock()

        async def launch_servers(self):
            self._server_handle = ray.remote(Server).remote(self.model_config.path)
            self.servers, self._server_address = [self._server_handle], "stand-in"
            self._server_handle.wait_for_engine.remote()

    module.RolloutReplicaRegistry.register("stand_in", lambda: Replica)


@on_import("verl.workers.fsdp_workers")
def _(module):
    """0.7's default workers, with their models not sharded."""

    def build_policy(self, model_path, role, **_):
        self.tokenizer, self.processor = module.hf_tokenizer(model_path), None
        model, *training = build(role, model_path)
        return model, *training, model.config

    def build_critic(self, config):
        self.tokenizer, self.processor = module.hf_tokenizer(config.model.path), None
        model, *training = build("critic", config.model.path)
        self.critic_model_config = model.config
        return model, *training

    if ray.is_initialized() and "WG_PREFIX" in module.os.environ:
        join_group()
    module.FSDPCheckpointManager = Mock()
    policy = module.ActorRolloutRefWorker
    policy._build_model_optimizer, policy._build_rollout, policy.rollout_mode = build_policy, no_rollout, no_sync
    module.CriticWorker._build_critic_model_optimizer = build_critic


def no_rollout(*_, **__):
    pass


async def no_sync(_):
    pass


@on_import("verl.workers.engine_workers")
def _(module):
    from cpu_engine import CpuEngine

    importlib.import_module("verl.workers.engine").EngineRegistry.get_engine_cls = lambda *_: CpuEngine
    module.get_rollout_class = lambda *_: lambda **_: AsyncMock()


for trainer in ("verl.trainer.ppo.ray_trainer", "verl.trainer.ppo.v1.trainer_base"):

    @on_import(trainer)
    def _(module):
        from scenarios import run_each_scenario

        run_each_scenario(getattr(module, "RayPPOTrainer", None) or module.PPOTrainer)
