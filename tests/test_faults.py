"""C hosts that are killed, stalled and forked at exact points of the library's work, or that go on for long."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensortap
from models import config_file
from test_c_api import LIBRARY, build

LAYERS_IN_A_STEP = 8
# How often each is sure to come. The first four are the host's calls; `write`, `rename` and `unlink` pack a file.
MOMENTS = {"start": 1, "record": 30, "flush": 6, "step": 4}
MOMENTS |= {"mkdir": 12, "open": 9, "memcpy": 12, "pwrite": 8, "ftruncate": 4, "write": 4, "rename": 4, "unlink": 4}


def host(name):
    """With no sanitizer, which would take libc's place itself."""
    program = build(f"tests/c/{name}.c", sanitizers=[])

    def run(*arguments, status=0, options=None, **config):
        command = [program, json.dumps({"dump_path": "dump", **config}), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options or {})
        assert done.returncode == status, done.stderr
        return [int(word) for word in done.stdout.split()]

    return run


def check_numbers(value, first):
    assert (value.min, value.max) == (first, first + value.shape[0] - 1)
    assert not value.stored or np.array_equal(value.numpy(), np.arange(first, value.max + 1))


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_after_sigkill_at_100_moments_all_that_was_flushed_is_there_and_a_cut_step_says_so(task):
    run, chance = host("killed"), random.Random(task)
    for turn in range(100):
        moment = list(MOMENTS)[turn % len(MOMENTS)]
        when = moment, chance.randint(1, MOMENTS[moment]), int(10 ** chance.uniform(3, 6.5))
        flushed = run(*when, status=-signal.SIGKILL, task=task, compress_tensors=chance.random() < 0.3)
        Path("dump").mkdir(exist_ok=True)
        dump = tensortap.load("dump")
        outputs = [value for record in dump for value in record.values if value.role == "output"]
        assert len(outputs) >= max(flushed, default=0), when
        for number, output in enumerate(outputs):
            check_numbers(output, number)
        for value in (value for record in dump for value in record.values):
            assert value.stored == (task == "tensor"), when
            if value.role == "parameter":
                check_numbers(value, -5000)
        assert dump.steps == list(range(len(dump.steps))), when
        if dump.complete:
            assert len(outputs) == LAYERS_IN_A_STEP * len(dump.steps) and moment not in ("memcpy", "pwrite"), when
        else:
            (gap,) = dump.gaps
            assert "the process was killed" in gap or "has no records.ttlog" in gap, when
        shutil.rmtree("dump")


@pytest.mark.parametrize(("task", "records", "length"), [("statistics", 1500, 4), ("tensor", 40, 1 << 14)])
def test_eight_producers_wait_for_a_stalled_writer_and_lose_nothing(task, records, length):
    taken, heap_growth = host("stalled")(records, length, task=task, queue_mib=1)
    assert 0 < taken < 8 * records / 4 and heap_growth < 4 << 20
    dump = tensortap.load("dump")
    outputs = sorted((record["output.0"] for record in dump), key=lambda output: output.min)
    assert dump.complete and len(outputs) == 8 * records
    for number, output in enumerate(outputs):
        assert output.stored == (task == "tensor")
        check_numbers(output, number)


def test_a_child_can_capture_whatever_its_parent_was_doing_at_the_fork():
    (children,) = host("forking")()
    assert children > 10
    for folder in ["parent", *(f"child{number}" for number in range(children))]:
        dump = tensortap.load(folder)
        assert len(dump.records) == len(dump.gaps) == 1 and "no open scope" in dump.gaps[0]


def test_memory_and_open_files_stay_flat_over_10000_steps():
    early_heap, early_files, heap, files = host("lasting")(task="tensor")
    assert heap - early_heap < 64 << 10 and files == early_files
    check_numbers(tensortap.load("dump/step9999").records[0]["parameters.weight"], 0)
    shutil.rmtree("dump")


def test_a_token_leaves_under_100_bytes_in_memory_and_no_open_file(stand_in):
    preload = {"LD_PRELOAD": str(LIBRARY), "TENSORTAP_CONFIG": config_file(task="tensor")}
    output = subprocess.check_output([stand_in("serving"), "dump"], env={**os.environ, **preload}, timeout=600)
    early_heap, early_files, heap, files = map(int, output.split())
    # The writer is somewhere in the last token, with its buffers and files or without.
    assert heap - early_heap < 9000 * 100 and files <= early_files + 3
    assert tensortap.load("dump/step9999").records[0]["output.0"].max == 9999
    shutil.rmtree("dump")


# Just past the first mapped window, and far from any.
@pytest.mark.parametrize("limit", [131_080, 200_000])
def test_a_log_that_fills_the_disk_ends_with_the_reason(limit):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    host("stalled")(1000, 4, options={"preexec_fn": fill})
    dump = tensortap.load("dump")
    (gap,) = dump.gaps
    assert dump.records and "the rest of this step is missing: File too large" in gap
