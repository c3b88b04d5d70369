"""`tensortap dump` on the programs of unedited.py."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensortap
from models import config_file

PROGRAMS = Path(__file__).with_name("unedited.py")
NET = {"", "layers", "layers.0", "layers.1", "layers.2"}
# Ray then binds to loopback only, and sends no usage report.
OFFLINE = {"HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def launch(cli):
    def run(program, *flags, through=(), status=0):
        command = [sys.executable, *through, PROGRAMS, program]
        return cli("dump", "-o", "dump", *flags, "--", *command, status=status, env={**os.environ, **OFFLINE})

    return run


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def whole_dump(steps, ranks=(0,), path="dump"):
    folders = {str(folder.relative_to(path)) for folder in Path(path).glob("step*/*")}
    assert folders == {f"step{step}/rank{rank}" for step in steps for rank in ranks}
    dump = tensortap.load(path)
    assert dump.complete, dump.gaps
    return dump


def called(dump, step, rank=0):
    """The path of each module call in forward."""
    records = dump.find(step=step, rank=rank)
    return [r.module for r in records if (r.kind, r.phase) == ("module", "forward") and not r.recomputed]


def updates(dump):
    return [record.step for record in dump if record.kind == "optimizer"]


def test_a_plain_loop_with_accumulation_and_loader_workers(launch, cli):
    done = launch("loop")
    assert "tensortap" not in done.stderr
    assert not json.loads(done.stdout)["deterministic"]
    dump = whole_dump(steps=range(3))
    assert updates(dump) == [0, 1, 2]
    for step in range(3):
        assert sorted(called(dump, step)) == sorted([*NET, "MSELoss"] * 2)
    assert dump.find("addmm")[0].module == "layers.0"
    assert not dump.find("layer_norm")

    stacks = cli("show", "dump", "linear", "--stack", status=0).stdout
    assert "nn.MSELoss()(model(batch), batch).backward()" in stacks
    assert "return self.layers(x)" in stacks


def test_flags_replace_the_config_and_a_seed_repeats_the_run(launch, cli):
    config = config_file(dump_path="elsewhere", task="tensor", step=[0])
    flags = ["--config", config, "--step", "1-2", "--seed", "7", "--deterministic"]
    first = json.loads(launch("loop", *flags).stdout)
    Path("dump").rename("first")
    assert json.loads(launch("loop", *flags).stdout) == first
    assert first["deterministic"]
    assert first["draws"][0] == pytest.approx(0.32383276483316237)
    dump = whole_dump(steps=[1, 2])
    assert not dump.find("addmm")
    assert dump.records[0]["input.0"].numpy().shape == (4, 8)
    assert cli("compare", "dump", "first", "--json").answer["verdict"] == "identical"


@pytest.mark.parametrize(("program", "paths"), [("infer", NET), ("serve", NET - {""})])
def test_inference_steps_at_each_root_forward(launch, program, paths):
    launch(program)
    dump = whole_dump(steps=range(3))
    assert [sorted(called(dump, step)) for step in range(3)] == [sorted(paths)] * 3


def test_a_step_that_the_loss_scaler_skips_is_counted(launch):
    launch("scaled", "--level", "L0")
    assert updates(whole_dump(steps=range(3))) == [0, 2]


def test_hugging_face_trainer(launch):
    launch("trainer")
    dump = whole_dump(steps=range(3))
    assert updates(dump) == [0, 1, 2]
    assert [called(dump, step).count("model.layers.1.mlp.down_proj") for step in range(3)] == [2, 2, 2]
    assert any(record.recomputed for record in dump)


def test_accelerate(launch):
    launch("accelerated", "--level", "L0")
    dump = whole_dump(steps=range(3))
    assert updates(dump) == [0, 1, 2]
    assert sorted(called(dump, 2)) == sorted([*NET] * 2)


def test_ddp_under_torchrun_on_one_rank(launch):
    done = launch("ddp", "--rank", "1", through=torchrun())
    assert "tensortap" not in done.stderr
    dump = whole_dump(steps=range(3), ranks=[1])
    assert set(called(dump, 2, rank=1)) == NET
    assert [record.step for record in dump.find("Distributed.all_reduce")] == [0, 1, 2]


def test_fsdp_under_torchrun(launch):
    launch("fsdp", "--step", "0,2", through=torchrun())
    dump = whole_dump(steps=[0, 2], ranks=[0, 1])
    assert set(called(dump, 2, rank=1)) == NET
    assert len(dump.find("Distributed.reduce_scatter_tensor", 2, 1)) == 2


def test_forked_and_spawned_stages_of_a_pipeline_agree_on_the_step(launch):
    launch("children", "--level", "L0")
    dump = whole_dump(steps=range(3), ranks=[0, 1])
    for step in range(3):
        for rank in (0, 1):
            assert set(called(dump, step, rank)) == NET
            [sent], [received] = (
                dump.find("Distributed.send", step, rank),
                dump.find("Distributed.recv", step, 1 - rank),
            )
            assert sent["input.0"].hash == received["output.0"].hash


def test_workers_of_a_ray_cluster(launch):
    # Ray kills its actors, so the last of their three steps is never ended.
    launch("cluster", "--level", "L0", "--step", "0-1")
    dump = whole_dump(steps=range(2), ranks=[0, 1])
    assert updates(dump) == [0, 0, 1, 1]
    assert set(called(dump, 1, rank=1)) == NET
    assert len(dump.find("Distributed.all_reduce")) == 4


def test_a_program_with_its_own_msprobe_debugger_keeps_control(launch):
    done = launch("with_its_own_debugger")
    assert done.stdout.startswith("tensortap.")
    assert "tensortap" not in done.stderr
    assert updates(whole_dump(steps=[0], path="own")) == [0, 0, 0]
    assert not list(Path("dump").glob("step*"))


def test_msprobe_is_absent_outside_the_launcher(python):
    assert "No module named 'msprobe'" in python("import tensortap, msprobe", status=1).stderr


def test_an_exception_keeps_its_status_and_marks_the_last_step(launch):
    assert "\nValueError: out of data\n" in launch("crash", status=1).stderr
    assert tensortap.load("dump/step0").complete
    assert "out of data" in tensortap.load("dump/step1").gaps[0]


def test_the_exit_status_passes_through_and_an_earlier_run_does_not_hide_an_empty_one(cli):
    Path("dump/step0/rank0").mkdir(parents=True)
    done = cli("dump", "-o", "dump", "--", sys.executable, "-c", "raise SystemExit(42)", status=42)
    assert "nothing was recorded" in done.stderr


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 5)])
def test_signals_reach_the_program(sent, status):
    source = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(5)); print(flush=True); time.sleep(60)"
    with subprocess.Popen(["tensortap", "dump", "--", sys.executable, "-c", source], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(sent)
        assert job.wait(30) == status


def test_the_users_sitecustomize_runs_and_torch_is_not_imported(cli):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("OWNER = 'user'")
    source = "import sys, sitecustomize, msprobe; print(sitecustomize.OWNER, 'torch' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(["site", os.environ["PYTHONPATH"]])}
    assert cli("dump", "--", sys.executable, "-c", source, status=0, env=environment).stdout == "user False\n"


def test_a_program_that_imports_torch_through_torch_npu_is_seeded_and_recorded(cli):
    Path("torch_npu.py").write_text("import torch, types\nnpu = types.SimpleNamespace(manual_seed_all=print)")
    source = "import torch_npu, torch; torch.nn.Linear(2, 2)(torch.ones(2))"
    assert cli("dump", "-o", "dump", "--seed", "7", "--", sys.executable, "-c", source, status=0).stdout == "7\n"
    assert called(whole_dump(steps=[0]), 0) == [""]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--level", "L9", "--", "touch", "ran"], "L9"),
        (["--step", "5-2", "--", "touch", "ran"], "5-2"),
        (["--config", "absent.json", "--", "touch", "ran"], "absent.json"),
        (["--", "./absent"], "absent"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(cli, arguments, named):
    assert named in cli("dump", *arguments, status=2).stderr
    assert not Path("ran").exists()
