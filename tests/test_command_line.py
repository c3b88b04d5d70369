"""Help, completions, and what a new user's mistakes are answered with."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy
import pytest
from models import features, mlp, record


def helps(cli, *command):
    """The help of this command and of every command below it."""
    text = cli(*command, "--help", status=0).stdout
    yield command, text
    listed = re.search(r"^Commands:\n(.*?)\n\n", text, re.S | re.M)
    for name in re.findall(r"^  (\w+)", listed[1], re.M) if listed else ():
        if name != "help":
            yield from helps(cli, *command, name)


def is_a_usage_error(done):
    return "try '--help'" in done.stderr


def test_every_command_has_examples_and_they_parse(cli):
    # With nothing else on PATH, the programs in the examples cannot start.
    Path("bin").mkdir()
    Path("bin/tensortap").symlink_to(shutil.which("tensortap"))
    assert is_a_usage_error(cli("curves", "only.log"))
    all_helps = dict(helps(cli))
    assert {(), ("compare",), ("llm",), ("llm", "dump"), ("completions",)} <= set(all_helps)
    for command, text in all_helps.items():
        examples = [shlex.split(line.split(" > ")[0]) for line in re.findall(r"^  tensortap (.*)", text, re.M)]
        assert examples, command
        for words in examples:
            assert tuple(words[: len(command)]) == command
            assert not is_a_usage_error(cli(*words, env={"PATH": str(Path("bin").resolve())})), words


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("tensortap co", "compare config_check completions"), ("tensortap llm dump --ex", "--exec --execute-range")],
)
def test_bash_completes_commands_and_flags(typed, offered):
    script = f"""
        source <(tensortap completions bash)
        COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _tensortap tensortap "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == offered.split()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_leave_out_the_commands_that_only_python_calls(cli, shell):
    script = cli("completions", shell, status=0).stdout
    assert "overflow_check" in script and "key_data" not in script


@pytest.fixture
def dumps():
    for name in ("target", "golden"):
        record(mlp(), f"dump/{name}", features())
    Path("file").write_text("text")
    Path("empty").mkdir()


MISTAKES = [
    ("compare dump/target dump/goldne", 2, "Did you mean dump/golden?"),
    ("show dunp/golden/step0", 2, "Did you mean dump/golden/step0?"),
    ("show dunp/absent", 2, "Check the path, which starts from /"),
    ("compare dump/target dump/golden -o file/report", 2, "file is a file. Give a folder"),
    ("advisor -i dump/target -o file/advisor.log", 2, "file is a file. Give a folder"),
    ("curves dump/target dump/golden", 2, "Give the path of a file"),
    ("compare dump dump/golden", 3, "such as dump/golden or dump/target"),
    ("compare dump/target dump/golden --noise empty", 0, "empty is no dump"),
    ("advisor -i dump", 3, "such as dump/golden or dump/target"),
    ("show dump", 3, "such as dump/golden or dump/target"),
    ("export empty -o out", 3, "Give the folder that holds step0"),
    ("advisor dump/target", 2, "tensortap advisor -i dump"),
    ("dump python train.py", 2, "-- python train.py"),
    ("compare dump/target dump/golden empty", 2, "matched several folders"),
    ("llm compare -gp dump/golden dump/target -mp dump/target", 2, "matched several folders"),
    ("llm compare -gp dump/golden -mp dump/target", 2, "use tensortap compare"),
    ("dump -- train.py", 2, "Try python train.py"),
    ("dump -- 'python absent.py'", 2, "separate words"),
    ("config_check -c a b", 2, "tensortap compare A B"),
    ("compare file file", 2, "For logs, use curves"),
    ("llm dump --exec 'DEVICE=1 bash run.sh'", 2, "begin the command with env"),
    ("graph_visualize -tp dump/target", 2, "graph_visualize is not supported: open the report.html"),
    ("llm opcheck", 2, "opcheck is not supported"),
]


def test_a_mistake_is_answered_with_what_to_do(cli, dumps):
    for line, status, next_step in MISTAKES:
        assert next_step in cli(*shlex.split(line), status=status).stderr, line
    assert "Did you mean" in cli("show", "dump/goldne", "--json", status=2).answer["error"]
    assert "matched several" not in cli("advisor", "dump/target").stderr


def test_an_earlier_run_does_not_pass_for_one_that_failed_to_start(cli):
    for path in ("target", "golden"):
        record(mlp(), path, features())
    cli("dump", "-o", "target", "--", "false", status=1)
    for target in ("target", "target/step0"):
        assert "holds only an earlier run" in cli("compare", target, "golden", status=2).stderr
    record(mlp(), "target", features())
    cli("compare", "target", "golden", status=0)


def test_closed_pipes_change_no_exit_status(dumps):
    reader, writer = os.pipe()
    os.close(reader)
    lines = {"show dump/target": 0, "completions bash": 0, "show absent": 2, "show": 2, "llm dump --exec true": 3}
    for line, status in lines.items():
        assert subprocess.run(["tensortap", *line.split()], stdout=writer, stderr=writer).returncode == status, line
    os.close(writer)


def test_no_flag_is_ignored_for_collector_roots(cli):
    record(mlp(), "root/actor_update", features())
    cli("compare", "root", "root", status=0)
    assert "absent.yaml" in cli("compare", "root", "root", "--layout_mapping", "absent.yaml", status=2).stderr
    assert "no ATB dump" in cli("compare", "root", "root", "-m", "atb", status=2).stderr


def test_no_flag_is_ignored_for_two_files(cli):
    golden = numpy.linspace(1, 2, 4096, dtype="float32")
    numpy.save("golden", golden)
    numpy.save("noisy", golden + numpy.random.default_rng(0).normal(0, 0.01, 4096).astype("float32"))
    pair = ["llm", "compare", "-gp", "golden.npy", "-mp", "noisy.npy"]
    cli(*pair, status=1)
    cli(*pair, "--noise", "noisy.npy", status=0)
    assert "for folders" in cli(*pair, "-st", status=2).stderr
