import os
import re
import subprocess
from pathlib import Path

import pytest
import tensortap
from conftest import ROOT, SANITIZERS
from machines import TARGET
from models import config_file, names

LIBRARY = TARGET.library


def build(source, link=True, machine=TARGET, folder=Path(), sanitizers=SANITIZERS):
    (folder / "libtensortap.so").symlink_to(machine.library)
    compiler = [machine.cxx, "-std=c++17"] if source.endswith(".cpp") else [machine.cc, "-std=c11"]
    linking = [f"-L{folder}", "-ltensortap", f"-Wl,-rpath,{folder.resolve()}"] if link else []
    warnings = ["-Wall", "-Wextra", "-Werror", "-pthread", f"-I{ROOT / 'include'}"]
    subprocess.run([*compiler, *warnings, ROOT / source, "-o", folder / "program", *sanitizers, *linking], check=True)
    return machine.runnable(folder / "program")


def run(*arguments, **environment):
    command = [TARGET.runnable("program"), *arguments]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, check=True)


def test_the_c_example_records_the_bytes_of_that_moment():
    build("examples/record.c")
    assert run().stdout == "4\n"
    assert not Path("dump").exists()
    run(TENSORTAP_CONFIG=config_file(task="tensor"))
    dump = tensortap.load("dump")
    assert dump.steps == [0, 1] and dump.complete
    second = dump.find(step=1)[0]
    assert second.name == "Module.double.Scale.forward.0" and "record.c:" in second.source
    assert second["input.0"].numpy().tolist() == [[2, 4, 6], [8, 10, 12]]
    assert second["output.0"].max == 24


def test_the_cpp_example_has_its_fault_named():
    build("examples/record.cpp")
    run("golden")
    run("target", "1")
    culprit = tensortap.compare("target", "golden").culprit
    assert culprit.module == "model.layers.1" and "record.cpp:" in culprit.source


def test_a_program_that_was_not_linked_finds_the_preloaded_library():
    build("tests/c/preloaded.c", link=False)
    assert run().stdout == "no library\n"
    threads = f"threads {TARGET.threads_at_start}"
    assert run(LD_PRELOAD=str(LIBRARY)).stdout == f"{threads}, not recording\n"
    assert not Path("dump").exists()
    assert run(LD_PRELOAD=str(LIBRARY), TENSORTAP_CONFIG=config_file()).stdout == f"{threads}, recording\n"
    assert tensortap.load("dump")["answer.0.debug"]["output.0"].max == 42


def test_a_wrong_config_does_not_stop_a_preloaded_program():
    build("tests/c/preloaded.c", link=False)
    done = run(LD_PRELOAD=str(LIBRARY), TENSORTAP_CONFIG=config_file(task="everything"))
    assert done.stdout.endswith("not recording\n") and '"task"' in done.stderr


def test_python_uses_the_preloaded_copy(python):
    copy = Path("preloaded.so").resolve()
    copy.write_bytes(LIBRARY.read_bytes())
    source = """
        from pathlib import Path
        from tensortap._native import Session
        Session.open(None, {})
        print("/libtensortap." in Path("/proc/self/maps").read_text())
    """
    assert python(source).stdout == "True\n"
    assert python(source, env={**os.environ, "LD_PRELOAD": str(copy)}).stdout == "False\n"


def exported(library):
    symbols = subprocess.run(["nm", "-D", "--defined-only", library], capture_output=True, text=True, check=True)
    return {line.split()[-1] for line in symbols.stdout.splitlines()}


def test_the_library_exports_only_its_own_names_and_the_hooks_of_atb_and_cann(stand_in):
    libatbs = [stand_in(abi=0, sanitized=True).with_name("libatb.so"), stand_in().with_name("libatb.so")]
    probes = {name for name in set.union(*map(exported, libatbs)) if re.match("_ZN3atb5Probe[1-9]|_ZN9atb_speed", name)}
    probes -= {name for name in probes if name.startswith("_ZN3atb5Probe6Tensor")}
    ours = exported(LIBRARY)
    assert len(probes) == 17 + 2 * 13 and probes <= ours and "tensortap_record" in ours
    allowed = r"tensortap_|_ZN3Adx\d+Adump|_ZN2op\d+Add(In|Out)putTensor|_Z19InitL2Phase|_Z19CommonOpExecutorRun"
    assert [name for name in ours - probes if not re.match(allowed, name)] == []


@pytest.fixture
def awkward():
    build("tests/c/awkward.c")
    return run


def test_bad_arguments_are_refused_with_a_reason_and_mark_the_dump(awkward):
    reasons = awkward("misuse").stdout.splitlines()
    expected = [
        "level",
        "it is NULL",
        "device type 2",
        "dtype code 9",
        "negative",
        "no memory",
        "role",
        "no open scope",
    ]
    assert [word in reason for word, reason in zip(expected, reasons)] == [True] * len(expected)
    assert not tensortap.load("dump").complete


def test_wants_follows_the_list_and_the_steps(awkward):
    assert awkward("wants").stdout.split() == ["0", "0", "1", "0", "1"]


def test_threads_lose_nothing_through_a_tiny_queue(awkward):
    awkward("threads")
    dump = tensortap.load("dump")
    assert dump.complete
    assert sorted(record["output.0"].numpy()[0] for record in dump) == list(range(8 * 300))


def test_a_forked_child_writes_nothing_into_its_parents_files(awkward):
    awkward("fork")
    dump = tensortap.load("dump")
    assert names(dump) == ["before.0.debug", "after.0.debug"] and dump.complete


@pytest.mark.parametrize(("host", "records"), [("at_exit", 2), ("daemonised", 1)])
def test_an_exit_handler_and_a_daemon_are_recorded_whole(awkward, host, records):
    assert awkward(host).stderr == ""
    dump = tensortap.load("dump")
    assert dump.complete and [record["output.0"].max for record in dump] == [0] * records


def test_closing_the_default_session_only_finishes_it(awkward):
    assert awkward("closes_default", TENSORTAP_CONFIG=config_file()).stdout == "finished\n"
    assert tensortap.load("dump").complete
