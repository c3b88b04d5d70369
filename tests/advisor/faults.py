"""Training runs with a fault planted, or none. It forks its ranks, so that torch is imported once.

Each case is a function of `steps`, which captures the steps that it yields. Its mark is where the fault is:
rank, step, module and phase.
"""

import math
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import models
import tensortap
import torch
import torch.distributed as dist
import torch.nn.functional as F
from forking import run_forked
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

LEVELS = ("L0", "mix")
WORLD = 4
SHAPE = (2, 8, models.WIDTH)
CASES = {}
# Waits without the capture knowing, so that data can be damaged between its arrival and its record.
wait_unseen = dist.Work.wait


class Case(NamedTuple):
    run: object
    origin: tuple
    ranks: int


def case(*origin, ranks=1):
    def register(run):
        CASES[run.__name__] = Case(run, origin, ranks)

    return register


def is_at(rank, step, now):
    return (dist.get_rank(), now) == (rank, step)


def batch(step):
    return models.tokens(100 * dist.get_rank() + step)[:, :9].contiguous()


def train(steps, plant=lambda model, step: None, count=2, dtype=torch.float32, wrap=lambda model: model, data=batch):
    model = models.decoder(dtype)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.01)
    batches = [data(step) for step in range(count)]
    for step in steps(model, count):
        plant(model, step)
        wrapped(batches[step]).backward()
        optimizer.step()
        optimizer.zero_grad()


def scaled(steps, plant, count, **options):
    model = models.decoder()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", **options)
    for step in steps(model, count):
        plant(model, step)
        with torch.autocast("cpu", torch.float16):
            loss = model(batch(step))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def computes(path, function, rank=0, step=1):
    def plant(model, now):
        if is_at(rank, step, now):
            model.get_submodule(path).forward = function

    return plant


def spoil(tensor, factor):
    """Changes the largest element where no operator shows it."""
    numbers = tensor.detach().numpy()
    numbers.flat[abs(numbers).argmax()] *= factor
    return tensor


def spoils_result(path, factor, rank, step):
    def plant(model, now):
        if is_at(rank, step, now):
            layer = model.get_submodule(path)
            layer.forward = lambda x: spoil(F.linear(x, layer.weight, layer.bias), factor)

    return plant


def spoils_weight(path, factor, rank, step):
    return lambda model, now: is_at(rank, step, now) and spoil(model.get_submodule(path).weight, factor)


def steep(x):
    return F.gelu(x) + (x * 0).sqrt()


class LoudBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.gelu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 1e5


@case(0, 0, "", "forward")
def nan_in_the_batch(steps):
    model, x = models.mlp(), spoil(models.features(), math.nan)
    for _ in steps(model, 1):
        model(x).square().mean().backward()


@case(0, 1, "blocks.1.up", "forward")
def weight_turns_nan_between_steps(steps):
    train(steps, spoils_weight("blocks.1.up", math.nan, 0, 1), count=3)


@case(0, 1, "blocks.1.act", "forward")
def lasting_damage(steps):
    train(steps, computes("blocks.1.act", torch.log), count=4)


@case(0, 1, "blocks.1.act", "backward")
def where_hides_it_in_forward(steps):
    train(steps, computes("blocks.1.act", lambda x: torch.where(x > 0, x.sqrt(), 0)))


@case(0, 1, "blocks.2.act", "backward")
def gradient_spike(steps):
    train(steps, computes("blocks.2.act", LoudBackward.apply), count=3)


@case(0, 2, "blocks.0.act", "forward")
def spike_that_overflows_later(steps):
    train(steps, computes("blocks.0.act", lambda x: F.gelu(x) * 1e30, step=2), count=3)


def infer(steps, plant, count=2, dtype=torch.float32):
    model = models.decoder(dtype)
    for step in steps(model, count):
        plant(model, step)
        with torch.no_grad():
            model(batch(step))


@case(0, 1, "blocks.1.act", "forward")
def inference(steps):
    infer(steps, computes("blocks.1.act", torch.log))


@case(0, 1, "blocks.2", "forward")
def residual_sum_overflows(steps):
    def plant(model, step):
        block = model.blocks[2]
        block.up.weight.data[:, 0], model.head.weight.data[:, 0] = 0, 0
        block.attention.o.bias.data[0], block.down.bias.data[0] = 3.2e4, 3.2e4 + 3e3 * step

    infer(steps, plant, dtype=torch.float16)


@case(0, 3, "blocks.2.down", "forward")
def creeping_overflow(steps):
    def plant(model, step):
        block = model.blocks[2]
        block.up.weight.data[0], block.up.bias.data[0], model.head.weight.data[:, 0] = 0, 8, 0
        block.down.weight.data[0, 0] = 2.5e3 * (step + 1)

    infer(steps, plant, count=4, dtype=torch.float16)


@case(0, 1, "", "forward")
def no_label_counts(steps):
    class Scored(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = models.mlp()

        def forward(self, x, labels):
            return F.cross_entropy(self.body(x), labels)

    model = Scored()
    for step in steps(model, 2):
        model(models.features(), torch.full((6,), -100 * step)).backward()


class Masked(nn.Module):
    """Every layer is given a -inf mask and a cache that is mostly not written, and one makes a NaN that is dropped."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.act = nn.Linear(models.WIDTH, models.WIDTH), nn.Tanh()

        def forward(self, x, hidden, cache):
            cache[:, :8] = x.detach()
            weights = (x @ cache[:, :8].mT / 64 + hidden).softmax(-1)
            self.diagnostic = x.detach().log().mean()
            return self.act(self.mix(weights @ x))

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(self.Layer() for _ in range(3))

    def forward(self, x):
        hidden = torch.full((8, 8), -math.inf).triu(1) - torch.arange(8.0)
        for layer in self.layers:
            x = layer(x, hidden, torch.full((2, 12, models.WIDTH), math.nan))
        return x.square().mean()


def masked(steps, plant=lambda model, step: None):
    model = Masked()
    for step in steps(model, 2):
        plant(model, step)
        model(torch.randn(SHAPE)).backward()


@case()
def harmless_masks_and_buffers(steps):
    masked(steps)


@case(0, 1, "layers.2.act", "forward")
def fault_among_harmless_ones(steps):
    masked(steps, computes("layers.2.act", torch.sqrt))


@case(0, 1, "blocks.1.act", "backward")
def recomputed(steps):
    def checkpointed(model):
        model.reentrant = True
        return model

    train(steps, computes("blocks.1.act", steep), wrap=checkpointed)


@case(0, 0, "blocks.0.down", "forward")
def spike_with_nothing_to_compare(steps):
    train(steps, spoils_result("blocks.0.down", 2.0**16, 0, 0), count=1)


@case(0, 0, "", "optimizer")
def update_explodes(steps):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e5)
    for _ in steps(model, 2):
        model(models.features()).square().mean().backward()
        optimizer.step()


@case(0, 1, "blocks.1.act", "forward")
def log_of_zero_is_no_mask(steps):
    train(steps, computes("blocks.1.act", lambda x: (x.detach() > 0).float().log()))


@case(0, 1, "1", "forward")
def nan_only_in_evaluation(steps):
    model = models.mlp()
    for step in steps(model, 2):
        model(models.features()).square().mean().backward()
        computes("1", torch.log)(model, step)
        with torch.no_grad():
            model(models.features())


@case()
def logged_perplexity_overflows(steps):
    model = models.mlp()
    for _ in steps(model, 2):
        loss = model(models.features()).square().mean() + 100
        assert loss.exp().isinf()
        loss.backward()


@case()
def scale_grows_too_far(steps):
    scaled(steps, lambda *_: None, 2, init_scale=256.0, growth_factor=2.0**22, growth_interval=1)


@case()
def scaler_finds_its_scale(steps):
    scaled(steps, lambda *_: None, 4, init_scale=2.0**32, backoff_factor=2.0**-12)


@case()
def scaler_needs_many_steps(steps):
    scaled(steps, lambda *_: None, 6, init_scale=2.0**27, backoff_factor=2.0**-2)


@case(0, 0, "blocks.1.act", "backward")
def scaler_skips_every_step(steps):
    scaled(steps, computes("blocks.1.act", steep, step=0), 4, init_scale=256.0)


@case(0, 1, "blocks.1.act", "forward")
def scaler_does_not_excuse_a_nan_loss(steps):
    scaled(steps, computes("blocks.1.act", torch.log), 2, init_scale=256.0)


@case(ranks=WORLD)
def healthy_replicas(steps):
    train(steps, count=3, wrap=DistributedDataParallel)


@case(ranks=WORLD)
def healthy_twins(steps):
    train(steps, wrap=DistributedDataParallel, data=models.tokens)


@case(2, 1, "blocks.0.act", "backward", ranks=WORLD)
def through_ddp(steps):
    train(steps, computes("blocks.0.act", steep, rank=2), count=3, wrap=DistributedDataParallel)


@case(3, 0, "blocks.1.down", "forward", ranks=WORLD)
def spike_in_the_first_step(steps):
    train(steps, spoils_result("blocks.1.down", 2.0**14, 3, 0), wrap=DistributedDataParallel)


@case(1, 1, "blocks.1.up", "forward", ranks=WORLD)
def same_inputs_other_result(steps):
    train(steps, spoils_result("blocks.1.up", -1, 1, 1), wrap=DistributedDataParallel, data=models.tokens)


@case(2, 1, "blocks.2.up", "forward", ranks=WORLD)
def weight_leaves_its_replicas(steps):
    train(steps, spoils_weight("blocks.2.up", -1, 2, 1), count=3, wrap=DistributedDataParallel)


def sharded(model):
    mesh = init_device_mesh("cpu", (WORLD,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@case(ranks=WORLD)
def healthy_shards(steps):
    train(steps, wrap=sharded)


@case(1, 1, "blocks.1.act", "forward", ranks=WORLD)
def through_fsdp(steps):
    train(steps, computes("blocks.1.act", torch.log, rank=1), count=3, wrap=sharded)


@case(3, 0, "blocks.1.up", "forward", ranks=WORLD)
def nan_in_a_shard(steps):
    def wrap(model):
        sharded(model)
        if dist.get_rank() == 3:
            model.blocks[1].up.weight.to_local().data[0, 0] = math.nan
        return model

    train(steps, wrap=wrap)


def stages(steps, receive, send, plant=lambda model, step: None):
    """A pipeline that runs from the last rank to the first, whose stages all have the same names."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = models.Block()
    model.down.weight.data *= 1000 if rank == 1 else 1
    for step in steps(model, 2):
        plant(model, step)
        x = receive(torch.randn(SHAPE), rank + 1) if rank < WORLD - 1 else torch.randn(SHAPE)
        y = model(x.requires_grad_())
        if rank:
            send(y.detach(), rank - 1)
            y.backward(receive(torch.full(SHAPE, math.nan), rank - 1))
        else:
            y.square().mean().backward()
        if rank < WORLD - 1:
            send(x.grad, rank + 1)


def received(buffer, peer):
    dist.irecv(buffer, peer).wait()
    return buffer


def batched(operation):
    def exchange(tensor, peer):
        for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)]):
            work.wait()
        return tensor

    return exchange


@case(ranks=WORLD)
def healthy_stages(steps):
    stages(steps, received, dist.send)


@case(2, 1, "act", "forward", ranks=WORLD)
def through_batched_messages(steps):
    stages(steps, batched(dist.irecv), batched(dist.isend), computes("act", torch.log, rank=2))


@case(1, 0, "act", "backward", ranks=WORLD)
def through_returned_gradients(steps):
    stages(steps, received, dist.send, computes("act", steep, rank=1, step=0))


def in_pairs(steps, plant=lambda model, step: None, before=lambda x: x):
    """Activations are summed within pairs of ranks, and then gathered across the pairs."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    rank, model = dist.get_rank(), nn.ModuleDict({"first": models.mlp(), "second": nn.Linear(4, 4)})
    for step in steps(model, 2):
        plant(model, step)
        with torch.no_grad():
            x = before(model.first(models.features(rank + step)))
        dist.all_reduce(x, group=groups[rank // 2], async_op=True).wait()
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x, groups[2 + rank % 2])
        model.second(torch.cat(parts).float()).square().mean().backward()


@case(3, 1, "first.1", "forward", ranks=WORLD)
def through_two_groups(steps):
    in_pairs(steps, computes("first.1", torch.log, rank=3))


@case(0, 0, "", "forward", ranks=WORLD)
def sum_overflows(steps):
    in_pairs(steps, before=lambda x: torch.full_like(x, 4e4 if dist.get_rank() < 2 else 1).half())


@case(2, 1, "", "forward", ranks=WORLD)
def replicas_disagree(steps):
    model = models.mlp()
    for step in steps(model, 2):
        x = model(models.features(dist.get_rank())).detach()
        work = dist.all_reduce(x, async_op=True)
        wait_unseen(work)
        spoil(x, 1.5 if is_at(2, 1, step) else 1)
        work.wait()


@case(1, 1, "", "forward", ranks=WORLD)
def changed_in_transit(steps):
    model, rank = models.mlp(), dist.get_rank()
    for step in steps(model, 2):
        x = model(models.features(rank)).detach()
        if rank % 2:
            work = dist.irecv(x, rank - 1)
            wait_unseen(work)
            spoil(x, 2 if is_at(1, 1, step) else 1)
            assert work.is_completed()
        else:
            dist.send(x, rank + 1)


@case(1, 1, "", "forward", ranks=WORLD)
def bit_flips_after_it_arrived(steps):
    model, rank = models.mlp(), dist.get_rank()
    for step in steps(model, 2):
        x = models.features(rank)
        dist.recv(x, rank - 1) if rank % 2 else dist.send(x, rank + 1)
        model(spoil(x, 2 if is_at(1, 1, step) else 1))


def dealt_out(steps, collective, size, factor, dtype=torch.float32):
    """Each rank gets another part of what the ranks sent, and one element of rank 2's changes."""
    model, got = models.mlp(), torch.empty(size, dtype=dtype)

    # Gloo's reduce-scatter copies its result at each wait, so the damage must come within capture's own.
    def wait_and_spoil(work, *timeout):
        wait_unseen(work, *timeout)
        if factor != 1 and is_at(2, 1, step):
            spoil(got, factor)

    with mock.patch.object(dist.Work, "wait", wait_and_spoil):
        for step in steps(model, 2):  # noqa: B007
            model(models.features(dist.get_rank()))
            collective(got, torch.randn(256).to(dtype), async_op=True).wait()


@case(ranks=WORLD)
def healthy_dealing(steps):
    def both(got, sent, async_op):
        dist.all_to_all_single(torch.empty_like(sent), sent)
        return dist.reduce_scatter_tensor(got, sent, async_op=async_op)

    dealt_out(steps, both, 64, 1, torch.bfloat16)


@case(2, 1, "", "forward", ranks=WORLD)
def grows_in_all_to_all(steps):
    dealt_out(steps, dist.all_to_all_single, 256, 4)


@case(0, 1, "", "forward", ranks=WORLD)
def shrinks_in_all_to_all(steps):
    """Only the totals show it, so the group's first rank stands for all."""
    dealt_out(steps, dist.all_to_all_single, 256, 0.5)


@case(2, 1, "", "forward", ranks=WORLD)
def grows_in_reduce_scatter(steps):
    dealt_out(steps, dist.reduce_scatter_tensor, 64, 8)


@case(ranks=WORLD)
def ranks_differ_by_design(steps):
    class OnlyOnRankZero(nn.Module):
        def forward(self, x):
            return x * (dist.get_rank() == 0)

    model = OnlyOnRankZero()
    for _ in steps(model, 2):
        model(models.features())


def steps_into(path, level):
    def steps(model, count):
        with tensortap.capture(model, path, level=level) as run:
            for step in range(count):
                yield step
                run.step()

    return steps


def run_rank(rank, world, names):
    dist.init_process_group("gloo", Path(f"store{world}").absolute().as_uri(), timedelta(seconds=200), world, rank)
    for name in names:
        for level in LEVELS:
            torch.manual_seed(rank)
            CASES[name].run(steps_into(Path(name, level), level))
    dist.barrier()
    dist.destroy_process_group()


def main(names):
    own = {world: [name for name in names if CASES[name].ranks == world] for world in (1, WORLD)}
    return run_forked(run_rank, [(rank, world, own[world]) for world in own for rank in range(world)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CASES))
