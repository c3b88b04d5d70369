"""`config_check` and `curves` on a usual log beside msprobe, and on logs of 2 GB beside reading them."""

from __future__ import annotations

import pprint
from pathlib import Path

from commands import command_cost
from measuring import row, table

PREFIX = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
LARGE_BYTES = 2 * 10**9


def _config() -> str:
    """As many keys as verl 0.9 has."""
    group = {f"setting_{index}": [True, 1e-6, None, "token-mean", [0.9, 0.999]][index % 5] for index in range(19)}
    section = {f"role_{role}": {f"group_{index}": group for index in range(4)} for role in range(4)}
    tree = {"actor_rollout_ref": section, "critic": section, "trainer": section}
    return "".join(f"{PREFIX}{line}\n" for line in pprint.pformat(tree).splitlines())


def _steps(count: int) -> str:
    fields = " - ".join(f"actor/metric_{index}:0.123456789" for index in range(60))
    return "".join(f"{PREFIX}step:{step} - {fields}\n" for step in range(count))


def measure(scratch: Path) -> None:
    table("Logs", "Job", "tensortap", "Beside")
    config = _config()
    (scratch / "usual.log").write_text(config + _steps(200))
    arguments = ["config_check", "-vc", "usual.log", "usual.log", "-o", "output"]
    ours, peer = (command_cost([tool, *arguments], scratch) for tool in ("tensortap", "msprobe"))
    row("`config_check -vc` on two usual logs", ours, f"msprobe: {peer}")

    for steps in (1000, 10_000):
        (scratch / "steps.log").write_text(config + _steps(steps))
        command = ["tensortap", "curves", "steps.log", "steps.log", "-o", "output"]
        row(f"`curves` on {steps:,} steps of 60 metrics", command_cost(command, scratch), "")

    for name, filler in {"metric lines": _steps(500), "one line": "x" * 10**6, "configs": config}.items():
        with (scratch / "large.log").open("w") as file:
            file.write(config)
            file.writelines(filler for _ in range(LARGE_BYTES // len(filler)))
        ours = command_cost(["tensortap", "config_check", "-vv", "large.log", "-o", "output"], scratch)
        row(f"`config_check -vv` on 2 GB of {name}", ours, f"wc -l: {command_cost(['wc', '-l', 'large.log'], scratch)}")
