"""Host tensors sent the way of a device's give what the Rust kernel gives."""

import math

import pytest
import tensortap
import torch
from models import decoder, features, mlp, record, tokens, train
from tensortap.pytorch import transfer

ROUTES = ["copy", "reduce"]
COUNT = 3 * 4096 + 77
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK", 2 * 4096)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def ordinary_tensors():
    bits = torch.randint(256, (8 * COUNT,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    cube = normal(5, 67, 131)
    return {
        **{name: (normal(COUNT) + 0.5).to(getattr(torch, name)) for name in FLOATS},
        **{name: bits.view(getattr(torch, name))[:COUNT] for name in INTEGERS},
        "bool": normal(COUNT) > 0,
        "complex64": torch.view_as_complex(normal(COUNT, 2)).conj(),
        "whole_blocks": normal(2, 4096),
        "permuted": cube.permute(2, 0, 1),
        "stepped": cube.bfloat16()[1:, ::2, 3:],
        "long_rows": normal(3, 2, 20000)[:, 1],
        "expanded": normal(1, 131).expand(200, 131),
        "misaligned": normal(COUNT).half()[1:],
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }


def extreme_tensors():
    poisoned = normal(COUNT).abs() + 1
    poisoned[:4096], poisoned[4200:4400], poisoned[5000:5300], poisoned[-1] = math.nan, math.inf, -math.inf, math.nan
    masks = {f"mask_{name}": getattr(torch, name) for name in ("float16", "bfloat16", "float32")}
    return {
        **{name: torch.full((130, 130), torch.finfo(kind).min, dtype=kind).triu(1) for name, kind in masks.items()},
        **{f"poisoned_{name}": poisoned.to(getattr(torch, name)) for name in FLOATS},
        "negative": -poisoned,
        "nothing_finite": torch.full((COUNT,), -math.inf),
        "zeros": torch.zeros(COUNT),
        "huge": normal(COUNT) * 1e37,
        "tiny": normal(COUNT) * 1e-30,
        "subnormal": normal(COUNT) * 1e-41,
    }


def saved(path, tensors, **config):
    with tensortap.capture(None, path, level="debug", **config) as run:
        run.save(tensors, "x", save_backward=False)
    dump = tensortap.load(path)
    assert dump.complete, dump.gaps
    values = dump.records[0].values
    assert len(values) == len(tensors)
    return dict(zip(tensors, values))


def assert_alike(ours, kernels):
    for name, value in ours.items():
        for field in ("dtype", "shape", "min", "max", "nan", "pos_inf", "neg_inf", "storage"):
            assert getattr(value, field) == getattr(kernels[name], field), (name, field)
        assert value.hash in (None, kernels[name].hash), name
        assert value.norm == pytest.approx(kernels[name].norm, rel=1e-6, abs=0), name
        if kernels[name].mean is not None:
            typical = kernels[name].norm / math.sqrt(math.prod(value.shape))
            assert value.mean == pytest.approx(kernels[name].mean, rel=0, abs=1e-6 * typical), name


@pytest.mark.parametrize("route", ROUTES)
def test_every_dtype_layout_and_extreme_has_the_kernels_summary(route):
    tensors = {**ordinary_tensors(), **extreme_tensors()}
    kernels = saved("kernel", tensors)
    # A pool so small that tensors go in pieces, and it is full most of the time.
    with torch.autocast("cpu"):
        ours = saved("ours", tensors, device_route=route, summary_mode="hash", pinned_mib=1 / 64)
    assert_alike(ours, kernels)
    assert all(value.hash for value in ours.values())


def test_without_hashes_the_sketches_agree_and_still_show_a_swap():
    tensors = {**ordinary_tensors(), **extreme_tensors()}
    kernels, ours = saved("kernel", tensors), saved("ours", tensors, device_route="reduce")
    assert_alike(ours, kernels)
    assert ours["float32"].hash is None and ours["int8"].hash and ours["bool"].hash
    assert tensortap.compare("ours", "kernel").verdict == "within_noise"

    tensors["float32"] = tensors["float32"].roll(1)
    saved("rolled", tensors, device_route="reduce")
    assert tensortap.compare("rolled", "kernel").culprit.value.endswith("float32")


@pytest.mark.parametrize(
    "config",
    [{"task": "tensor"}, {"summary_mode": "md5"}, {"summary_mode": "xor"}, {"slice": [{"dim": 0, "end": 2}]}],
    ids=str,
)
def test_what_needs_the_bytes_gets_them(config):
    tensors = {"permuted": normal(5, 67, 131).permute(2, 0, 1), "plain": normal(COUNT)}
    ours = saved("ours", tensors, device_route="reduce", pinned_mib=1 / 64, **config)
    assert ours == saved("kernel", tensors, **config)
    assert all(torch.equal(value.torch(), tensors[name]) for name, value in ours.items() if "task" in config)


@pytest.mark.parametrize("route", ROUTES)
def test_training_is_unchanged_and_recorded_as_on_the_host(route):
    def described(dump):
        numbers = {}
        return [
            (record.name, value.name, value.hash, value.scalar, numbers.setdefault(value.storage, len(numbers)))
            for record in dump
            for value in record.values
        ]

    models, dumps = [decoder(), decoder()], []
    for model, config in zip(models, [{}, {"device_route": route, "summary_mode": "hash"}]):
        del model.blocks[1:]
        dumps.append(train(model, f"dump{len(dumps)}", steps=1, level="mix", **config))
    assert dumps[1].complete and described(dumps[0]) == described(dumps[1])
    assert all(torch.equal(*pair) for pair in zip(*(model.parameters() for model in models)))


def test_a_recomputed_call_finds_its_own_micro_batch_without_a_hash():
    for path, reentrant in (("golden", None), ("target", False)):
        model = decoder(reentrant=reentrant)
        del model.blocks[1:]
        with tensortap.capture(model, path, device_route="reduce"):
            sum(model(tokens(seed).repeat(2, 1)) for seed in range(2)).backward()
    assert tensortap.compare("target", "golden").verdict == "within_noise"


def test_weights_are_read_inside_a_function_transform():
    model = mlp()
    with tensortap.capture(model, "dump", device_route="reduce"):
        torch.func.grad(lambda x: model(x).sum())(features())
    dump = tensortap.load("dump")
    weight = next(value for value in dump["Module.0.Linear.forward.0"].values if value.shape == (16, 8))
    assert dump.complete and weight.max == model[0].weight.max().item()


def test_a_scope_window_opens_and_shuts_at_the_same_records():
    scope = ["Module.2.Linear.backward.0", "Module.1.Tanh.backward.0"]
    dumps = [record(mlp(), route, features(), scope=scope, device_route=route) for route in ("auto", "copy")]
    host, device = ([(record.name, value.name) for record in dump for value in record.values] for dump in dumps)
    assert host and host == device


def test_the_environment_gives_the_route_unless_the_config_does(monkeypatch):
    monkeypatch.setenv("TENSORTAP_DEVICE_ROUTE", "reduce")
    assert saved("a", {"x": normal(COUNT)})["x"].hash is None
    assert saved("b", {"x": normal(COUNT)}, device_route="auto")["x"].hash
    monkeypatch.setenv("TENSORTAP_DEVICE_ROUTE", "fast")
    with pytest.raises(ValueError, match="device_route"):
        saved("c", {})
