"""A backend can be registered only once in a process, and would change what other tests see."""

import subprocess
import sys
from pathlib import Path

import tensortap


def test_nothing_waits_for_the_device_and_a_hung_one_lets_the_program_exit():
    program = Path(__file__).with_name("on_late_device.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "10 cases\n"), done.stderr
    assert any("device_timeout_s" in gap for gap in tensortap.load("hung").gaps)
