"""Levels L1, mix and debug."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensortap
import torch
import torch.nn.functional as F
from models import Calls, config_file, decoder, features, mlp, names, record, tokens, train
from tensortap.pytorch import PrecisionDebugger, module_dump, module_dump_end


@pytest.fixture
def debugger():
    def finish():
        PrecisionDebugger(dump_path="unused")
        return tensortap.load("dump")

    yield lambda **keys: (PrecisionDebugger(config_file(**{"level": "mix", **keys})), finish)
    PrecisionDebugger(dump_path="unused")


def operators(work, **config):
    with tensortap.capture(None, "dump", level="L1", task="tensor", **config):
        work()
    return tensortap.load("dump")


def custom_function(x):
    return x * 3


@torch.library.custom_op("tensortap_test::scale_into", mutates_args=["out"])
def scale_into(x: torch.Tensor, out: torch.Tensor, factor: float) -> None:
    out.copy_(x * factor)


def test_an_operator_has_its_scalars_module_and_line_in_each_phase():
    dump = train(decoder(), "dump", steps=1, level="mix")
    norm = dump["Aten.native_layer_norm.1.forward"]
    assert norm.module == "blocks.1.norm" and norm["input.4"].scalar == 1e-5 and "models.py:" in norm.source
    backward = dump["Aten.gelu_backward.0.backward"]
    assert (backward.module, backward.origin) == ("blocks.2.act", "Aten.gelu.2.forward")
    assert backward.source == dump[backward.origin].source
    assert dump["Aten.addcdiv_.0.optimizer"].parent == "Optimizer.AdamW.0.optimizer"


def test_the_backward_of_a_linear_has_both_products():
    model = decoder()
    dump = record(model, "dump", tokens(), level="mix")
    products = [
        record for record in dump.find("Aten.mm") if record.module == "blocks.0.up" and record.phase == "backward"
    ]
    assert sorted(record["output.0"].shape for record in products) == [(48, 64), (128, 64)]


def test_a_stored_transposed_matrix_reads_back_in_logical_order():
    model = mlp()
    dump = record(model, "dump", features(), level="mix", task="tensor")
    assert torch.equal(dump["Aten.addmm.0.forward"]["input.2"].torch(), model[0].weight.T)


def test_in_place_out_and_custom_operators_record_what_they_read_and_wrote():
    x, out = torch.ones(4), torch.empty(4)

    def work():
        x.add_(1)
        torch.mul(x, 3, out=out)
        scale_into(x, out, 5.0)
        torch._foreach_add_([x, out], 1)

    dump = operators(work)
    added, multiplied = dump["Aten.add_.0.forward"], dump["Aten.mul.0.forward"]
    assert (added["input.0"].max, added["output.0"].max) == (1, 2)
    assert [value.name for value in multiplied.values] == ["input.0", "input.1", "output.0"]
    custom = dump["tensortap_test.scale_into.0.forward"]
    assert (custom["input.1"].max, custom["input.2"].scalar, custom["output.out"].max) == (6, 5, 10)
    assert dump["Aten._foreach_add_.0.forward"]["output.self.1"].max == 11


def test_memory_that_was_never_written_is_not_read():
    def work():
        torch.use_deterministic_algorithms(True)
        try:
            buffer = torch.empty(2, 8)
        finally:
            torch.use_deterministic_algorithms(False)
        buffer[0] = 1
        buffer.copy_(torch.ones_like(buffer))

    dump = operators(work)
    assert dump.find("Aten.empty") and not any(value.nan for record in dump for value in record.values)


def test_a_cast_is_recorded_under_inference_mode():
    def work():
        with torch.inference_mode():
            torch.ones(3).to(torch.bfloat16)

    assert operators(work).records[-1]["output.0"].dtype == "bfloat16"


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_blocks_are_marked_and_keep_their_backward(reentrant):
    dump = record(decoder(reentrant=reentrant), "dump", tokens(), level="mix")
    assert [record.recomputed for record in dump.find("Aten.gelu.")] == [False] * 3 + [True] * 3
    assert [record.module for record in dump.find("Aten.gelu_backward")] == [f"blocks.{n}.act" for n in (2, 1, 0)]


def test_a_forward_on_another_thread():
    model = mlp()
    with tensortap.capture(model, "dump", level="mix"):
        thread = threading.Thread(target=lambda: model(features()).sum().backward())
        thread.start()
        thread.join()
    assert tensortap.load("dump")["Aten.tanh_backward.0.backward"].module == "1"


@pytest.mark.parametrize(
    ("level", "expected"), [("ALL", {"t", "tanh", "addmm"}), ("FOCUS", {"tanh", "addmm"}), ("CORE", {"addmm"})]
)
def test_risk_level(level, expected):
    dump = record(mlp(), "dump", features(), backward=False, level="L1", risk_level=level)
    assert {record.name.split(".")[1] for record in dump if record.kind == "operator"} == expected


def test_msprobes_function_names_select_the_function_and_its_operators():
    linear = F.linear
    dump = record(mlp(), "dump", features(), level="L1", list=["Functional.linear.1"])
    assert F.linear is linear and {record.module for record in dump} == {"2"}
    assert {"Functional.linear.1.forward", "Functional.linear.1.backward", "Aten.addmm.1.forward"} <= set(names(dump))


def test_a_listed_module_brings_in_all_that_runs_inside_it():
    dump = record(decoder(), "dump", tokens(), level="mix", list=["Module.blocks.1.Block"])
    assert all(record.module.startswith("blocks.1") for record in dump)
    assert len(dump.find("Aten.gelu")) == 2


def test_save_needs_no_start_at_level_debug(debugger):
    debugger, finish = debugger(level="debug")
    x = features().requires_grad_()
    hidden = mlp()(x) * 1
    debugger.save({"hidden": hidden, "rate": 0.5}, "state")
    debugger.save(x, "x", save_backward=False)
    (hidden * 2).sum().backward()
    dump = finish()
    assert names(dump) == ["state.0.debug", "x.0.debug", "state_grad.0.debug"]
    assert dump.records[0]["output.0.rate"].scalar == 0.5 and dump.records[2]["input.0.hidden"].mean == 2


def test_module_dump_records_one_module_and_no_operators(debugger):
    (debugger, finish), outside, x = debugger(), mlp(), features()
    debugger.start(decoder())
    module_dump(outside, "extra")
    y = outside(x)
    module_dump_end()
    y.cos()
    assert names(finish()) == ["Module.extra.Sequential.forward.0", "Aten.cos.0.forward"]


def test_register_and_restore_a_custom_api(debugger):
    (debugger, finish), this = debugger(level="L0"), sys.modules[__name__]
    original = custom_function
    debugger.register_custom_api(this, "custom_function", "mine")
    debugger.start()
    custom_function(features().requires_grad_()).sum().backward()
    debugger.restore_custom_api(this, "custom_function")
    custom_function(features())
    dump = finish()
    assert custom_function is original and len(dump.records) == 2
    assert dump["mine.custom_function.0.backward"]["output.0"].mean == 3


def test_a_thousand_decode_steps_within_a_small_budget():
    model = mlp()
    with torch.no_grad(), tensortap.capture(model, "dump", level="mix", max_size_mib=0.2) as run:
        for step in range(1000):
            model(features(step))
            run.step()
    dump = tensortap.load("dump")
    assert 10 < len(dump.steps) < 1000 and "all later steps are missing" in dump.gaps[0]


def test_start_and_stop_inside_a_forward(debugger):
    def forward(self, x):
        debugger.start(self)
        self.inner(x)
        debugger.stop()
        debugger.step()

    (debugger, finish), model = debugger(), Calls(forward, inner=mlp())
    for _ in range(3):
        model(features())
    assert [(record.step, record.module) for record in finish().find("Aten.tanh")] == [(n, "inner.1") for n in range(3)]


@pytest.mark.parametrize("meanwhile", ["a module", "a module on another thread", "the closure, in another optimizer"])
def test_an_update_is_recorded_whole_whatever_runs_inside_it(meanwhile):
    class Wrapper(torch.optim.Optimizer):
        def step(self, closure=None):
            if meanwhile == "a module":
                model(features())
            elif meanwhile == "a module on another thread":
                with ThreadPoolExecutor() as pool:
                    pool.submit(torch.nn.Tanh(), features()).result()
            inner.step(closure)

    model = mlp()
    inner = torch.optim.SGD(model.parameters(), 0.1)
    with tensortap.capture(model, "dump"):
        model(features()).sum().backward()
        Wrapper(model.parameters(), {}).step((lambda: 0) if "closure" in meanwhile else None)
    (update,) = tensortap.load("dump").find("Optimizer")
    assert not update.raised and update["output.0.weight"].max == model[0].weight.max()
    assert tensortap.compare("dump", "dump").verdict == "identical"
