"""What is recorded at a module's boundary."""

import collections
import dataclasses
import gc
import math
import multiprocessing
import warnings

import pytest
import tensortap
import torch
from models import Calls, decoder, features, mlp, names, record, tokens
from torch import nn


def recorded(*values, **config):
    dump = record(Calls(lambda *_: None), "dump", *values, backward=False, task="tensor", **config)
    assert dump.complete, dump.gaps
    return dump.records[0]


def test_hierarchy_call_sites_and_the_root():
    model = decoder()
    dump = record(model, "dump", tokens())
    up = dump["Module.blocks.1.up.Linear.forward.0"]
    assert up.parent == "Module.blocks.1.Block.forward.0" and "models.py:" in up.source
    assert "self.up(x)" in up.stack[0] and "block(x)" in up.stack[1]
    assert dump["Module.Decoder.forward.0"]["output.0"].max == model(tokens()).item()
    assert "self.up(x)" in dump["Module.blocks.1.up.Linear.backward.0"].stack[0]


def test_keywords_dicts_dataclasses_and_named_tuples():
    @dataclasses.dataclass
    class Result:
        hidden: torch.Tensor
        extra: object = None

    pair, cyclic = collections.namedtuple("Pair", "left right"), {"scale": 0.5}
    cyclic["itself"] = cyclic
    model, x = Calls(lambda _, x, **__: Result(x * 2, pair(x.detach(), 3))), features().requires_grad_()
    with tensortap.capture(model, "dump"):
        model(
            x=x, module=cyclic, rows=[x.detach(), None, "text"], ids=list(range(99)), other=object()
        ).hidden.sum().backward()
    forward, backward = tensortap.load("dump")
    inputs = ["input.x", "input.module.scale", "input.rows.0", "input.rows.2", "input.ids"]
    assert [value.name for value in forward.values] == [
        *inputs,
        "output.0.hidden",
        "output.0.extra.left",
        "output.0.extra.right",
    ]
    assert backward["input.0.hidden"].mean == 1 and backward["output.x"].mean == 2


def test_an_input_gradient_is_the_modules_own_share():
    model, outside = decoder().blocks[0].attention, torch.randn(2, 5, 64, requires_grad=True)
    with tensortap.capture(model, "dump", task="tensor"):
        x = outside * 1
        (model(x).sum() + x.sum()).backward()
    dump = tensortap.load("dump")
    shares = []
    for name in "qkv":
        backward = dump[f"Module.{name}.Linear.backward.0"]
        shares.append(backward["output.0"].torch())
        torch.testing.assert_close(shares[-1], backward["input.0"].torch() @ getattr(model, name).weight)
    torch.testing.assert_close(dump["Module.Attention.backward.0"]["output.0"].torch(), sum(shares))
    torch.testing.assert_close(outside.grad, sum(shares) + 1)
    assert torch.equal(dump["Module.v.Linear.parameters_grad.0"]["weight"].torch(), model.v.weight.grad)


def test_a_branch_that_backward_never_takes_does_not_hide_the_gradient():
    model, x = Calls(lambda _, x: (x * 2, x * 3)), features().requires_grad_()
    with tensortap.capture(model, "dump"):
        model(x)[1].sum().backward()
    assert tensortap.load("dump").records[1]["output.0"].mean == 3


@pytest.mark.parametrize("shape", [(6, 8), (2, 3, 8)])
def test_an_in_place_activation_and_its_predecessor_have_their_backward(shape):
    for path, inplace in (("golden", False), ("target", True)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace), nn.Linear(8, 4))
        dump = record(model, path, features().view(shape))
    relu = dump["Module.1.ReLU.backward.0"]
    assert relu["output.0"].hash == dump["Module.0.Linear.backward.0"]["input.0"].hash != relu["input.0"].hash
    assert dump["Module.1.ReLU.forward.0"]["input.0"].min < 0
    answer = tensortap.compare("target", "golden")
    assert answer.verdict != "diverged" and answer.coverage["target_only"] == answer.coverage["golden_only"] == 0


def test_tied_weights_show_as_one_storage():
    dump = record(decoder(), "dump", tokens())
    embed, head, up = (
        dump.find(f"Module.{name}.")[0]["parameters.weight"] for name in ("embed", "head", "blocks.0.up")
    )
    assert embed.storage == head.storage != up.storage


def test_a_module_called_by_forward_is_listed_as_never_seen():
    dump = record(Calls(lambda self, x: self.inner.forward(x), inner=mlp()), "dump", features())
    assert dump.unseen[0].endswith(": inner") and dump.find("inner.0.Linear.forward")


def test_a_write_that_autograd_does_not_see_is_recorded():
    model = nn.Linear(64, 64)
    with tensortap.capture(model, "dump", task="tensor", queue_mib=0.001, summary_mode="md5"):
        for step in range(50):
            model.weight.detach().numpy()[3, 5] = 10 + step
            model(torch.ones(64))
    weights = [record["parameters.weight"] for record in tensortap.load("dump")]
    assert [weight.max for weight in weights] == [weight.numpy()[3, 5] for weight in weights] == list(range(10, 60))
    assert len({weight.md5 for weight in weights}) == 50


def test_a_caught_exception_does_not_end_the_recording():
    model = mlp()
    with tensortap.capture(model, "dump", level="mix"):
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        model(features())
    dump = tensortap.load("dump")
    assert [record.raised for record in dump.find("Sequential")] == [True, False]
    assert dump.complete and dump["Aten.tanh.0.forward"].module == "1"


DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 uint8 int16 int32 int64 bool"


@pytest.mark.parametrize("name", DTYPES.split())
def test_statistics_of_each_dtype(name):
    tensor = (torch.rand(70, 130) * 9 - (0 if name == "uint8" else 2)).to(getattr(torch, name))
    value, exact = recorded(tensor.T)["input.0"], tensor.T.float().double() if "8_" in name else tensor.T.double()
    assert (value.dtype, value.shape, value.min, value.max) == (name, (130, 70), exact.min(), exact.max())
    assert (value.mean, value.norm) == pytest.approx((exact.mean().item(), exact.norm().item()), rel=1e-6)
    assert (value.numpy() == exact.numpy()).all() and tensor.untyped_storage().nbytes() > 0


def test_a_nan_hides_nothing_and_a_half_norm_does_not_overflow():
    value = recorded(torch.tensor([math.nan, math.inf, -math.inf, -math.inf, 6e4, 6e4]).half())["input.0"]
    assert (value.nan, value.pos_inf, value.neg_inf, value.max) == (1, 1, 2, 6e4)
    assert value.norm == pytest.approx(6e4 * math.sqrt(2))


def test_complex_broadcast_empty_and_lazy_tensors():
    numbers = torch.randn(5, dtype=torch.complex64)
    tensors = [
        numbers.conj(),
        numbers.conj().imag,
        torch.arange(3.0).expand(4, 3),
        torch.ones(0, 3),
        torch.tensor(7),
        torch.arange(9)[2::3],
    ]
    for value, tensor in zip(recorded(*tensors).values, tensors):
        assert torch.equal(value.torch(), tensor)
        assert value.norm == pytest.approx(tensor.abs().double().norm().item())


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_unusual_tensors_never_crash_a_run(level):
    freed, dense = torch.ones(99)[9:], torch.eye(4)
    freed.untyped_storage().resize_(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensors = {
            "sparse": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(3)]),
            "jagged": torch.nested.nested_tensor([torch.ones(1, 1), torch.ones(3, 1)], layout=torch.jagged),
            "quantised": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            "fnuz": dense.to(torch.float8_e4m3fnuz),
            "subclass": dense.as_subclass(type("Tagged", (torch.Tensor,), {})),
            "meta": dense.to("meta"),
            "fake": torch._subclasses.FakeTensorMode().from_tensor(dense),
        }
    model = Calls(lambda _, tensors, freed: [tensor.clone() for tensor in tensors.values()])
    dump = record(model, "dump", tensors, freed, backward=False, level=level, task="tensor")
    values = {value.name.removeprefix("input.0."): value for value in dump.records[0].values}
    assert dump.complete, dump.gaps
    assert [values[name].norm for name in list(tensors)[:-2]] == [2] * 7
    assert "meta" in values["meta"].unreadable and values["fake"].unreadable and "freed" in values["input.1"].unreadable


def test_a_lazy_module_and_a_first_call_under_a_function_transform():
    assert record(nn.Sequential(nn.LazyLinear(4)), "lazy", features()).complete
    model = mlp()
    with tensortap.capture(model, "dump"):
        torch.func.grad(lambda x: model(x).sum())(features())
    assert tensortap.load("dump").complete


def test_nothing_is_read_while_a_device_graph_is_captured(monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu = False

    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    dump = record(mlp(), "dump", features().as_subclass(OnDevice), backward=False)
    assert "graph was being captured" in dump.records[0]["input.0"].unreadable
    assert tensortap.compare("dump", "dump").verdict == "undetermined"


def test_the_replay_of_a_device_graph_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graph)
    dump = record(Calls(lambda _, x: torch.cuda.CUDAGraph.replay(x)), "dump", features(), backward=False)
    assert "replay of a device graph" in dump.unseen[0] and dump.records[0]["output.0"].shape == (6, 8)


def test_a_forked_child_records_only_when_it_starts_a_session_of_its_own():
    from tensortap.pytorch import PrecisionDebugger

    def child():
        model(features())
        debugger.start(model, rank_id=1)
        model[1](features())

    model, debugger = mlp(), PrecisionDebugger(dump_path="dump", level="L0")
    debugger.start(model)
    model(features())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    process.join()
    PrecisionDebugger(dump_path="unused")
    dump = tensortap.load("dump")
    assert dump.complete and len(dump.find(rank=0)) == 4 and names(dump.find(rank=1)) == ["Module.1.Tanh.forward.0"]


def test_weights_can_be_swapped_as_moving_a_dtensor_does(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = mlp()
    with tensortap.capture(model, "dump", step=[0, 2]) as run:
        for _ in range(3):
            for dtype in (torch.float64, torch.float32):
                model.to(dtype)(features().to(dtype)).sum().backward()
            run.step()
    gradients = tensortap.load("dump").find("0.Linear.parameters_grad")
    assert [record["weight"].dtype for record in gradients] == ["float64", "float32"] * 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_modules_and_scripting_under_capture():
    def loss(logits):
        return nn.functional.cross_entropy(logits, logits.argmax(1))

    model, other = nn.Sequential(nn.Linear(8, 8), torch.jit.script(mlp())), torch.jit.trace(mlp(), features())
    with tensortap.capture(None, "dump", level="mix"):
        torch.jit.script(loss)(model(features()) + other(features())).backward()
    dump = tensortap.load("dump")
    assert dump.complete and dump.find("1.RecursiveScriptModule.backward") and dump.find("TracedModule.forward")


def test_a_loss_that_is_made_for_each_batch_costs_one_scan_of_the_heap(monkeypatch):
    model, scans, scan = mlp(), [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: scans.append(1) or scan())
    with tensortap.capture(None, "dump") as run:
        for _ in range(4):
            nn.CrossEntropyLoss()(model(features()), torch.zeros(6).long())
            run.step()
    assert len(scans) == 2 and len(tensortap.load("dump").find("Module.CrossEntropyLoss.")) == 4


def test_texts_that_are_new_in_each_step_read_back():
    def prompts(step):
        return {f"request{number}": f"{number:4000}" for number in range(50 * step, 50 * step + 60)}

    model = Calls(lambda *_: None)
    with tensortap.capture(model, "dump") as run:
        for step in range(8):
            model(prompts(step))
            run.step()
    read = [
        {value.name.removeprefix("input.0."): value.scalar for value in call.values} for call in tensortap.load("dump")
    ]
    assert read == [prompts(step) for step in range(8)]
