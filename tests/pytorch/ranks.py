"""The job that test_collectives.py examines. It forks its ranks, so that torch is imported once."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import models
import tensortap
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forking import run_forked
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

LEVELS = ("L0", "mix")
# The third rank is there to make ranks in a group differ from global ones.
WORLD, PAIR = 3, [1, 2]


def mine(length=3):
    return torch.arange(float(length)) + 10 * dist.get_rank()


def blank(length=3):
    return torch.full((length,), -1.0)


def finish(work, *buffers):
    """Spoils the buffers as soon as the program may."""
    result = work.wait() if work is not None else None
    for buffer in buffers:
        buffer.fill_(99)
    return result


def each_collective(async_op):
    rank, options = dist.get_rank(), {"async_op": async_op}

    def blanks(length=3):
        return [blank(length) for _ in range(WORLD)]

    return [
        finish(dist.all_reduce(x := mine(), **options), x),
        finish(dist.all_reduce(x := mine(), dist.ReduceOp.MAX, **options), x),
        finish(dist.broadcast(x := mine(), 1, **options), x),
        finish(dist.reduce(x := mine(), 2, **options), x),
        finish(dist.all_gather(xs := blanks(), mine(), **options), *xs),
        finish(dist.all_gather_into_tensor(x := blank(9), mine(), **options), x),
        finish(dist.reduce_scatter_tensor(x := blank(1), mine(), **options), x),
        finish(dist.gather(mine(), (xs := blanks() if rank == 1 else []) or None, 1, **options), *xs),
        finish(dist.scatter(x := blank(1), list(mine().split(1)) if rank == 2 else None, 2, **options), x),
        finish(dist.all_to_all_single(x := blank(), mine(), **options), x),
        finish(dist.all_reduce_coalesced(xs := [mine(), mine(1)], **options), *xs) is not None,
        finish(dist.barrier(**options)),
    ]


def futures():
    for _ in range(20):
        dist.all_reduce(x := mine(), async_op=True).get_future().wait()[0].fill_(99)
    return dist.all_reduce(x := mine(), async_op=True).get_future().then(lambda _: x.neg_()).wait().tolist()


def polled():
    work = dist.all_reduce(x := mine(), async_op=True)
    while not work.is_completed():
        pass
    x.fill_(99)


def point_to_point():
    rank = dist.get_rank()
    if rank == 0:
        dist.send(mine(), 1)
        dist.send(mine() + 1, 1)
        return finish(dist.isend(x := mine() + 2, 2, tag=7), x)
    if rank == 1:
        return [dist.recv(blank(), 0), dist.recv(blank())]
    return finish(dist.irecv(x := blank(), 0, tag=7), x)


def ring():
    rank, x = dist.get_rank(), blank()
    batch = [dist.P2POp(dist.isend, mine(), (rank + 1) % WORLD), dist.P2POp(dist.irecv, x, (rank - 1) % WORLD)]
    results = [work.wait() for work in dist.batch_isend_irecv(batch)]
    x.fill_(99)
    return results


def in_the_pair(pair):
    dist.all_reduce(mine())
    if dist.get_rank() in PAIR:
        dist.all_reduce(mine(), group=pair)
        dist.broadcast(mine(), 2, group=pair)
        dist.send(mine(), 2, group=pair) if dist.get_rank() == 1 else dist.recv(blank(), 1, group=pair)
    dist.all_reduce(mine())


def functional_collectives():
    world = dist.group.WORLD
    functional.all_reduce(mine(), "sum", world).wait().fill_(99)
    functional.all_gather_tensor(mine(), 0, world).mul_(0)
    functional.reduce_scatter_tensor(mine(), "sum", 0, world).mul_(0)
    functional.all_to_all_single(mine(), None, None, world).mul_(0)


def lists():
    try:
        finish(dist.reduce_scatter(x := blank(1), list(mine().split(1)), async_op=True), x)
        finish(dist.all_to_all(xs := list(blank().split(1)), list(mine().split(1)), async_op=True), *xs)
    except RuntimeError as error:
        assert "support" in str(error)
        return False
    return True


def never_waited_for():
    return dist.irecv(blank(), 1) if dist.get_rank() == 0 else None


def calls():
    pair, returned = dist.new_group(PAIR), {}
    cases = {
        "blocking": lambda: each_collective(False),
        "asynchronous": lambda: each_collective(True),
        "lists": lists,
        "futures": futures,
        "polled": polled,
        "point_to_point": point_to_point,
        "ring": ring,
        "pair": lambda: in_the_pair(pair),
        "functional": functional_collectives,
    }
    returned["off"] = {name: case() for name, case in cases.items()}
    for level in LEVELS:
        returned[level] = {}
        for name, case in cases.items():
            with tensortap.capture(None, f"{level}/{name}", level=level, task="tensor"):
                returned[level][name] = case()
    with tensortap.capture(None, "unfinished"):
        work = never_waited_for()
    dist.barrier()
    dist.send(mine(), 0) if dist.get_rank() == 1 else finish(work)
    return returned


def replicated(dtype=torch.float32, hook=None, fault=False, reentrant=None):
    model = models.decoder(dtype, reentrant=reentrant)
    if fault and dist.get_rank() == 1:
        model.blocks[1].act.forward = torch.nn.functional.silu
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.1, gradient_as_bucket_view=True)
    if hook:
        wrapped.register_comm_hook(None, hook)
    return wrapped, lambda tokens: wrapped(tokens).backward()


def sharded(dtype=torch.float32):
    model, mesh = models.decoder(dtype), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model, lambda tokens: model(tokens).backward()


def split(dtype=torch.float32):
    model, mesh = models.decoder(dtype), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model, lambda _: model(models.tokens()).backward()


def pipelined(dtype=torch.float32):
    model = models.decoder(dtype)
    first = dist.get_rank() == 0
    stage = torch.nn.Sequential(model.embed, model.blocks[0]) if first else torch.nn.Sequential(*model.blocks[1:])

    def run(tokens):
        buffer = torch.empty(*tokens.shape, models.WIDTH, dtype=dtype)
        if first:
            dist.send((hidden := stage(tokens)).detach(), 1)
            dist.recv(buffer, 1)
            hidden.backward(buffer)
        else:
            dist.recv(buffer, 0)
            stage(buffer.requires_grad_()).float().square().mean().backward()
            dist.send(buffer.grad, 0)

    return stage, run


def train(setup, path=None, level=None, **options):
    """Returns the bits of the weights, and how many collectives the default group has run."""
    model, run = setup(**options)
    optimizer, group = torch.optim.SGD(model.parameters(), lr=0.01), dist.group.WORLD
    batches = [models.tokens(10 * step + dist.get_rank()) for step in range(2)]
    before = group._get_sequence_number_for_group()

    def loop(after_step):
        for tokens in batches:
            run(tokens)
            optimizer.step()
            # Under DDP this overwrites the buckets.
            optimizer.zero_grad(set_to_none=False)
            after_step()

    if level is None:
        loop(lambda: None)
    else:
        with tensortap.capture(model, f"{level}/{path}", level=level) as capture:
            loop(capture.step)
    local = [getattr(weight, "_local_tensor", weight).detach() for weight in model.parameters()]
    bits = torch.cat([weight.flatten() for weight in local]).float().view(torch.int32)
    return {"weights": hash(tuple(bits.tolist())), "collectives": group._get_sequence_number_for_group() - before}


def training():
    setups, returned = {"ddp": replicated, "tensor_parallel": split, "pipeline": pipelined}, {}
    if torch.__version__ >= "2.6":
        setups["fsdp"] = sharded
    for level in (None, *LEVELS):
        runs = returned[level or "off"] = {name: train(setup, name, level) for name, setup in setups.items()}
        runs["hooked"] = train(replicated, "hooked", level, hook=allreduce_hook)
        runs["checkpointed"] = train(replicated, "checkpointed", level, reentrant=True)
    for level in LEVELS:
        train(replicated, "ddp_fault", level, fault=True)
        for name, setup in setups.items():
            train(setup, f"{name}_bf16", level, dtype=torch.bfloat16)
    return returned


def run_rank(job, rank, world):
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world, rank)
    Path(f"returned{rank}.json").write_text(json.dumps(job()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    job, world = {"calls": (calls, WORLD), "training": (training, 2)}[sys.argv[1]]
    sys.exit(run_forked(run_rank, [(job, rank, world) for rank in range(world)]))
