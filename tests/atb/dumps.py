"""Running the stand-in for libatb under the probe, and reading what it leaves."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import tensortap
from machines import TARGET

LIBRARY = TARGET.library
MSPROBES_PROBE = Path(os.environ.get("MSPROBE_LIBRARIES", ""), "libatb_probe_abi1.so")
needs_msprobe = pytest.mark.skipif(
    not os.environ.get("MSPROBE_LIBRARIES"), reason="`make test` sets MSPROBE_LIBRARIES to msprobe's lib folder"
)


def until_shown(token, text):
    """A shell command that waits for the writer, which ends a token once it has been idle for a moment."""
    return f'until tensortap show out/*/tensors/*/{token} 2>&1 | grep -q "{text}"; do sleep 0.1; done'


UNTIL_WHOLE = shlex.quote("run:" + until_shown(0, ", complete;"))


class Run:
    """A finished process with its dump. `process` is the folder of its tokens."""

    def __init__(self, done, root, tensors="tensors"):
        self.done, self.root = done, root
        self.processes = sorted(root.glob(f"{tensors}/*"))
        self.copies = sum(map(int, re.findall(r"copies: (\d+)", done.stderr)))
        self.passes = re.findall(r"^(?:prefill|decode): .*", done.stdout, re.MULTILINE)

    @property
    def process(self):
        (only,) = self.processes
        return only

    @property
    def tokens(self):
        return sorted(int(folder.name) for folder in self.process.iterdir())

    def token(self, number):
        return tensortap.load(self.process / str(number))

    def operations(self, token=0):
        return operations(self.token(token))


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def path_of(record):
    return record.name.partition("#")[0]


def operations(dump):
    """ATB's path of each record, which must be the only one with it."""
    found = {path_of(record): record for record in dump}
    assert len(found) == len(dump.records)
    return found


def tensors(record):
    return {value.name: value for value in record.values if value.role != "attribute"}


def launch(cli, program, arguments, *flags, status=0, **options):
    """The stand-in with two layers, under `llm dump`."""
    before = set(Path("out").glob("*"))
    command = f"{shlex.quote(str(program))} --layers 2 {arguments}"
    done = cli("llm", "dump", "--exec", command, "-o", "out", *flags, status=status, **options)
    (root,) = set(Path("out").glob("*")) - before
    return Run(done, root)


def preloaded(program, arguments, library=LIBRARY, **variables):
    environment = {**os.environ, "LD_PRELOAD": str(library), **variables}
    command = [program, "--layers", "2", *shlex.split(arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=True)


def write_config(path="atb.json", **keys):
    Path(path).write_text(json.dumps(keys))
    # msprobe refuses a config that others may write.
    Path(path).chmod(0o640)
    return path


def with_msprobes_config(program, arguments, library=LIBRARY, output="out", attempts=3):
    Path(output).mkdir(0o750)
    try:
        done = preloaded(program, arguments, library, ATB_DUMP_CONFIG="atb.json", ATB_OUTPUT_DIR=output)
    except subprocess.CalledProcessError:
        # msprobe's probe aborts now and then. Ours gets no second try.
        if library == LIBRARY or attempts == 1:
            raise
        shutil.rmtree(output)
        return with_msprobes_config(program, arguments, library, output, attempts - 1)
    return Run(done, Path(output, "atb_dump_data"), "data")
