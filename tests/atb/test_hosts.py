"""What hosts do in the middle of a pass. A report of AddressSanitizer's would change the exit status."""

import os
import resource
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import tensortap
from dumps import UNTIL_WHOLE, launch, listing, operations, preloaded, until_shown

HOLD = "--hold " + shlex.quote(until_shown(1, "was running"))
# The leak check needs all threads at rest.
ODD_ENDS = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}


@pytest.fixture(params=[0, 1], ids=["abi0", "abi1"])
def program(request, stand_in):
    return stand_in(abi=request.param, sanitized=True)


def read_everything(folder):
    dump = tensortap.load(folder)
    for record in dump:
        for value in record.values:
            assert not value.stored or value.numpy().shape == value.shape
    return dump


def check_fork(run, program):
    assert run.passes == preloaded(program, "decode decode", library="").stdout.splitlines()
    parent, child = sorted(run.processes, key=lambda process: -len(listing(process)))
    first, second, forked = map(read_everything, [parent / "0", parent / "1", child / "0"])
    assert first.complete and second.complete and forked.complete
    assert list(operations(first)) == list(operations(second))
    assert forked.records and all("Odd" in record.name for record in forked)


def test_a_forked_child_writes_only_its_own_folder(cli, program):
    # The sanitizer's own locks do not survive a fork, so here the other threads must be idle.
    check_fork(launch(cli, program, f"{HOLD} decode fork decode", "-er", "all", "-ids", "3,6", env=ODD_ENDS), program)


def test_a_fork_while_the_writer_is_busy(cli, stand_in):
    check_fork(launch(cli, stand_in(), "decode fork decode", "-er", "all"), stand_in())


@pytest.mark.parametrize(("mishap", "status"), [("exec", 0), ("terminate", 143)])
def test_a_sudden_end_leaves_earlier_tokens_whole_and_the_last_one_marked(cli, program, mishap, status):
    run = launch(cli, program, f"{HOLD} decode {mishap} forever", "-er", "all", "-ids", "3", status=status)
    assert ("replaced\n" in run.done.stdout) == (mishap == "exec") and run.tokens == [0, 1]
    first, last = (read_everything(run.process / token) for token in "01")
    assert first.complete and not last.complete and "3_Decoder_layer" in operations(last)


def test_exit_from_another_thread_finishes_the_files(cli, program):
    run = launch(cli, program, "decode exit forever", "-er", "all", "-ids", "2,3", status=7, env=ODD_ENDS)
    first, second, *later = (read_everything(run.process / str(token)) for token in run.tokens)
    assert first.complete and operations(second)["2_Decoder_layer"]["output.0"].stored
    assert all("was running" in gap for dump in [second, *later] for gap in dump.gaps)


def test_a_signal_reaches_the_hosts_handler(cli, program):
    run = launch(cli, program, "--w8a8 handled-signal prefill", "-ids", "3_2")
    assert "handled\n" in run.done.stdout and read_everything(run.process / "0").complete


def test_a_full_disk_marks_the_dump_and_spares_the_host(cli, program):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    run = launch(cli, program, "prefill decode decode prefill", "-er", "all", preexec_fn=fill)
    assert run.passes == preloaded(program, "prefill decode decode prefill", library="").stdout.splitlines()
    assert "topology could not be written" in run.done.stderr and not list(run.root.rglob("*.partial"))
    dumps = [read_everything(run.process / str(token)) for token in run.tokens]
    assert len(dumps) == 2 and all(dump.records and not dump.complete for dump in dumps)


def test_a_token_that_was_made_whole_goes_on_when_more_comes(cli, stand_in):
    run = launch(cli, stand_in(), f"prefill {UNTIL_WHOLE} decode", "-ids", "2,8")
    dump = read_everything(run.process / "0")
    found = operations(dump)
    assert (
        dump.complete
        and (found["2_Prefill_layer"]["parameters.2"].numpy() == found["8_Decoder_layer"]["parameters.2"].numpy()).all()
    )


def test_a_program_that_replaces_itself_with_another_model_keeps_both_dumps(cli, stand_in):
    Path("echo").write_text(f"#!/bin/sh\nexec {stand_in()} odd\n")
    Path("echo").chmod(0o700)
    environment = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    run = launch(cli, stand_in(), f"decode {UNTIL_WHOLE} exec decode", "-ids", "0", env=environment)
    assert "Odd" in run.token(0).records[0].name
    assert "WordEmbedding" in tensortap.load(run.root / "earlier1/tensors" / run.process.name / "0").records[0].name


def test_terminating_the_launcher_terminates_the_command():
    script = "trap 'exit 5' TERM; touch started; while :; do sleep 0.1; done"
    with subprocess.Popen(["tensortap", "llm", "dump", "--exec", f'sh -c "{script}"']) as launcher:
        while not Path("started").exists() and launcher.poll() is None:
            time.sleep(0.01)
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(timeout=300) == 5
