"""What must hold on a device whose work runs later. `test_late_device.py` runs these in a process of their own."""

import contextlib
import threading
import weakref

import late_device as device
import tensortap
import torch
import torch.distributed as dist
from late_device import to_device
from tensortap.pytorch import transfer
from torch import nn
from torch.testing._internal.distributed.fake_pg import _create_fake_pg

CASES = []


def case(function):
    CASES.append(function)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def values(path):
    dump = tensortap.load(path)
    assert dump.complete, dump.gaps
    return [value for record in dump for value in record.values]


@contextlib.contextmanager
def saving(path, **config):
    """The device does nothing until the block is over."""
    with tensortap.capture(None, path, level="debug", **config) as run:
        yield lambda value: run.save(value, "x", save_backward=False)
        for stream in list(device.streams):
            device.run(stream)


def hashes_on_host(tensors):
    with saving("host") as save:
        save(tensors)
    return [value.hash for value in values("host")]


def model_and_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(inplace=True), nn.Linear(128, 4))
    for layer in model[::2]:
        layer.weight, layer.bias = (nn.Parameter(to_device(weight)) for weight in (layer.weight, layer.bias))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), to_device(normal(64, 64))
    return model, lambda: (model(batch).sum().backward(), optimizer.step())


@case
def a_whole_step_is_launched_before_the_device_has_done_anything_and_training_is_unchanged():
    plain, step = model_and_step()
    step()
    device.run()
    for route in ("auto", "reduce"):
        model, step = model_and_step()
        with tensortap.capture(model, route, level="mix", device_route=route, summary_mode="hash") as run:
            step()
            run.stop()
            device.run()
        for ours, own in zip(model.parameters(), plain.parameters()):
            assert torch.equal(device.twin(ours), device.twin(own))
        dump = tensortap.load(route)
        assert dump.complete, dump.gaps
        before, after = dump["Module.0.Linear.forward.0"]["output.0"], dump["Module.1.ReLU.forward.0"]["output.0"]
        assert before.min < 0 == after.min and before.storage == after.storage != 0
        assert dump["Module.0.Linear.parameters_grad.0"].values[0].norm > 0
    assert tensortap.compare("reduce", "auto").verdict == "identical"


@case
def a_stored_tensor_has_the_numbers_of_its_moment_and_is_not_kept_alive():
    tensor = to_device(normal(50, 7))
    with saving("dump", task="tensor") as save:
        save(tensor.mul_(2).t())
        tensor.mul_(0)
        allocation = weakref.ref(tensor.untyped_storage().allocation)
        del tensor
        assert allocation() is None
    assert torch.equal(values("dump")[0].torch(), 2 * normal(50, 7).t())


@case
def host_values_keep_their_place_and_their_moment_behind_a_device_tensor():
    on_host = torch.ones(3)
    with saving("dump") as save:
        save([to_device(torch.zeros(3)), 7, on_host, to_device(torch.full((3,), 2.0))])
        save(on_host.add_(2))
        on_host.add_(1)
    assert [value.scalar or value.max for value in values("dump")] == [0, 7, 1, 2, 3]


@case
def a_side_stream_is_read_on_that_stream_however_late_it_runs():
    first, second = to_device(torch.ones(5000)), to_device(torch.ones(5000))
    with saving("dump", device_route="reduce") as save:
        save(second)
        device.state.stream = "side"
        save(first.mul_(2))
        device.state.stream = "default"
        save(second.mul_(3))
        device.run("default")
    assert [value.mean for value in values("dump")] == [1, 2, 3]


@case
def a_collectives_result_is_read_on_the_stream_that_waited_for_it():
    dist.Backend.register_backend("late", _create_fake_pg, extended_api=True, devices=["npu"])
    dist.init_process_group("late", rank=0, world_size=2, store=dist.HashStore())
    tensor = to_device(torch.ones(10))
    with tensortap.capture(None, "dump") as run:
        work = dist.all_reduce(tensor, async_op=True)
        device.state.stream = "side"
        # The process group does nothing, so this stands for the sum and for the side stream's wait for it.
        device.streams["side"].append(lambda: device.twin(tensor).mul_(2))
        work.wait()
        tensor.mul_(0)
        device.state.stream = "default"
        run.stop()
        device.run("default")
        device.run("side")
    dist.destroy_process_group()
    record = tensortap.load("dump")["Distributed.all_reduce.0.forward"]
    assert (record["input.0"].mean, record["output.0"].mean) == (1, 2)
    assert tensor.untyped_storage().used_on == "side"


@case
def a_private_format_is_read_in_logical_order():
    tensor = normal(80, 80).half()
    for route in ("copy", "reduce"):
        with saving(route, device_route=route, summary_mode="hash") as save:
            save(device.tiled(tensor))
        assert [value.hash for value in values(route)] == hashes_on_host([tensor])


@case
def nothing_is_launched_into_a_graph_and_the_gap_is_reported():
    tensor = to_device(normal(5000))
    with saving("dump") as save:
        device.state.is_capturing = True
        save(tensor)
        device.state.is_capturing = False
    assert not device.launched and "graph was being captured" in tensortap.load("dump").gaps[0]


@case
def a_full_pool_makes_the_host_wait_and_loses_nothing():
    tensors = [normal(1000) + number for number in range(20)]
    with saving("dump", pinned_mib=1 / 64) as save:
        host = threading.Thread(target=save, args=([to_device(tensor) for tensor in tensors],))
        host.start()
        host.join(0.2)
        assert host.is_alive()
        with device.running():
            host.join()
    assert [value.hash for value in values("dump")] == hashes_on_host(tensors)


@case
def an_operation_that_the_device_lacks_costs_that_tensor_and_is_named():
    with saving("dump", device_route="reduce") as save:
        device.refused.add("amax")
        save(to_device(normal(5000)))
        device.refused.clear()
        save(to_device(torch.ones(5000)))
    dump = tensortap.load("dump")
    lost, next_one = (record.values[0] for record in dump)
    assert lost.unreadable and next_one.mean == 1 and any("amax is not supported" in gap for gap in dump.gaps)


@case
def launches_and_memory_are_as_documented():
    def cost(value, **config):
        # The first time, the constants are sent too.
        for _ in range(2):
            device.launched.clear()
            device.state.peak = before = device.state.bytes
            with saving("dump", **config) as save:
                save(value)
        return len(device.launched), device.state.peak - before

    assert cost(to_device(normal(1000))) == (2, 0)
    assert cost([to_device(normal(1000)) for _ in range(10)]) == (11, 0)
    large = to_device(normal(256, 4096).bfloat16())
    assert (cost(large)[0], cost(large, summary_mode="hash")[0]) == (24, 28), device.launched
    transfer.CHUNK, chunk = 1 << 17, transfer.CHUNK
    for strided in (to_device(normal(1000, 600)).t(), large.t()):
        assert cost(strided, summary_mode="hash")[1] <= 16 * transfer.CHUNK
    transfer.CHUNK = chunk


def main():
    for run in CASES:
        device.launched.clear()
        run()
        assert not device.faults, (run.__name__, device.faults)
    # Last, the device hangs for good, and the program ends with its step open.
    capture = tensortap.capture(None, "hung", level="debug", device_timeout_s=0.2)
    capture.__enter__().save(to_device(normal(10)), "x", save_backward=False)
    print(len(CASES), "cases")
    return capture


if __name__ == "__main__":
    still_open = main()
