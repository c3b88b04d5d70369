"""The README's examples, as they are written there."""

import re
import subprocess
from pathlib import Path

from conftest import ROOT


def first_block(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]


def test_the_first_example_prints_what_is_shown():
    Path("examples").symlink_to(ROOT / "examples")
    done = subprocess.run(["sh", "-e"], input=first_block("sh"), capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    # The numbers in the reason depend on the CPU's kernels.
    shown = first_block("text").partition("  why")[0]
    assert "F.gelu" in shown and re.search(".*".join(map(re.escape, shown.split("..."))), done.stdout), done.stdout


def test_the_python_example_prints_what_its_comment_says(python):
    source = first_block("python")
    assert python(source).stdout == source.rpartition("# ")[2]
