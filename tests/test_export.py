"""`tensortap export`. What it writes is read back with each format's own library."""

import json
import resource
import stat
from pathlib import Path

import models
import numpy as np
import pytest
import tensortap
import torch
from safetensors.torch import load_file

FORMATS = ["safetensors", "npy", "msprobe"]
UNIT = Path("out/step0/rank0")


def record(path="dump", task="tensor", **config):
    return models.record(models.mlp(), path, models.features(), task=task, **config)


def export(cli, source, kind, status=0):
    return cli("export", source, "-o", "out", "--format", kind, status=status)


def exported_tensors(kind):
    if kind == "safetensors":
        return load_file(UNIT / "tensors.safetensors")
    if kind == "npy":
        return {path.stem: torch.from_numpy(np.load(path)) for path in UNIT.iterdir()}
    return {path.stem: torch.load(path, weights_only=True) for path in (UNIT / "dump_tensor_data").iterdir()}


@pytest.mark.parametrize("kind", FORMATS)
def test_every_tensor_arrives_under_its_name(cli, kind):
    dump = record(level="L0")
    export(cli, "dump", kind)
    expected = {f"{each.name}.{value.name}": value.torch() for each in dump for value in each.values}
    assert len(expected) > 10
    torch.testing.assert_close(exported_tensors(kind), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", FORMATS)
def test_dtypes_and_views(cli, kind):
    base = torch.arange(15.0).reshape(3, 5)
    names = ["bool", "uint16", "int64", "float8_e5m2", "bfloat16", "float16", "complex64", "complex128"]
    tensors = {name: base.to(getattr(torch, name)).t() for name in names} | {"scalar": base[1, 1], "empty": base[:0]}
    torch.save(tensors, "in.pt")
    export(cli, "in.pt", kind)
    if kind == "npy":
        tensors |= {name: tensors[name].float() for name in ("float8_e5m2", "bfloat16")}
    if kind == "safetensors":
        tensors["complex128"] = torch.view_as_real(tensors["complex128"])
    found = {name.removesuffix(".0.debug"): tensor for name, tensor in exported_tensors(kind).items()}
    assert {name: (x.dtype, x.tolist()) for name, x in found.items()} == {
        name: (x.dtype, x.tolist()) for name, x in tensors.items()
    }


def test_msprobe_layout(cli):
    features = models.features()
    features[0, 0] = float("-inf")
    models.record(models.mlp(), "dump", features, level="L0")
    export(cli, "dump", "msprobe")
    dump, parents, stacks = (json.loads((UNIT / f"{name}.json").read_text()) for name in ("dump", "construct", "stack"))
    first, root = "Module.0.Linear.forward.0", "Module.Sequential.forward.0"
    assert (dump["task"], dump["level"], dump["framework"]) == ("statistics", "L0", "pytorch")
    assert list(dump["data"])[:4] == [first, "Module.1.Tanh.forward.0", "Module.2.Linear.forward.0", root]
    assert dump["data"][first]["input_args"][0]["Min"] == float("-inf")
    assert list(dump["data"][first]["parameters"]) == ["weight", "bias"]
    assert dump["data"]["Module.0.Linear.parameters_grad.0"]["bias"][0]["shape"] == [16]
    assert (parents[first], parents[root]) == (root, None)
    assert stacks["0"][0][0] == first and len(stacks["0"][0]) == 3 and stacks["0"][1][0].startswith("File ")


def test_msprobe_export_reads_back_as_the_same_run(cli):
    record(level="L0")
    export(cli, "dump", "msprobe")
    answer = cli("compare", "out", "dump", "--json", status=0).answer
    assert (answer["verdict"], answer["coverage"]["target_only"]) == ("identical", 0)


def test_msprobe_export_has_operators_and_the_optimizer(cli):
    original = models.train(models.mlp(), "dump", steps=1, batch=models.features, level="mix")
    export(cli, "dump", "msprobe")
    exported = tensortap.load("out")
    assert sorted(each.phase for each in exported) == sorted(each.phase for each in original)
    assert {each.name for each in original if each.phase != "optimizer"} < set(models.names(exported))


@pytest.mark.parametrize("kind", FORMATS)
def test_names_stay_plain_and_files_private(cli, kind):
    names = ["../../../escaped", "a/b", "a_b", "x" * 300, "__metadata__"]
    torch.save({name: torch.full((1,), number) for number, name in enumerate(names)}, "in.pt")
    export(cli, "in.pt", kind)
    assert sorted(tensor.item() for tensor in exported_tensors(kind).values()) == [0, 1, 2, 3, 4]
    assert all(UNIT in path.parents for path in Path().rglob("*") if path.is_file() and path.name != "in.pt")
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in Path("out").rglob("*"))


def test_never_overwrites(cli):
    record()
    UNIT.mkdir(parents=True)
    (UNIT / "tensors.safetensors").write_text("mine")
    assert "exists already" in export(cli, "dump", "safetensors", status=2).stderr
    assert (UNIT / "tensors.safetensors").read_text() == "mine"


def test_statistics_have_no_tensors_to_export(cli):
    record(task="statistics")
    assert "record with task 'tensor'" in export(cli, "dump", "npy", status=3).stdout
    assert not Path("out").exists()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_does_not_fit_is_named(cli, kind):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    torch.save(torch.ones(100_000), "in.pt")
    done = cli("export", "in.pt", "-o", "out", "--format", kind, status=2, preexec_fn=limit, restore_signals=False)
    assert f"error: {UNIT}" in done.stderr and "standard output" not in done.stderr
