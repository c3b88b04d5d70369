import time
import zlib
from pathlib import Path

import numpy
import pytest
import tensortap
import torch
from models import config_file, decoder, features, mlp, names, record, tokens, train
from tensortap.pytorch import PrecisionDebugger, seed_all


@pytest.fixture(autouse=True)
def no_debugger_is_left():
    yield
    PrecisionDebugger(dump_path="unused")


def roles(dump):
    return {value.role for record in dump for value in record.values}


def run_steps(debugger, count, model=None, **options):
    model = model or mlp()
    for _ in range(count):
        debugger.start(model=model, **options)
        model(features())
        debugger.stop()
        debugger.step()
    debugger.flush()
    return tensortap.load("dump")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"task": "stats"}, "task"),
        ({"task": "acc_check"}, "acc_check"),
        ({"level": "l0"}, "level"),
        ({"level": "L2", "statistics": {"data_mode": ["backward"]}}, "statistics.data_mode"),
        ({"level": "L2", "cann_route": "seam"}, "cann_route"),
        ({"level": "L2", "device_timeout_s": -1}, "device_timeout_s"),
        ({"step": ["5-2"]}, "step"),
        ({"step": 3}, "step"),
        ({"rank": [-1]}, "rank"),
        ({"rank": [1.5]}, "rank"),
        ({"dump_path": None}, "dump_path"),
        ({"dump_path": ""}, "dump_path"),
        ({"async_dump": "yes"}, "async_dump"),
        ({"load": {"path": "old"}}, "load"),
        ({"max_size_mib": 0}, "max_size_mib"),
        ({"statistics": []}, "statistics"),
        ({"statistics": {"scope": ["one"]}}, "statistics.scope"),
        ({"statistics": {"list": "mlp"}}, "statistics.list"),
        ({"statistics": {"list": ["name-regex(a.*)"]}}, "name-regex"),
        ({"statistics": {"data_mode": ["all", "input"]}}, "statistics.data_mode"),
        ({"statistics": {"summary_mode": "sha1"}}, "statistics.summary_mode"),
        ({"statistics": {"request_id": "7"}}, "request_id"),
        ({"statistics": {"slice": [{"axis": 0}]}}, "statistics.slice"),
    ],
)
def test_a_wrong_value_is_refused_by_name(keys, named):
    with pytest.raises(ValueError, match=named):
        PrecisionDebugger(config_file(**keys))


def test_an_unreadable_file_is_refused_with_its_cause():
    with pytest.raises(ValueError, match=r"absent\.json: No such file"):
        PrecisionDebugger("absent.json")
    Path("comma.json").write_text('{"dump_path": "dump",\n}')
    with pytest.raises(ValueError, match="line 2"):
        PrecisionDebugger("comma.json")


def test_an_unknown_key_gets_the_nearest_known_one(capfd):
    PrecisionDebugger(config_file(setp=[1], list=["mlp"], statistics={"data_mod": []}, tensor={"list": []}))
    lines = capfd.readouterr().err.splitlines()
    assert [line.split()[-1] for line in lines] == ['"step"', '"statistics.list"', '"statistics.data_mode"']


def test_a_file_as_windows_saves_it():
    Path("配 置.json").write_bytes('\ufeff{\r\n"dump_path": "转 储",\r\n"level": "L0"\r\n}\r\n'.encode())
    model = mlp()
    PrecisionDebugger("配 置.json").start(model)
    model(features())
    PrecisionDebugger.flush()
    assert len(tensortap.load("转 储").records) == 4


def test_steps_ranges_and_the_first_step():
    debugger = PrecisionDebugger(config_file(step=[10, "12-13"]))
    debugger.set_init_step(9)
    assert run_steps(debugger, 6).steps == [10, 12, 13]


def test_arguments_replace_the_file_and_the_same_ones_give_the_same_debugger():
    debugger = PrecisionDebugger(config_file(dump_path="other"), dump_path="dump", step=[1])
    assert PrecisionDebugger() is debugger is PrecisionDebugger("config.json", dump_path="dump", step=[1])
    assert run_steps(debugger, 2).steps == [1]


def test_a_second_start_shares_the_step(capfd):
    debugger, model = PrecisionDebugger(config_file()), mlp()
    for _ in range(2):
        debugger.start(model)
        model(features())
        debugger.stop()
        model(features())
    debugger.step()
    debugger.flush()
    assert names(tensortap.load("dump").find("Sequential")) == [f"Module.Sequential.forward.{n}" for n in (0, 1)]
    assert not capfd.readouterr().err


def test_rank_id_and_the_rank_filter():
    assert run_steps(PrecisionDebugger(config_file(rank=["2-3"])), 1, rank_id=3).ranks == [3]


@pytest.mark.parametrize(
    ("config", "word"), [({"rank": [4]}, '"rank"'), ({"step": [9]}, '"step"'), ({"list": ["absent"]}, '"absent"')]
)
def test_a_filter_that_matches_nothing_warns_and_compares_as_undetermined(capfd, config, word):
    record(mlp(), "dump", features(), **config)
    assert word in capfd.readouterr().err
    assert tensortap.compare("dump", "dump").verdict == "undetermined"


def test_list_selects_by_part_of_the_name():
    dump = record(decoder(), "dump", tokens(), list=["Module.blocks.1.attention"])
    assert {record.module for record in dump} == {f"blocks.1.attention{part}" for part in ("", ".q", ".k", ".v", ".o")}
    assert {record.phase for record in dump} == {"forward", "backward"}


def test_scope_is_an_inclusive_window():
    ends = ["Module.blocks.0.up.Linear.forward.0", "Module.blocks.1.norm.LayerNorm.forward.0"]
    dump = record(decoder(), "dump", tokens(), scope=ends)
    assert [record.module for record in dump] == [
        "blocks.0.up",
        "blocks.0.act",
        "blocks.0.down",
        "blocks.1",
        "blocks.1.norm",
    ]
    assert roles(dump) == {"input", "parameter", "output"}


def test_scope_in_backward():
    ends = ["Module.blocks.1.down.Linear.backward.0", "Module.blocks.1.act.GELU.backward.0"]
    assert names(record(decoder(), "dump", tokens(), scope=ends).find(".backward")) == ends


@pytest.mark.parametrize(
    ("modes", "expected"),
    [
        (["forward"], {"input", "parameter", "output"}),
        (["backward"], {"grad_output", "grad_input", "parameter_grad"}),
        (["forward", "output"], {"output"}),
        (["input"], {"input", "parameter", "grad_output", "parameter_grad"}),
    ],
)
def test_data_mode(modes, expected):
    assert roles(record(mlp(), "dump", features(), data_mode=modes)) == expected
    assert tensortap.compare("dump", "dump").verdict == "identical"


def test_tensor_list_stores_only_what_it_names():
    dump = record(mlp(), "dump", features(), tensor_list=["Tanh"])
    assert {record.module for record in dump if any(value.stored for value in record.values)} == {"1"}


def test_structure_has_the_hierarchy_and_no_values():
    dump = record(mlp(), "dump", features(), task="structure")
    assert [record.parent for record in dump] == [None] + ["Module.Sequential.forward.0"] * 3 and not roles(dump)
    assert tensortap.compare("dump", "dump").verdict == "undetermined"


def test_checksums_are_msprobes():
    transposed = features().T.contiguous().T
    crc = record(mlp(), "md5", transposed, summary_mode="md5").records[0]["input.0"].md5
    assert crc == f"{zlib.crc32(features().numpy().tobytes()):08x}"
    words = features().numpy().view("uint64").flatten()
    xor = record(mlp(), "xor", transposed, summary_mode="xor").records[0]["input.0"].md5
    assert xor == f"{numpy.bitwise_xor.reduce(words):#018x}"


def test_slice_cuts_only_where_the_size_fits():
    dump = record(mlp(), "dump", features(), task="tensor", slice=[{"dim": 1, "begin": 2, "end": 5, "size": 8}])
    assert torch.equal(dump.records[0]["input.0"].torch(), features()[:, 2:5])
    assert dump.records[0]["output.0"].shape == (6, 4)


def test_token_range_keeps_those_calls_of_the_model():
    model = mlp()
    with tensortap.capture(model, "dump", token_range=[1, 2], level="mix"):
        for seed in range(4):
            model(features(seed))
    dump = tensortap.load("dump")
    assert [record["input.0"].max for record in dump.find("Sequential")] == [features(seed).max() for seed in (1, 2)]
    assert len(dump.find("Aten.tanh")) == 2


def test_each_batch_of_a_dataloader_begins_a_step():
    debugger, model = PrecisionDebugger(config_file(enable_dataloader=True, step=["1-9"])), mlp()
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(features(), batch_size=3, num_workers=1):
            model(batch)
    debugger.step()
    debugger.flush()
    dump = tensortap.load("dump")
    assert dump.steps == [1, 2, 3] and dump.ranks == [0] and len(dump.records) == 12


def test_dump_enable_is_switched_while_the_job_runs():
    debugger = PrecisionDebugger(config_file(dump_enable=False))
    for enabled in (False, True, False, True):
        time.sleep(0.01)
        config_file(dump_enable=enabled)
        dump = run_steps(debugger, 1)
    Path("config.json").write_text("{ half written")
    assert dump.steps == [1, 3] and run_steps(debugger, 1).steps == [1, 3, 4]


def test_a_list_of_models_is_numbered():
    models = [mlp(), mlp()]
    with tensortap.capture(models, "dump"):
        models[1](features())
    assert names(tensortap.load("dump"))[:2] == ["Module.1.Sequential.forward.0", "Module.1.0.Linear.forward.0"]


def test_without_a_model_the_one_that_runs_is_found():
    model = decoder()
    with tensortap.capture(None, "dump"):
        model.blocks[1].up(torch.ones(64))
    assert names(tensortap.load("dump")) == ["Module.blocks.1.up.Linear.forward.0"]


def test_the_optimizer_is_recorded_at_l0():
    model = mlp()
    update = train(model, "dump", steps=1, batch=features, task="tensor")["Optimizer.AdamW.0.optimizer"]
    assert update.phase == "optimizer" and update["attributes.0.lr"].scalar == 1e-3
    assert torch.equal(update["output.2.weight"].torch(), model[2].weight)


def test_seed_all(python):
    source = """
        import random, numpy, torch
        from tensortap.pytorch import *
        seed_all(7, mode=True, rm_dropout=True)
        assert torch.are_deterministic_algorithms_enabled() and torch.nn.Dropout()(torch.ones(99)).all()
        print(random.random(), numpy.random.rand(), torch.rand(1))
    """
    assert python(source).stdout == python(source).stdout
    with pytest.raises(ValueError, match="seed"):
        seed_all(-1)
