import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Two test processes share the cores, and an OpenMP pool does not survive a fork.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
sys.path.insert(0, str(ROOT / "tests"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
