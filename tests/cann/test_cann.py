"""Level L2 and device tensors, against the stand-in for CANN. Every C++ program runs under AddressSanitizer."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensortap
from conftest import ROOT
from machines import TARGET
from models import config_file, names
from test_nothing_lost import small_disk  # noqa: F401

HERE = Path(__file__).parent
LIBRARY = TARGET.library
FORWARD = [f"Cann.aclnn{name}.{layer}.forward" for layer in range(3) for name in ("Matmul", "Tanh", "InplaceAdd")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cann")
    subprocess.run(
        ["make", "-sf", HERE / "Makefile", f"CXX={TARGET.cxx}", f"LIBRARY={LIBRARY}"], cwd=folder, check=True
    )
    return folder


@pytest.fixture
def environment(built):
    def make(variant="abi0", preload=False, **variables):
        preloaded = {"LD_PRELOAD": str(LIBRARY)} if preload else {}
        variables = {name: str(value) for name, value in variables.items()}
        return {**os.environ, "LD_LIBRARY_PATH": f"{built}:{built / variant}", **preloaded, **variables}

    return make


@pytest.fixture
def host(built, environment):
    """Runs one of host.cpp's programs under the preload. Upper-case keywords go to its environment."""

    def run(program, status=0, variant="abi0", preload=True, configured=True, **keys):
        variables = {name: keys.pop(name) for name in list(keys) if name.isupper()}
        if configured:
            variables["TENSORTAP_CONFIG"] = config_file(**{"level": "L2", "task": "tensor", **keys})
        env = environment(variant, preload, **variables)
        done = subprocess.run(
            [TARGET.runnable(built / "host"), program], env=env, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == status and "panicked" not in done.stderr, done.stderr
        return done

    return run


def values(record):
    return [value.numpy().tolist() for value in record.values]


def assert_is_one_forward(records, with_views=True):
    assert names(records) == FORWARD
    x = np.arange(32).reshape(4, 8) * 0.01
    for layer, weight in enumerate(np.arange(192).reshape(3, 8, 8) * 0.0005):
        product = x @ weight.T
        bent = np.tanh(product)
        expected = [[x, weight.T, product], [product, bent], [x, bent, x + bent]]
        for record, tensors in zip(list(records)[3 * layer :], expected):
            assert [value.name for value in record.values] == [
                *(f"input.{n}" for n in range(len(tensors) - 1)),
                "output.0",
            ]
            for value, tensor in zip(record.values, tensors):
                if with_views:
                    np.testing.assert_allclose(value.numpy(), tensor, rtol=1e-5, strict=False)
                    assert value.shape == tensor.shape and value.layout == ""
                elif tensor.shape == x.shape:
                    np.testing.assert_allclose(value.numpy(), tensor.ravel(), rtol=1e-5)
                    assert value.layout == "raw storage"
        x = x + bent


def test_the_stand_ins_device_memory_faults(host):
    host("touches_device", status=-signal.SIGSEGV, preload=False)


def test_the_library_defines_what_the_stand_in_imports_and_needs_no_cann(built):
    def symbols(*arguments):
        listing = subprocess.run(["nm", "-D", *arguments], capture_output=True, text=True, check=True)
        return {line.split()[-1] for line in listing.stdout.splitlines() if line}

    imported = symbols("-u", built / "abi0/libnnopbase.so", built / "abi1/libnnopbase.so", built / "libopapi.so")
    hooks = {name for name in imported if re.search("Adump|InitL2|ThreadLocalCtx|CommonOpExecutorRun", name)}
    ours = symbols("--defined-only", LIBRARY)
    assert len(hooks) == 10 and hooks <= ours
    assert sum("ThreadLocalCtx" in name for name in ours) == 8
    assert not [name for name in symbols("-u", LIBRARY) if name.startswith(("acl", "_Z"))]
    assert "Adump" not in (ROOT / "include/tensortap.h").read_text()


@pytest.mark.parametrize("variant", ["abi0", "abi1"])
@pytest.mark.parametrize("own_dump", [{}, {"STAND_IN_OWN_DUMP": 1}])
def test_the_host_and_its_own_dump_are_unaffected(host, variant, own_dump):
    plain = host("model", variant=variant, preload=False, **own_dump).stdout
    assert plain.split()[1] == ("36" if own_dump else "0")
    for keys in ({"configured": False}, {"level": "L1"}):
        done = host("model", variant=variant, **keys, **own_dump)
        assert (done.stdout, done.stderr) == (plain, "") and not Path("dump").exists()
    assert host("model", variant=variant, **own_dump).stdout.split()[:2] == plain.split()[:2]
    assert tensortap.load("dump").complete


@pytest.mark.parametrize("variant", ["abi0", "abi1"])
@pytest.mark.parametrize("queue", [0, 1, 2])
def test_in_place_operators_and_reused_memory_are_seen_as_they_were_with_no_wait(host, variant, queue):
    assert host("held", variant=variant, TASK_QUEUE_ENABLE=queue).stderr == ""
    dump = tensortap.load("dump")
    assert dump.complete and not dump.unseen
    assert_is_one_forward(dump)


@pytest.mark.parametrize("queue", [0, 1, 2])
def test_each_operator_lands_in_its_own_step(host, queue):
    host("steps", step=[0, 1], TASK_QUEUE_ENABLE=queue)
    dump = tensortap.load("dump")
    assert dump.steps == [0, 1] and dump.complete
    for step in dump.steps:
        assert_is_one_forward(dump.find(step=step))


@pytest.mark.parametrize("queue", [0, 1])
def test_views_are_read_as_the_program_made_them(host, queue):
    host("views", TASK_QUEUE_ENABLE=queue, STAND_IN_NO_ADDRESS_RANGE=1)
    dump, base = tensortap.load("dump"), np.arange(16).reshape(4, 4)
    copies = [[tensor.tolist()] * 2 for tensor in (base[3], base.T, base, base[[2] * 4])]
    others = [[[14, 15], [1, 5], [14, 15, 1, 5]], [[0, 1, 2]], [15, 15]]
    assert [values(record) for record in dump.records[:-1]] == copies + others
    assert dump.records[-1]["input.0"].shape == (0, 3) and dump.complete


@pytest.mark.parametrize("ranges", [{}, {"STAND_IN_NO_ADDRESS_RANGE": 1}])
def test_blocked_formats_and_packed_dtypes_are_named_and_an_overrun_is_not_read(host, ranges):
    host("odd_storage", **ranges)
    dump = tensortap.load("dump")
    blocked, packed, overrun, _ = dump.records[0].values
    assert (blocked.shape, blocked.layout, blocked.max) == ((2, 1, 16, 16), "fractal_nz", 511)
    assert (packed.shape, packed.dtype, packed.layout) == ((16,), "uint8", "bytes of int4 [32]")
    assert "past the end" in overrun.unreadable and not dump.complete


def test_without_a_view_the_copy_stops_at_the_allocations_end_or_is_not_made(host):
    host("stand_alone")
    dump = tensortap.load("dump")
    (record,) = dump
    assert record.name == "Cann.CustomCopy.0.forward" and values(record) == [[10, 11, 12, 13, 14, 15], [10, 11, 12, 13]]
    assert record["input.0"].layout == "raw storage" and "raw storage" in dump.unseen[0]
    host("stand_alone", STAND_IN_NO_ADDRESS_RANGE=1)
    dump = tensortap.load("dump")
    assert all(value.unreadable for value in dump.records[0].values) and not dump.complete


def test_a_repeatable_executor_keeps_its_view_at_new_addresses(host):
    host("repeated")
    assert [values(record) for record in tensortap.load("dump")] == [[[1, 3]] * 2, [[10, 30]] * 2]


def test_an_abandoned_plan_lends_its_view_to_nobody(host):
    host("abandoned")
    dump = tensortap.load("dump")
    assert [values(record) for record in dump.find("Copy")] == [[[[0, 1], [2, 3]]] * 2] * 2 and dump.complete


def test_an_operator_that_was_planned_before_capture_is_reported(host):
    # With no quarantine, the next operator's executor gets the same address.
    host("planned_earlier", step=[1], ASAN_OPTIONS="quarantine_size_mb=0:thread_local_quarantine_size_kb=0")
    dump = tensortap.load("dump")
    assert names(dump) == ["Cann.aclnnTanh.0.forward"] and "planned before capture" in dump.gaps[0]


def test_tensors_larger_than_the_pool_arrive_whole(host):
    assert host("large", pinned_mib=1 / 64).stdout == "16384\n"
    dump, base = tensortap.load("dump"), np.arange(60000).reshape(300, 200)
    assert len(dump.records) == 8 and dump.complete
    for turn, record in enumerate(dump):
        np.testing.assert_array_equal(record["input.0"].numpy(), base[turn:].T)


def test_nothing_is_added_to_a_graph_and_the_gap_is_reported(host):
    assert host("graph").stdout == "1\n"
    dump = tensortap.load("dump")
    assert "graph" in dump.gaps[0] and values(dump["Cann.aclnnCopy.0.forward"]) == [[0, 1, 2, 3]] * 2


def test_two_threads_on_two_devices(host):
    host("model", dump_path="one")
    host("two_devices")
    one, two = ([(r.name.split(".")[1], values(r)) for r in tensortap.load(path)] for path in ("one", "dump"))
    assert sorted(two) == sorted(one * 2)


def test_what_the_filters_leave_out_is_not_copied(host):
    def copied(**keys):
        return int(host("model", **keys).stdout.split()[2])

    assert copied(task="statistics", statistics={"list": ["aclnnTanh.1"], "data_mode": ["output"]}) == 4 * 8 * 4
    (record,) = tensortap.load("dump")
    assert record.name == FORWARD[4] and [(value.name, value.stored) for value in record.values] == [
        ("output.0", False)
    ]
    assert copied(task="structure") == 0 and names(tensortap.load("dump")) == FORWARD
    assert copied(rank=[1]) == copied(step=[1]) == 0
    host("held", tensor={"scope": ["aclnnTanh.0", "aclnnMatmul.1"]})
    assert names(tensortap.load("dump")) == FORWARD[1:4]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_compare_names_the_faulty_operator_and_show_lists_it(host, cli, task):
    host("model", task=task, dump_path="golden")
    host("model", task=task, dump_path="again", TASK_QUEUE_ENABLE=2, variant="abi1")
    host("model", task=task, dump_path="target", FAULTY_LAYER=1)
    assert cli("compare", "again", "golden", "--json", status=0).answer["verdict"] == "identical"
    assert cli("compare", "target", "golden", "--json", status=1).answer["culprit"]["name"] == FORWARD[4]
    shown = cli("show", "target", "aclnnTanh.1", status=0).stdout
    assert FORWARD[4] in shown and "[4, 8]" in shown and "Matmul" not in shown


@pytest.mark.parametrize(
    ("keys", "reason"), [({"variant": "old"}, "too old"), ({"cann_route": "callback", "variant": "abi1"}, "cann_route")]
)
def test_the_official_callback(host, keys, reason):
    (warning,) = host("steps", step=[0, 2], **keys).stderr.splitlines()
    dump = tensortap.load("dump")
    assert reason in warning and dump.steps == [0, 2] and dump.complete and not list(Path("dump").glob(".cann*"))
    for step in dump.steps:
        assert_is_one_forward(dump.find(step=step), with_views=False)


def test_the_callback_after_the_preloaded_route_records_each_operator_once(host):
    host("both_routes")
    assert_is_one_forward(tensortap.load("dump"))
    assert_is_one_forward(tensortap.load("second"), with_views=False)


@pytest.mark.parametrize(
    ("program", "keys", "gap"),
    [
        ("only_steps", {}, "hook never fired: no aclnn operator ran"),
        ("only_steps", {"variant": "old"}, "hook never fired: no operator ran"),
        ("model", {"variant": "old", "STAND_IN_OWN_DUMP": 1}, "hook never fired: aclmdlInitDump failed"),
        ("model", {"variant": "old", "STAND_IN_LYING_HEADER": 1}, "shorter than its header says"),
        ("model", {"STAND_IN_NO_PINNED_MEMORY": 1}, "aclrtMallocHost failed"),
        ("model", {"STAND_IN_DEVICE_FAULT": 1}, "aclrtSynchronizeEvent failed"),
        ("hung", {"device_timeout_s": 0.2}, "device_timeout_s"),
    ],
)
def test_a_loss_is_said_aloud_and_in_the_dump(host, cli, program, keys, gap):
    assert gap in host(program, **keys).stderr
    assert any(gap in found for found in tensortap.load("dump").gaps)
    cli("compare", "dump", "dump", status=3)


def test_the_folder_that_canns_own_dump_is_given_is_private(host):
    host("is_killed_at_once", status=-signal.SIGKILL, variant="old")
    assert [path.stat().st_mode & 0o777 for path in Path("dump").glob(".cann*")] == [0o700]


def test_a_process_that_only_loads_cann_warns_and_leaves_no_files(host):
    assert "hook never fired" in host("idle").stderr and not Path("dump").exists()


def test_device_tensors_by_the_c_call_keep_their_order_among_the_hosts(host):
    errors = host("by_hand", level="L0").stdout.splitlines()
    assert len(errors) == 3 and "use tensortap_record_device" in errors[0]
    assert all("past the end of its allocation" in error for error in errors[1:])
    dump, x = tensortap.load("dump"), np.arange(6).reshape(2, 3).T
    assert names(dump)[:2] == ["Module.layer.forward.0", "after.0.debug"]
    assert [value.name for value in dump.records[0].values] == ["input.device", "input.host", "output.device"]
    assert values(dump.records[0]) == [x.tolist(), [7], (2 * x).tolist()] and values(dump.records[1]) == [[8]]


def test_the_atb_example_has_its_fault_named(built, environment):
    for arguments in (["golden"], ["target", "1"]):
        subprocess.run(
            [TARGET.runnable(built / "example"), *arguments], env=environment(ASAN_OPTIONS="detect_leaks=0"), check=True
        )
    golden = tensortap.load("golden")
    assert golden.complete and golden.records[0]["input.0"].hash == golden.records[1]["input.0"].hash
    culprit = tensortap.compare("target", "golden").culprit
    assert culprit.module == "model.layers.1" and "record_atb.cpp:" in culprit.source


@pytest.mark.parametrize(
    ("program", "status", "output", "complete"),
    [
        ("forks", 0, "3\n", True),
        ("execs", 0, "replaced\n", False),
        ("exits_elsewhere", 4, "", None),
        ("is_killed", -signal.SIGTERM, "", False),
        ("exits_in_handler", 5, "", True),
    ],
)
def test_an_awkward_host_is_unharmed_and_its_dump_readable(host, program, status, output, complete):
    assert host(program, status=status).stdout == output
    dump = tensortap.load("dump")
    assert_is_one_forward(dump.records[:9])
    assert complete in (None, dump.complete) and [path.name for path in Path("dump/step0").iterdir()] == ["rank0"]


def test_a_full_disk_does_not_stop_the_host(host, cli, small_disk):  # noqa: F811
    done = host("large", dump_path=str(small_disk / "dump"), pinned_mib=1)
    assert done.stdout == "1048576\n" and "No space left" in done.stderr
    cli("compare", small_disk / "dump", small_disk / "dump", status=3)


def test_the_launcher_preloads_any_program_from_a_path_with_a_space(built, environment, cli, monkeypatch):
    Path("my tools").mkdir()
    TARGET.copy_binary("my tools")
    shutil.copy(LIBRARY, "my tools")
    monkeypatch.setenv("PATH", f"{Path('my tools').resolve()}:{os.environ['PATH']}")
    cli(
        "dump",
        "-o",
        "a dump",
        "--level",
        "L2",
        "--task",
        "tensor",
        "--",
        TARGET.runnable(built / "host"),
        "model",
        env=environment(),
        status=0,
    )
    assert_is_one_forward(tensortap.load("a dump"))


def test_the_launcher_says_when_cann_never_called(cli):
    assert "hook never fired" in cli("dump", "-o", "empty", "--level", "L2", "--", "true", status=0).stderr


TORCH_NPU = """
import ctypes, types, torch
npu = ctypes.CDLL("libframework.so")
npu.npu_init(0)
torch.npu = types.SimpleNamespace(is_initialized=lambda: True, synchronize=npu.npu_synchronize)
"""


def test_the_launcher_steps_a_pytorch_program(environment, cli):
    model = """
class Model(torch.nn.Linear):
    def forward(self, x):
        npu.npu_forward(-1)
        return super().forward(x)

npu.npu_forward(-1)
model = Model(2, 2)
for _ in range(3):
    model(torch.ones(2))
"""
    Path("program.py").write_text(TORCH_NPU + model)
    flags = ["-o", "dump", "--level", "L2", "--task", "tensor", "--step", "0,2"]
    done = cli("dump", *flags, "--", sys.executable, "program.py", env=environment(TASK_QUEUE_ENABLE=2), status=0)
    dump = tensortap.load("dump")
    assert dump.steps == [0, 2] and dump.complete and "tensortap" not in done.stderr
    for step in dump.steps:
        assert_is_one_forward(dump.find(step=step))


@pytest.mark.parametrize("preload", [True, False])
def test_the_debugger_preloaded_or_loaded_too_late(environment, python, preload):
    program = """
from tensortap.pytorch import PrecisionDebugger
npu.npu_forward(-1)
debugger = PrecisionDebugger()
debugger.step()
debugger.start()
npu.npu_forward(-1)
debugger.stop()
npu.npu_forward(-1)
npu.npu_synchronize()
"""
    config = config_file(level="L2", task="tensor")
    done = python(TORCH_NPU + program, env=environment(preload=preload, TASK_QUEUE_ENABLE=2, TENSORTAP_CONFIG=config))
    dump = tensortap.load("dump")
    assert dump.steps == ([0, 1] if preload else [1]) and dump.complete
    assert ("was not preloaded" in done.stderr) != preload
    for step in dump.steps:
        assert_is_one_forward(dump.find(step=step), with_views=preload)


def test_without_cann_the_dump_says_so(capfd):
    with tensortap.capture(None, "dump", level="L2"):
        pass
    assert "no CANN runtime" in capfd.readouterr().err and "hook never fired" in tensortap.load("dump").gaps[0]
    with (
        pytest.raises(ValueError, match="token_range"),
        tensortap.capture(None, "dump", level="L2", token_range=[0, 1]),
    ):
        pass
