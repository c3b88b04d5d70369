"""Programs that know nothing of tensortap, for test_launcher.py. The first argument picks one."""

import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x):
        return self.layers(x)


class Prepared(Dataset):
    """It runs a module with weights, which is still no model."""

    def __init__(self):
        self.transform = nn.LayerNorm(8)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(torch.arange(8.0) ** (index % 3)).detach()


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def loop():
    """Three updates, each of two batches."""
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    for workers in (0, 1):
        batches = DataLoader(Prepared(), batch_size=4, num_workers=workers)
        for index, batch in enumerate(batches, 3 * workers):
            nn.MSELoss()(model(batch), batch).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    draws = [random.random(), numpy.random.rand(), hash("text"), model.layers[0].weight.sum().item()]
    print(json.dumps({"draws": draws, "deterministic": torch.are_deterministic_algorithms_enabled()}))


def infer():
    model = Net()
    with torch.no_grad():
        for _ in range(3):
            model(torch.ones(1, 8))


def serve():
    """As inference servers do: the heap is frozen, and the root is called past its hooks."""
    model = Net()
    gc.freeze()
    with torch.inference_mode():
        for _ in range(3):
            model.forward(torch.ones(1, 8))


def scaled():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for factor in (1.0, 1e38, 1.0):
        scaler.scale(model(torch.ones(4, 8)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def trainer():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (24, 6))]
    arguments = TrainingArguments(
        "trained",
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to=[],
    )
    Trainer(model, arguments, train_dataset=rows).train()


def accelerated():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2), Net()
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(Prepared(), batch_size=2)
    )
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()


def ddp():
    train(nn.parallel.DistributedDataParallel(Net()))


def fsdp():
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    model, mesh = Net(), init_device_mesh("cpu", (2,))
    for part in (model.layers[0], model):
        fully_shard(part, mesh=mesh)
    train(model)


def pipeline():
    """The second stage begins each step by receiving, before any module runs."""
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        buffer = torch.empty(4, 8)
        if dist.get_rank() == 0:
            dist.send((hidden := model(torch.randn(4, 8))).detach(), 1)
            dist.recv(buffer, 1)
            hidden.backward(buffer)
        else:
            dist.recv(buffer, 0)
            model(buffer.requires_grad_()).sum().backward()
            dist.send(buffer.grad, 0)
        optimizer.step()


def in_a_group(job, rank=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    job()
    dist.barrier()
    dist.destroy_process_group()


def children():
    """One rank is forked and the other spawned."""
    methods = map(multiprocessing.get_context, ("fork", "spawn"))
    ranks = [method.Process(target=in_a_group, args=(pipeline, rank)) for rank, method in enumerate(methods)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


def cluster():
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, this server asks cloud metadata addresses where it runs.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    # A socket's path must be short, and a test's folder is not.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 80 << 20}
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, **sizes)

        @ray.remote
        class Worker:
            def run(self, rank):
                in_a_group(ddp, rank)

        workers = [Worker.remote() for _ in range(2)]
        ray.get([worker.run.remote(rank) for rank, worker in enumerate(workers)])
        ray.shutdown()


def with_its_own_debugger():
    from msprobe.pytorch import PrecisionDebugger

    model, debugger = Net(), PrecisionDebugger(dump_path="own", level="L0")
    for _ in range(2):
        model(torch.ones(1, 8))
    debugger.start(model)
    train(model)
    debugger.stop()
    print(PrecisionDebugger.__module__)


def crash():
    train(Net(), steps=2)
    raise ValueError("out of data")


if __name__ == "__main__":
    program = globals()[sys.argv[1]]
    in_a_group(program) if "RANK" in os.environ else program()
