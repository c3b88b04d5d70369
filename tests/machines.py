"""What the C and C++ tests are built for and run on: this machine, or aarch64 under qemu-user.

`make test-aarch64` sets TENSORTAP_AARCH64 to the folder of its build. Python stays this machine's, and so does the
binary behind `tensortap.load` and `tensortap.compare`. The `cli` fixture runs the target's.
"""

import os
import shutil
from pathlib import Path

import tensortap

OWN_PROGRAM = "it needs the library in a program of this machine's, such as Python or sh"
# From a regular expression for the start of a test's name, to the reason.
NOT_UNDER_QEMU = {
    "test_python_uses_the_preloaded_copy": OWN_PROGRAM,
    "test_the_launcher_steps_a_pytorch_program": OWN_PROGRAM,
    "test_the_launcher_says_when_cann_never_called": OWN_PROGRAM,
    "test_the_debugger_preloaded_or_loaded_too_late": OWN_PROGRAM,
    "test_without_cann_the_dump_says_so": OWN_PROGRAM,
    "test_a_command_without_atb_leaves_nothing_and_is_told_why": OWN_PROGRAM,
    "test_what_cannot_work_is_refused_before_the_command_runs.*/absent": "qemu's posix_spawn hides a failed exec",
}


class Native:
    emulated = False
    cc, cxx, command = "cc", "c++", "tensortap"
    threads_at_start = 1

    @property
    def binary(self):
        return shutil.which("tensortap")

    @property
    def library(self):
        return next(Path(tensortap.__file__).parent.glob("libtensortap*.so"))

    def runnable(self, program):
        """A path beside `program` that runs it, whoever executes it."""
        return Path(program).absolute()

    def copy_binary(self, folder):
        """After this, `command` is found in `folder`."""
        self.runnable(shutil.copy(self.binary, folder))


class Aarch64(Native):
    emulated = True
    cc, cxx, command = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-g++", "tensortap.qemu"
    # One is qemu's own.
    threads_at_start = 2

    def __init__(self, build):
        self.build = Path(build)

    @property
    def binary(self):
        return self.build / "tensortap"

    @property
    def library(self):
        return self.build / "libtensortap.so"

    def runnable(self, program):
        link = Path(f"{program}.qemu").absolute()
        if not link.exists():
            link.symlink_to(self.build / self.command)
        return link


NATIVE = Native()
TARGET = Aarch64(os.environ["TENSORTAP_AARCH64"]) if "TENSORTAP_AARCH64" in os.environ else NATIVE
