"""Kills, full disks, second runs and damaged files."""

import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import tensortap
import torch
from models import config_file, decoder, features, mlp, names, record, tokens, train
from safetensors.torch import load_file

TRAINING = """
    import os, signal, sys
    from models import *
    from tensortap.pytorch import PrecisionDebugger
    model, debugger = decoder(), PrecisionDebugger("config.json")
    def run_step(step, finish=True):
        debugger.start(model)
        model(tokens(step)).backward()
        if finish:
            debugger.stop()
            debugger.step()
"""


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != ".locks"]


def test_after_sigkill_what_was_flushed_is_readable_and_the_step_is_incomplete(python, cli):
    config_file(task="tensor")
    python(
        TRAINING + "    run_step(0); run_step(1, False); debugger.flush(); os.kill(os.getpid(), 9)",
        status=-signal.SIGKILL,
    )
    dump = tensortap.load("dump")
    assert tensortap.load("dump/step0").complete and "never ended" in dump.gaps[0]
    assert [record.name for record in dump.find(step=1)] == [record.name for record in dump.find(step=0)]
    assert dump.find("Module.head.Linear.forward", step=1)[0]["output.0"].torch().shape == (2, 24, 97)
    assert cli("compare", "dump", "dump", "--json", status=3).answer["verdict"] == "undetermined"
    assert "INCOMPLETE" in cli("show", "dump", status=0).stdout


def test_an_uncaught_exception_marks_its_step(python):
    config_file()
    python(TRAINING + "    run_step(0, False); raise KeyError('lost')", status=1)
    assert "KeyError" in tensortap.load("dump").gaps[0]


def test_a_step_that_is_open_at_a_normal_exit_is_whole(python):
    config_file()
    python(TRAINING + "    run_step(0, False)")
    assert tensortap.load("dump").complete


def test_a_spent_budget_keeps_statistics_then_stops_and_says_so(capfd):
    dump = train(decoder(), "dump", steps=30, task="tensor", max_size_mib=1.5)
    assert sum(path.stat().st_size for path in files_in("dump")) < 1.6 * 2**20
    assert 1 < len(dump.steps) < 30 and "only their statistics" in dump.gaps[0] and "all later steps" in dump.gaps[-1]
    assert capfd.readouterr().err.count("only their statistics") == 1
    assert tensortap.compare("dump", "dump").verdict == "undetermined"


def test_a_file_size_limit_does_not_stop_the_job(python):
    config_file(task="tensor")
    limit = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""
    done = python(TRAINING + limit + "    run_step(0); run_step(1); print('trained')")
    assert done.stdout == "trained\n" and "File too large" in tensortap.load("dump").gaps[0]


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield Path("disk").resolve()
    subprocess.run(["umount", "--lazy", "disk"], check=True)


def test_a_full_disk_does_not_stop_the_job(python, cli, small_disk):
    config_file(task="tensor", dump_path=str(small_disk / "dump"))
    done = python(TRAINING + "    [run_step(step) for step in range(8)]; print('trained')")
    assert done.stdout == "trained\n" and "No space left" in done.stderr
    cli("compare", small_disk / "dump", small_disk / "dump", status=3)


def test_an_unwritable_folder_is_reported_once_and_does_not_stop_the_job(capfd):
    Path("a_file").touch()
    model = mlp()
    with tensortap.capture(model, "a_file/dump") as run:
        for _ in range(3):
            model(features()).sum().backward()
            run.step()
    assert capfd.readouterr().err.count("cannot write to") == 1


def test_a_second_run_moves_the_first_aside_and_says_where(capfd):
    train(mlp(), "dump", steps=3, batch=features)
    shutil.copytree("dump", "first")
    assert train(mlp(), "dump", steps=1, batch=features).steps == [0]
    (line,) = capfd.readouterr().err.splitlines()
    assert line.endswith("dump/earlier1")
    assert tensortap.compare("dump/earlier1", "first").verdict == "identical"
    train(mlp(), "dump", steps=2, batch=features)
    assert [tensortap.load(f"dump/earlier{number}").steps for number in (1, 2)] == [[0, 1, 2], [0]]


def test_a_second_run_that_selects_nothing_does_not_pass_for_the_first():
    record(mlp(), "dump", features())
    assert record(mlp(), "dump", features(), step=[5]).steps == []


def test_a_rank_that_starts_late_is_not_a_second_run(capfd):
    for rank in (0, 1):
        dump = record(mlp(), "dump", features(), rank_id=rank)
    assert dump.ranks == [0, 1] and not capfd.readouterr().err


def test_ranks_that_a_smaller_second_run_lacks_are_not_mixed_into_it(monkeypatch):
    for world_size in (3, 2):
        for rank in range(world_size):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world_size))
            dump = record(mlp(), "dump", features())
    assert dump.ranks == [0, 1] and Path("dump/step0/rank2").is_dir()
    assert "earlier run" in tensortap.compare("dump", "dump").notes[0]


def test_two_live_processes_of_rank_0_do_not_collide():
    script = (
        "from models import *\nwith tensortap.capture(m := mlp(), 'dump'): m(features(1)); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        record(mlp(), "dump", features(2), backward=False)
        other.communicate(b"\n")
    assert sorted(path.name for path in Path("dump/step0").iterdir()) == ["rank0", "rank0-2"]
    for folder, seed in (("rank0", 1), ("rank0-2", 2)):
        dump = tensortap.load(f"dump/step0/{folder}")
        assert dump.complete and dump.records[0]["input.0"].max == features(seed).max()
    record(mlp(), "dump", features())
    assert [path.name for path in Path("dump/step0").iterdir()] == ["rank0"]


@pytest.mark.parametrize("compress", [False, True])
def test_a_copied_step_opens_whole_and_unchanged_weights_are_on_disk_once(compress):
    model = decoder()
    with torch.no_grad(), tensortap.capture(model, "dump", task="tensor", compress_tensors=compress) as run:
        for step in range(3):
            model(tokens(step))
            run.step()
    assert max(path.stat().st_nlink for path in files_in("dump/step2")) == 3
    shutil.copytree("dump/step2", "elsewhere")
    shutil.rmtree("dump")
    copy = tensortap.load("elsewhere")
    assert copy.steps == [2] and all(value.torch().shape == value.shape for record in copy for value in record.values)
    assert torch.equal(
        copy["Module.blocks.0.up.Linear.forward.0"]["parameters.weight"].torch(), model.blocks[0].up.weight
    )


def test_deleting_a_step_during_the_run_does_not_harm_the_next():
    model = decoder()
    with torch.no_grad(), tensortap.capture(model, "dump", task="tensor") as run:
        model(tokens(0))
        run.step()
        run.flush()
        shutil.rmtree("dump/step0")
        model(tokens(1))
    assert tensortap.compare("dump", "dump").verdict == "identical"


def test_payloads_open_with_safetensors_and_each_content_is_there_once():
    dump = record(decoder(), "dump", tokens(), task="tensor")
    stored = [tensor for path in Path("dump").rglob("*.safetensors") for tensor in load_file(path).values()]
    contents = [tensor.numpy().tobytes() for tensor in stored]
    assert len(set(contents)) == len(contents)
    assert set(contents) == {value.numpy().tobytes() for record in dump for value in record.values if value.stored}


def test_a_dump_is_not_world_readable():
    record(mlp(), "dump", features(), task="tensor")
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in [Path("dump"), *Path("dump").rglob("*")])


@pytest.mark.parametrize("pattern", ["*.zst", "*-0.safetensors"])
@pytest.mark.parametrize("harm", ["cut", "emptied", "flipped", "deleted"])
def test_a_damaged_file_is_named_and_never_passes(cli, pattern, harm):
    record(decoder(), "golden", tokens(), task="tensor")
    path = next(Path(shutil.copytree("golden", "target")).rglob(pattern))
    data = bytearray(path.read_bytes())
    data[len(data) * 9 // 10] ^= 0x40
    path.write_bytes({"cut": data[: len(data) // 2], "emptied": b""}.get(harm, data))
    if harm == "deleted":
        path.unlink()
    done = cli("compare", "target", "golden")
    assert done.returncode in (2, 3) and path.name.removesuffix(".zst") in done.stdout + done.stderr


def test_a_newer_format_says_to_upgrade(cli):
    Path("dump/step0/rank0").mkdir(parents=True)
    Path("dump/step0/rank0/records.ttlog").write_bytes(b"TENSRTAP" + (2).to_bytes(4, "little"))
    assert "upgrade tensortap" in cli("show", "dump", status=2).stderr
    with pytest.raises(tensortap.Error, match="format version 2"):
        names(tensortap.load("dump"))


def test_a_second_process_of_rank_0_does_not_make_the_other_ranks_leftovers(monkeypatch):
    with monkeypatch.context() as job:
        job.setenv("WORLD_SIZE", "2")
        for rank in "01":
            job.setenv("RANK", rank)
            record(mlp(), "dump", features())
    record(mlp(), "evaluation", features())
    shutil.copytree("evaluation/step0/rank0", "dump/step0/rank0-2")
    assert tensortap.load("dump").ranks == [0, 1]


def test_many_notes_do_not_crowd_out_a_gap():
    with tensortap.capture(mlp(), "dump") as run:
        for number in range(200):
            run.session.add_unseen(f"kernel {number}")
        run.session.add_gap("a tensor was lost")
    assert tensortap.load("dump").gaps == ["a tensor was lost"]


def test_an_interrupted_read_does_not_give_its_tensor_to_the_next():
    dump = record(mlp(), "dump", features(), task="tensor")
    first, second = dump.records[1]["parameters.weight"], dump.records[1]["input.0"]
    interrupted = Mock(readline=Mock(side_effect=KeyboardInterrupt))
    with patch.object(dump._server, "_replies", interrupted), pytest.raises(KeyboardInterrupt):
        first.torch()
    assert torch.equal(second.torch(), features())


def test_forked_processes_read_a_loaded_dump_at_once(python):
    record(mlp(), "dump", features(), task="tensor")
    python("""
        import signal, sys, tensortap
        from forking import run_forked
        values = [value for record in tensortap.load("dump") for value in record.values]
        expected = [value.numpy().tolist() for value in values]
        def read(position):
            signal.alarm(60)
            assert all(values[position].numpy().tolist() == expected[position] for _ in range(300))
        sys.exit(run_forked(read, [(0,), (2,)]) or read(3))
    """)
