"""Reading what other tools wrote: files of tensors, checkpoints and msprobe's dumps."""

import collections
import csv
import json
import os
from pathlib import Path

import models
import numpy as np
import pytest
import tensortap
import torch
from safetensors.torch import save_file


def only_value(path):
    [record] = tensortap.load(path)
    return record.values[0]


def same_bits(a, b):
    a_bytes, b_bytes = (tensor.contiguous().flatten().view(torch.uint8) for tensor in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(a_bytes, b_bytes)


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "uint16",
        "int32",
        "int64",
        "float8_e4m3fn",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
    ],
)
def test_pt_of_each_dtype(dtype):
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    torch.save(tensor, "x.pt")
    assert same_bits(only_value("x.pt").torch(), tensor)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 1:5], lambda x: x.t(), lambda x: x[2, 3], lambda x: x[1].expand(3, 6), lambda x: x[:0]],
    ids=["offset", "transposed", "0-dim", "broadcast", "empty"],
)
def test_pt_of_a_view(view):
    tensor = view(torch.arange(24.0).reshape(4, 6))
    torch.save(tensor, "x.pt")
    assert torch.equal(only_value("x.pt").torch(), tensor)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nested_checkpoint(protocol):
    model = models.mlp()
    state = {"model": model.state_dict(), "extra": [{7: model[0].bias}], "lr": 0.5, "seed": 2**40, "none": None}
    torch.save(state, "c.pth", pickle_protocol=protocol)
    values = {record.name: record.values[0] for record in tensortap.load("c.pth")}
    assert list(values) == [*(f"model.{name}" for name in model.state_dict()), "extra.0.7", "lr", "seed"]
    assert torch.equal(values["extra.0.7"].torch(), model[0].bias)
    assert (values["lr"].scalar, values["seed"].scalar) == (0.5, 2**40)


def test_pickle_is_never_executed():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    torch.save({"odd": MakesAFolder(), "x": torch.ones(2)}, "x.pt")
    dump = tensortap.load("x.pt")
    assert models.names(dump) == ["x"] and "mkdir" in dump.unseen[0]
    assert not Path("executed").exists()


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("container", [Pair._make, collections.deque])
def test_tensors_in_other_containers_are_compared(cli, container, protocol):
    for name, last in [("a.pt", 2), ("b.pt", 3)]:
        inner = container([torch.ones(2), torch.full((2,), last)])
        state = {"same": torch.ones(2), "inner": inner, "device": torch.device("cpu", last), "raw": b"x"}
        torch.save(state, name, pickle_protocol=protocol)
    assert cli("compare", "a.pt", "b.pt", "--json", status=1).answer["culprit"]["name"] == "inner.1"
    dump = tensortap.load("a.pt")
    assert models.names(dump) == ["same", "inner.0", "inner.1"] and len(dump.unseen) == 3


def test_tensor_saved_from_a_device_without_storage():
    class OnDevice:
        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_cpu_tensor, (torch.eye(2), torch.float32, "xla:0", False)

    torch.save(OnDevice(), "x.pt")
    assert torch.equal(only_value("x.pt").torch(), torch.eye(2))


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3)])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_headers(shape, version):
    array = np.ones(shape, "float32")
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    np.testing.assert_array_equal(only_value("x.npy").numpy(), array, strict=True)


def test_tensor_that_cannot_be_read_is_no_pass(cli):
    torch.save({"dense": torch.ones(2), "sparse": torch.eye(2).to_sparse()}, "x.pt")
    cli("compare", "x.pt", "x.pt", status=3)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
def test_npy(dtype, order):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    np.save("x.npy", array)
    np.testing.assert_array_equal(only_value("x.npy").numpy(), array, strict=True)


def test_single_tensors_pair_whatever_their_names_and_formats(cli):
    tensor = models.features()
    np.save("a.npy", tensor.numpy())
    save_file({"logits": tensor}, "b.safetensors")
    torch.save(tensor.flip(0), "c.pt")
    assert cli("compare", "a.npy", "b.safetensors", "--json", status=0).answer["verdict"] == "identical"
    assert cli("compare", "c.pt", "a.npy", "--json", status=1).answer["culprit"]["name"] == "c"
    assert "logits" in cli("show", "b.safetensors", status=0).stdout


def save_sharded(state, folder):
    Path(folder).mkdir()
    shards = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(state)}
    for shard in set(shards.values()):
        save_file({name: state[name] for name in state if shards[name] == shard}, f"{folder}/{shard}")
    index = Path(folder, "model.safetensors.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return index


def test_sharded_checkpoint_against_a_whole_one(cli):
    state = models.mlp().state_dict()
    torch.save(state, "whole.pt")
    state["2.weight"] *= 1.5
    index = save_sharded(state, "sharded")

    def culprit(path):
        answer = cli("compare", path, "whole.pt", "--json", status=1).answer
        return answer["culprit"]["name"], answer["coverage"]["paired"]

    assert culprit(index) == culprit("sharded") == ("2.weight", 4)
    index.unlink()
    assert culprit("sharded") == ("2.weight", 4)


def test_missing_shard_is_no_pass(cli):
    save_sharded(models.mlp().state_dict(), "sharded")
    Path("sharded/model-1.safetensors").unlink()
    done = cli("compare", "sharded", "sharded")
    assert done.returncode in (2, 3) and "model-1.safetensors: it is missing" in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["x.pt", "x.npy", "x.safetensors"])
def test_file_cut_short(cli, name):
    tensor = models.features()
    torch.save(tensor, "x.pt")
    np.save("x.npy", tensor.numpy())
    save_file({"x": tensor}, "x.safetensors")
    os.truncate(name, Path(name).stat().st_size - 30)
    assert f"{name}: it is cut short" in cli("show", name, status=2).stderr


def write_like_msprobe(folder, model, with_tensors=False):
    """The forward of a Sequential at level L0, and so without the root module."""
    folder, data, x = Path(folder), {}, models.features()
    (folder / "dump_tensor_data").mkdir(parents=True)

    def described(tensor, name):
        statistics = {key: getattr(tensor, key.lower())().item() for key in ("Max", "Min", "Mean", "Norm")}
        leaf = {"type": "torch.Tensor", "dtype": str(tensor.dtype), "shape": tensor.shape, **statistics}
        if with_tensors:
            leaf["data_name"] = f"{name}.pt"
            torch.save(tensor.detach(), folder / "dump_tensor_data" / leaf["data_name"])
        return leaf

    for path, module in model.named_children():
        name, given, x = f"Module.{path}.{type(module).__name__}.forward.0", x, module(x)
        data[name] = {
            "input_args": [described(given, f"{name}.input.0")],
            "input_kwargs": {"mask": described(torch.zeros(2), f"{name}.kwargs.mask")},
            "output": [described(x, f"{name}.output.0")],
            "parameters": {key: described(p, f"{name}.parameters.{key}") for key, p in module.named_parameters()},
        }
    top = {"task": "tensor" if with_tensors else "statistics", "level": "L0", "framework": "pytorch", "data": data}
    (folder / "dump.json").write_text(json.dumps(top, indent=1))


def faulty_mlp():
    model = models.mlp()
    model[1].forward = lambda x: 2 * x.tanh()
    return model


@pytest.mark.parametrize("with_tensors", [False, True])
@pytest.mark.parametrize("part", ["", "/step3", "/step3/{}", "/step3/{}/dump.json"])
def test_two_dumps_of_msprobe(cli, with_tensors, part):
    write_like_msprobe("target/step3/proc41", faulty_mlp(), with_tensors)
    write_like_msprobe("golden/step3/rank", models.mlp(), with_tensors)
    done = cli("compare", "target" + part.format("proc41"), "golden" + part.format("rank"), "--json", status=1)
    culprit = done.answer["culprit"]
    assert (culprit["step"], culprit["rank"], culprit["name"]) == (3, 0, "Module.1.Tanh.forward.0")
    [sheet] = Path("output").glob("*.csv")
    rows = [row["NPU Name"] for row in csv.DictReader(sheet.read_text().splitlines())]
    assert f"Module.0.Linear.forward.0.{'kwargs' if with_tensors else 'input'}.mask" in rows


@pytest.mark.parametrize("sides", [("theirs", "ours"), ("ours", "theirs")])
def test_dump_of_msprobe_against_ours(cli, sides):
    write_like_msprobe("theirs/step0/proc41", faulty_mlp())
    models.record(models.mlp(), "ours", models.features(), backward=False, level="L0")
    assert cli("compare", *sides, "--json", status=1).answer["culprit"]["module"] == "1"


def test_tensor_files_give_the_full_summary():
    write_like_msprobe("theirs/step0/rank2", models.mlp(), with_tensors=True)
    ours = models.record(models.mlp(), "ours", models.features(), backward=False)
    theirs, name = tensortap.load("theirs"), "Module.2.Linear.forward.0"
    assert theirs.ranks == [2] and theirs[name]["output.0"].hash == ours[name]["output.0"].hash
    assert torch.equal(theirs[name]["output.0"].torch(), models.mlp()(models.features()))


@pytest.mark.parametrize("harmed", ["dump.json", "dump_tensor_data/Module.2.Linear.forward.0.output.0.pt"])
def test_harmed_dump_of_msprobe_is_no_pass(cli, harmed):
    write_like_msprobe("dump/step0/rank0", models.mlp(), with_tensors=True)
    cli("compare", "dump", "dump", status=0)
    path = Path("dump/step0/rank0", harmed)
    os.truncate(path, path.stat().st_size // 2)
    done = cli("compare", "dump", "dump")
    assert done.returncode in (2, 3) and f"{path}: it is cut short" in done.stdout + done.stderr


def test_second_run_into_one_folder_is_no_pass(cli):
    for folder in ("target/step0/proc7", "target/step0/proc8", "golden/step0/proc9"):
        write_like_msprobe(folder, models.mlp())
    assert "several processes without a rank" in cli("compare", "target", "golden", status=3).stdout


def test_debug_json():
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": float("inf"), "Min": 1.0}
    data = {"x.0.debug": {"a": [tensor], "n": {"type": "int", "value": 3}}, "x_grad.0.debug": {"a": [tensor]}}
    Path("debug.json").write_text(json.dumps({"task": "statistics", "level": "debug", "data": data}))
    forward, backward = tensortap.load("debug.json")
    assert [forward.name, backward.name] == list(data) and (forward.kind, backward.phase) == ("saved", "backward")
    assert (forward["output.0.a.0"].pos_inf, forward["output.0.n"].scalar) == (1, 3)
