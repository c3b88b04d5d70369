"""One model in many layouts, healthy or with a fault. It forks its ranks, so that torch is imported once.

Each run is a function of `record`, which captures a model while it is open.
"""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import tensortap
import torch
import torch.distributed as dist
import torch.nn.functional as F
from forking import run_forked
from models import Calls
from rewrites import as_megatron, as_vllm, fuse, gpt2, llama, mixture, phi, qwen, shard_by_hand, stage_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TEXT = torch.randint(1, 60, (4, 10), generator=torch.Generator().manual_seed(1))
PROMPT, NEW_TOKENS = 6, 8
PROMPT_MASK = (torch.arange(PROMPT) >= torch.tensor([[0], [2], [3]])).long()
LENGTHS = [10, 7, 4, 9]
RUNS = {}


def run(name, function, ranks=1, tasks=("tensor",), **options):
    RUNS[name] = (partial(function, **options), ranks, tasks)


def loss_of(result, text):
    logits = getattr(result, "logits", result)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), text[:, 1:].flatten())


def train(record, model=None, batches=(TEXT,), after_backward=lambda: None, **options):
    model = qwen(**options) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    with record(model):
        for text in batches:
            (loss_of(model(input_ids=text), text) / len(batches)).backward()
        after_backward()
        optimizer.step()


def rewritten(record, rewrite):
    train(record, rewrite(qwen()))


def reduce_gradients(model, word, group=None, op=dist.ReduceOp.SUM):
    for name, weight in model.named_parameters():
        if any(part in name for part in word):
            dist.all_reduce(weight.grad, op, group)


def by_hand(record, unreduced="", synced=("q_norm", "k_norm"), change=lambda model: model):
    model = change(shard_by_hand(qwen(), dist.group.WORLD, unreduced))
    train(record, model, after_backward=lambda: reduce_gradients(model, synced))


def fuse_shards(model):
    befores = [layer.mlp.up_proj.before for layer in model.model.layers]
    hooks = [layer.mlp._forward_hooks for layer in model.model.layers]
    for layer, before, own in zip(fuse(model).model.layers, befores, hooks):
        layer.self_attn.qkv_proj.before = layer.mlp.gate_up_proj.before = before
        layer.mlp._forward_hooks = own
    return model


def renamed(model):
    """The fused layer under a name that says nothing."""
    for layer in model.model.layers:
        layer.mlp.both = layer.mlp._modules.pop("gate_up_proj")
        layer.mlp.forward = lambda x, mlp=layer.mlp: mlp.down_proj(mlp.act_fn(mlp.both(x)))
    return model


def with_a_stray_gradient(model):
    model.model.layers[1].input_layernorm.weight.register_hook(lambda grad: grad * (1 + dist.get_rank() / 10))
    return model


def with_dtensors(record):
    model, mesh = qwen(), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        columns = [f"self_attn.{name}_proj" for name in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
        plan = {name: ColwiseParallel() for name in columns}
        parallelize_module(
            layer, mesh, plan | {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        )
    train(record, model, after_backward=lambda: reduce_gradients(model, ("q_norm", "k_norm")))


def fsdp(record, batches):
    model, mesh = qwen(), init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    train(record, fully_shard(model, mesh=mesh), batches(dist.get_rank()))


def in_two_dimensions(record):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = shard_by_hand(qwen(), mesh.get_group("tensor"))

    def synchronise():
        reduce_gradients(model, ("q_norm", "k_norm"), mesh.get_group("tensor"))
        reduce_gradients(model, ("",), mesh.get_group("data"), dist.ReduceOp.AVG)

    train(record, model, [TEXT.chunk(2)[dist.get_rank() // 2]], synchronise)


def forward(record, rewrite=lambda model: model, **inputs):
    model = rewrite(qwen())
    with record(model), torch.no_grad():
        model(**inputs or {"input_ids": TEXT})


def pipeline(record, batches=(TEXT,), fault=1.0, tied=False):
    rank, model = dist.get_rank(), stage_of(qwen(tied=tied), dist.get_rank(), 2)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, y: y * fault if rank else y)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with record(model):
        for text in batches:
            passed = torch.empty(*text.shape, 32)
            if rank == 0:
                hidden = model(input_ids=text, use_cache=False).logits
                dist.send(hidden.detach(), 1)
                dist.recv(passed, 1)
                hidden.backward(passed)
            else:
                dist.recv(passed, 0)
                (loss_of(model(inputs_embeds=passed.requires_grad_(), use_cache=False), text) / len(batches)).backward()
                dist.send(passed.grad, 0)
        if tied:
            dist.all_reduce((model.lm_head if rank else model.model.embed_tokens).weight.grad)
        optimizer.step()


def scheduled(record):
    """torch's own pipeline, with micro-batches. It first runs the stages once to learn their shapes."""
    rank, inner = dist.get_rank(), stage_of(qwen(), dist.get_rank(), 2)
    slot = "inputs_embeds" if rank else "input_ids"
    model = Calls(lambda _, x: inner.forward(**{slot: x}, use_cache=False).logits, **dict(inner.named_children()))
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_of)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with record(model):
        schedule.step(target=TEXT) if rank else schedule.step(TEXT)
        optimizer.step()


def generated(model):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    return model.generate(TEXT[:3, :PROMPT] * PROMPT_MASK, attention_mask=PROMPT_MASK, **options)


def rollout(record, rewrite=lambda model: model, build=qwen):
    model = rewrite(build().eval())
    with record(model):
        generated(model)


def slipping(model):
    """From the fifth decoded token on, positions are one too high."""

    def slip(_, args, kwargs):
        if kwargs["attention_mask"].shape[1] >= PROMPT + 5:
            kwargs["position_ids"] = kwargs["position_ids"] + 1
        return args, kwargs

    model.model.register_forward_pre_hook(slip, with_kwargs=True)
    return model


def scored(record, rewrite=lambda model: model, with_positions=True, build=qwen):
    """One training pass over what that model generates."""
    text = generated(rewrite(build().eval()))
    mask, model = F.pad(PROMPT_MASK, (0, NEW_TOKENS), value=1), build().eval()
    positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if with_positions else {}
    with record(model):
        loss_of(model(input_ids=text, attention_mask=mask, **positions), text).backward()


def by_context(record):
    """Each rank has half of each sequence's tokens."""
    own = torch.arange(10).chunk(2)[dist.get_rank()]
    forward(record, input_ids=TEXT[:, own], position_ids=own[None])


def padded_vocabulary(model):
    model.resize_token_embeddings(64, mean_resizing=False)
    return shard_by_hand(model, dist.group.WORLD)


def decoding_alone(record):
    model = qwen().eval()
    with torch.no_grad():
        cache = model(input_ids=TEXT[:, :9]).past_key_values
        with record(model):
            model(input_ids=TEXT[:, 9:], position_ids=torch.tensor([[9]]), past_key_values=cache)


def chain(record, owners=(0, 0, 0, 0)):
    """Each layer runs on the rank that `owners` names."""
    torch.manual_seed(0)
    model, x = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(4))}), torch.randn(3, 8)
    rank = dist.get_rank() if any(owners) else 0
    with record(model), torch.no_grad():
        for layer, owner, before in zip(model.layers, owners, (owners[0], *owners)):
            if owner != before and rank in (owner, before):
                dist.send(x, owner) if rank == before else dist.recv(x, before)
            x = layer(x) if rank == owner else x


def in_uneven_stages(record):
    """Three replicas of the first stage, of which one feeds the second."""
    rank = dist.get_rank()
    chain(record, (rank, rank) if rank in (1, 2) else (0, 0, 3, 3))


def experts(record, count):
    """The ranks share out four experts, and each numbers its own from 0."""
    torch.manual_seed(0)
    layers, x = [nn.Linear(8, 8) for _ in range(4)], torch.randn(3, 8)
    own = layers[dist.get_rank() * count :][:count] if count < 4 else layers
    model = Calls(lambda self, x: sum(expert(x) for expert in self.experts), experts=nn.ModuleList(own))
    with record(model), torch.no_grad():
        result = model(x)
        if count < 4:
            dist.all_reduce(result)


BOTH = ("tensor", "statistics")
PACKED = torch.cat([row[:length] for row, length in zip(TEXT, LENGTHS)])
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
MASK = (torch.arange(10) < torch.tensor(LENGTHS)[:, None]).long()
LEFT_PADDED = torch.stack([row.roll(10 - length) for row, length in zip(TEXT * MASK, LENGTHS)])

run("one", train, tasks=BOTH)
run("one_tied", train, tied=True)
run("one_forward", forward)
run("micro_batches", train, tasks=BOTH, batches=TEXT.chunk(2)[::-1])
run("other_text", train, batches=(TEXT[:2], TEXT[2:].flip(1)))
run("fused", rewritten, tasks=BOTH, rewrite=fuse)
run("fused_swapped", rewritten, rewrite=partial(fuse, last_order="kqv"))
run("megatron", rewritten, rewrite=as_megatron)
run("padded", forward, input_ids=TEXT * MASK, attention_mask=MASK)
run("packed", forward, input_ids=PACKED[None], position_ids=POSITIONS[None], use_cache=False)
run("vllm", forward, rewrite=as_vllm, input_ids=PACKED, positions=POSITIONS)
run("rollout", rollout, tasks=BOTH)
run("rollout_slipping", rollout, rewrite=slipping)
run("scored", scored, tasks=BOTH)
run("scored_from_the_padding", scored, with_positions=False)
run("scored_slipping", scored, rewrite=slipping)
run("rollout_bf16", rollout, rewrite=lambda model: model.bfloat16())
run("scored_for_bf16", scored, rewrite=lambda model: model.bfloat16())
for build in (gpt2, mixture):
    run(f"rollout_{build.__name__}", rollout, build=build)
    run(f"scored_{build.__name__}", scored, build=build)
run("blocks", rewritten, rewrite=lambda model: renamed(fuse(model)))
run("blocks_by_hand", by_hand, 2, change=lambda model: renamed(fuse_shards(model)))
run("llama", rewritten, rewrite=lambda _: llama())
run("phi", rewritten, rewrite=lambda _: phi(llama()))
run("by_hand_bf16", by_hand, 2, BOTH, change=lambda model: model.bfloat16())
run("scheduled", scheduled, 2)
run("by_hand", by_hand, 2, BOTH)
run("by_hand_fused", by_hand, 2, change=fuse_shards)
run("unreduced_inside", by_hand, 2, BOTH, unreduced="1.o_proj")
run("unreduced_outside", by_hand, 2, BOTH, unreduced="0.down_proj")
run("unreduced_backward", by_hand, 2, BOTH, unreduced="1.mlp")
run("unsynced_norm", by_hand, 2, BOTH, synced=("q_norm",))
run("stray_gradient", by_hand, 2, BOTH, change=with_a_stray_gradient)
run("dtensors", with_dtensors, 2, BOTH)
run("fsdp", fsdp, 2, BOTH, batches=lambda rank: [TEXT])
run("fsdp_split", fsdp, 2, batches=lambda rank: TEXT.chunk(2)[rank].chunk(2))
run("pipeline", pipeline, 2, BOTH)
run("pipeline_tied", pipeline, 2, batches=TEXT.chunk(2), tied=True)
run("pipeline_faulty", pipeline, 2, BOTH, fault=1.01)
run("rollout_sharded", rollout, 2, rewrite=lambda model: shard_by_hand(model, dist.group.WORLD))
run("four_forward", forward, 4, rewrite=lambda model: shard_by_hand(model, dist.group.WORLD))
run("two_forward", forward, 2, rewrite=lambda model: shard_by_hand(model, dist.group.WORLD))
run("two_by_two", in_two_dimensions, 4)
run("shuffled", train, batches=(TEXT.flip(0),))
run("left_padded", forward, input_ids=LEFT_PADDED, attention_mask=MASK.flip(1))
run("chain", chain)
run("chain_in_two", chain, 2, owners=(0, 0, 1, 1))
run("interleaved", chain, 2, owners=(0, 1, 0, 1))
run("uneven", in_uneven_stages, 4)
run("by_context", by_context, 2)
run("padded_vocabulary", forward, 2, rewrite=padded_vocabulary)
run("decoding_alone", decoding_alone)
run("experts", experts, count=4)
run("experts_shared_out", experts, 2, count=2)


def run_rank(rank, world, names):
    if world > 1:
        store = Path(f"store{world}").absolute().as_uri()
        dist.init_process_group("gloo", store, timedelta(seconds=200), world, rank)
    for name in names:
        function, _, tasks = RUNS[name]
        for task in tasks:
            function(partial(tensortap.capture, dump_path=Path(task, name), task=task))
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


def main(names):
    # What is imported on first use is then imported once, and not by each rank.
    generated(qwen())
    torch.optim.SGD(qwen().parameters()).step()
    own = {world: [name for name in names if RUNS[name][1] == world] for world in {RUNS[name][1] for name in names}}
    return run_forked(run_rank, [(rank, world, own[world]) for world in own for rank in range(world)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or RUNS))
