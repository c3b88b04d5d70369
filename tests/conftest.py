import fcntl
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# As a shared library, AddressSanitizer would refuse to come after a preloaded one.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-static-libasan"]
# Two test processes share the cores, and an OpenMP pool does not survive a fork.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
sys.path.insert(0, str(ROOT / "tests"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Builds a program on the stand-in for libatb, once for all test processes, and returns its path."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def build(program="decoder", abi=1, sanitized=False):
        out = shared / f"atb-abi{abi}{'-sanitized' * sanitized}"
        variables = [f"OUT={out}", f"ABI={abi}", f"EXTRA={' '.join(SANITIZERS * sanitized)}"]
        with out.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run(["make", "-sC", ROOT / "tests/atb/standin", *variables, out / program], check=True)
        return out / program

    return build


@pytest.fixture
def cli():
    """Runs the real binary. With --json, the parsed answer is on the result too."""

    def run(*arguments, status=None, **options):
        done = subprocess.run(
            ["tensortap", *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
        )
        assert "panicked" not in done.stderr, done.stderr
        assert status in (None, done.returncode), done.stdout + done.stderr
        if "--json" in arguments:
            done.answer = json.loads(done.stdout)
        return done

    return run


@pytest.fixture
def python():
    """Runs a program in a process of its own."""

    def run(source, *arguments, status=0, **options):
        Path("program.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "program.py", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
