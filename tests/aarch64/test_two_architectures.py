"""The same tensors, recorded on this machine and on aarch64, and each dump read on both."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tensortap
from machines import NATIVE, TARGET
from models import config_file
from test_c_api import build

pytestmark = pytest.mark.skipif(not TARGET.emulated, reason="`make test-aarch64` runs these")

DTYPES = 18
# Ten layouts of each and one more of bfloat16, with wild and with tame bits.
TENSORS = (DTYPES * 10 + 1) * 2


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    # AddressSanitizer cannot start when qemu changes the size of a page.
    programs = {
        machine: build("tests/c/every_tensor.c", machine=machine, folder=tmp_path_factory.mktemp("c"), sanitizers=[])
        for machine in (NATIVE, TARGET)
    }

    def run(machine, path, task, *arguments, **variables):
        """Returns the size of a page."""
        environment = {**os.environ, "TENSORTAP_CONFIG": config_file(dump_path=path, task=task), **variables}
        return int(subprocess.check_output([programs[machine], *arguments], env=environment, timeout=300))

    return run


def answer(machine, *arguments, requests=""):
    command = [machine.command, *arguments]
    return subprocess.run(command, input=requests, capture_output=True, text=True, timeout=300).stdout


def verdicts(target, golden):
    return [json.loads(answer(machine, "compare", target, golden, "--json"))["verdict"] for machine in (NATIVE, TARGET)]


def values(path):
    dump = tensortap.load(path)
    assert dump.complete
    return {record.name: record["output.0"] for record in dump}


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_both_write_the_same_summaries_and_both_find_them_identical(record, task):
    record(NATIVE, "native", task)
    record(TARGET, "arm", task)
    native, arm = values("native"), values("arm")
    assert len(arm) == TENSORS and len({value.dtype for value in arm.values()}) == DTYPES
    assert all(value.hash for value in arm.values()) and any(value.nan and value.neg_inf for value in arm.values())
    assert arm == native
    assert verdicts("arm", "native") == verdicts("native", "arm") == ["identical"] * 2


def test_aarch64_reads_what_this_machine_does(record):
    record(NATIVE, "native", "tensor")
    native, arm = (answer(machine, "serve", "--json", "native", requests="0\n") for machine in (NATIVE, TARGET))
    assert native.count('"hash"') == TENSORS and arm == native


def test_one_bit_is_a_difference_on_both(record):
    record(NATIVE, "native", "tensor")
    record(TARGET, "arm", "tensor", "transposed_tame_2_32")
    native, arm = values("native"), values("arm")
    assert [name for name in native if native[name].hash != arm[name].hash] == ["transposed_tame_2_32.0.debug"]
    first, second = verdicts("arm", "native")
    assert first == second != "identical"


@pytest.mark.parametrize("page", [16 << 10, 64 << 10])
def test_larger_pages_give_the_same_dump(record, page):
    if record(TARGET, "arm", "tensor", QEMU_PAGESIZE=str(page)) != page:
        pytest.skip("from version 9 on, qemu cannot change the size of a page")
    record(NATIVE, "native", "tensor")
    assert values("arm") == values("native")
    arm, native = (
        [file.read_bytes() for file in sorted(Path(path).rglob("*.safetensors"))] for path in ("arm", "native")
    )
    assert sum(map(len, arm)) > 4 << 20 and arm == native
