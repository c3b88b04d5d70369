import csv
import gzip
import json
import os
import pprint
import random
import re
import resource
from pathlib import Path

import pytest

OWN = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
BAR = "Loading shards:  50%|#####     | 1/2 [00:01<00:01,  1.20s/it]"
FOREIGN = ["(WorkerDict pid=77, ip=192.0.2.9)            'lr': 5,", "(raylet) spilled {3} objects", "(pid=9) }"]
STDERR = [
    "/srv/loader.py:41: UserWarning: option 'x': {deprecated}, use ['y']",
    "  warnings.warn(",
    "2026-01-05 08:00:01,033 INFO ready",
    "[validate_config] All checks passed",
    "\r" + BAR,
    "",
]
TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|: |, ?| +|[^][{}, ]+|.""")


def config(**changes):
    tree = {
        "actor_rollout_ref": {
            "actor": {"optim": {"betas": [0.9, 0.999], "lr": 1e-06}, "shuffle": False, "strategy": "fsdp"},
            "model": {"override_config": {}, "path": "/models/a", "use_remove_padding": True},
            "rollout": {"n": 1, "profiler": {"enable": False}, "top_k": -1},
        },
        "data": {"seed": None, "shuffle": False},
        "trainer": {"balance_batch": False, "experiment_name": "a", "ray_wait": 300, "save_freq": -1},
    }
    for path, value in changes.items():
        *parents, key = path.replace("arr", "actor_rollout_ref").split("__")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
    return tree


def printed(tree, prefix=OWN):
    return "".join(f"{prefix}{line}\n" for line in pprint.pformat(tree).split("\n"))


def log(text, name="run.log", encoding="utf-8"):
    Path(name).write_bytes((text if isinstance(text, str) else printed(text)).encode(encoding))
    return name


def rows(path):
    return list(csv.reader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture
def read(cli):
    """The config of a log, or the message that refuses it."""

    def run(text, **options):
        done = cli("config_check", "-vv", log(text, **options), "-o", "out")
        return done.stderr if done.returncode == 2 else json.loads(Path("out/tgt_config.json").read_bytes())

    return run


def random_value(rng, depth):
    kind = rng.randrange(10 if depth else 7)
    if kind < 4:
        return rng.choice([None, True, False, -1, 4096, 1e-06, 0.95, 1e22, "", "fsdp", "/模型/a b", [], {}])
    if kind < 6:
        words = ["it's", '"x"', "{a: [1,", "}", "\\d", "line\n", "数据", "step:", "🙂", "\x01", "'k': 1,"]
        return " ".join(rng.choices(words, k=rng.randrange(1, 25)))
    if kind == 6:
        return [rng.randrange(10**6) for _ in range(rng.randrange(14))]
    if kind == 7:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return random_dict(rng, depth - 1)


def random_dict(rng, depth):
    keys = ["".join(rng.choices("abcxyz_名", k=rng.randrange(1, 7))) for _ in range(rng.randrange(2, 6))]
    return {key: random_value(rng, depth) for key in keys}


def random_config(rng):
    return {**random_dict(rng, 2), "actor_rollout_ref": {"actor": random_dict(rng, 3), "model": random_dict(rng, 2)}}


def mangled(rng, lines):
    """What Ray, other processes and a log collector do to a print. Nothing of it is lost."""
    own = rng.choice([OWN, "(main_task pid=4242, ip=192.0.2.1) ", "[36m(TaskRunnerV1 pid=4242)[0m ", ""])
    stamp = rng.choice(["", "", "2026-01-05T08:00:{}Z ", "[default0]:"])
    cuts, noise, newline = rng.choice([0, 0.05, 0.5]), rng.choice([0, 0.1, 0.4]), rng.choice(["\n", "\r\n"])
    out = []
    for line in lines:
        fragments = [""]
        for token in TOKEN.findall(line):
            fragments += [""] * (rng.random() < cuts and fragments[-1] != "")
            fragments[-1] += token
        for fragment in fragments:
            glued = ""
            if rng.random() < noise:
                endings = [*FOREIGN, "\r" + BAR, " [repeated 3x across cluster]"]
                glued = rng.choice(endings + [BAR, STDERR[2]] * fragment.endswith(","))
            out.append(own + fragment + glued)
            if rng.random() < noise:
                out.append(rng.choice([*FOREIGN, BAR, *(own + text for text in STDERR)]))
    return "".join(stamp.format(rng.randrange(10**4)) + line + newline for line in out)


def paths(tree, parent=()):
    for key, value in tree.items() if isinstance(tree, dict) else ():
        yield (*parent, key)
        yield from paths(value, (*parent, key))


SEEDS = range(int(os.environ.get("LOG_SEEDS", "100")))


def test_mangled_prints_give_the_exact_config(read):
    for seed in SEEDS:
        rng = random.Random(seed)
        tree = random_config(rng)
        found = read(mangled(rng, pprint.pformat(tree).split("\n")))
        assert json.dumps(found, sort_keys=True) == json.dumps(tree, sort_keys=True), (seed, found)


def test_lost_lines_never_give_a_wrongly_nested_config(read):
    refused = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        tree = random_config(rng)
        lines = pprint.pformat(tree).split("\n")
        lost = [lines.pop(rng.randrange(len(lines))) for _ in range(min(len(lines), rng.choice([1, 1, 2, 3])))]
        found = read(mangled(rng, lines))
        if isinstance(found, str):
            refused += 1
            assert re.search(r"at line \d+", found) or "'actor_rollout_ref'" not in "".join(lines), (seed, found)
        else:
            assert set(paths(found)) <= set(paths(tree)), (seed, lost)
    assert refused > len(SEEDS) / 3


WANDB = "config: " + repr({**dict(reversed(config().items())), "_wandb": {}}) + "\n"
FORMS = {
    "wandb": WANDB,
    "wandb after another run": printed(config(data__seed=1)) + WANDB,
    "one line": f"(TaskRunner pid=1) {config()}\n",
    "json": json.dumps(dict(reversed(config().items())), indent=4),
    "unsorted": pprint.pformat({k: dict(reversed(v.items())) for k, v in reversed(config().items())}, sort_dicts=False),
    "inside another config": pprint.pformat({"verl": config()}),
    "logged with a header": "[2026-01-05 08:00:01][INFO] config: " + pprint.pformat(config()),
    "indentation lost": re.sub(" +", " ", printed(config())),
    "first bracket lost": printed(config(), "(TaskRunner pid=1) ")[1:],
    "after a progress bar": printed(config(), "").replace("\n", "\n\r" + BAR),
    "cut and trimmed": re.sub(r"(  +)('shuffle':) ", rf"\n{OWN}\2\n{OWN}", printed(config())),
    "stray values": printed(config()).replace(",\n", f",\n{OWN}{{'ready': True}}\n{OWN}42\n"),
    "last of two": printed(config(data__seed=1)) + printed(config()),
    "after a broken one": printed(config())[:300] + "\n" + printed(config(), "(TaskRunner pid=5) "),
    "decoys": printed(config())
    + f"{OWN}{{'actor_rollout_ref': <RayWorkerGroup object at 0x7f>}}\nKeyError: 'actor_rollout_ref'\n"
    + "overrides: {'actor_rollout_ref': {'actor': {'lr': 1}}}\nroles ['actor_rollout_ref', 'critic']\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_form_of_log(read, form):
    assert read(FORMS[form], name="运行 1.out") == config()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_log_saved_on_windows(read, encoding):
    assert read(printed(config()).replace("\n", "\r\n"), encoding=encoding) == config()


def test_objects_keep_their_text(read):
    found = read(printed(config()).replace("'fsdp'", "<Strategy.FSDP: 1>").replace("'/models/a'", "PosixPath('/a')"))
    assert found == config(arr__actor__strategy="<Strategy.FSDP: 1>", arr__model__path="PosixPath('/a')")


def test_refusals_say_where(read):
    whole = printed(config())
    lines = whole.splitlines(keepends=True)
    cut = read(whole + "".join(lines[:2]))
    assert f"config, at line {len(lines) + 1}, is incomplete: it stops at line {len(lines) + 2}, in actor_" in cut
    assert "before line 3 (`'model'" in read("".join(lines[:2] + lines[3:]))
    assert "before line 2 (`'shuffle': Fa`)" in read(whole.replace("False,", "Fa", 1))
    assert "out of order" in read("".join([*lines[:4], lines[4].replace("path", "a"), *lines[5:]]))
    assert "repeats a key" in read("".join(lines[:2] + lines[1:]))
    assert "more than 64 deep" in read("{'actor_rollout_ref': {'a': " + "[" * 100_000)
    assert "holds no verl config" in read("step:1 - train/loss:1.9\n")
    assert not Path("out").exists()


def test_unreadable_logs(cli):
    Path("run.gz").write_bytes(gzip.compress(printed(config()).encode()))
    assert "zcat" in cli("config_check", "-vv", "run.gz", status=2).stderr
    assert "missing.log" in cli("config_check", "-vv", "missing.log", "--json", status=2).answer["error"]


def test_log_from_a_pipe(cli):
    cli("config_check", "-vv", "/dev/stdin", input=printed(config()), status=0)


def test_config_across_the_readers_blocks(read):
    tree = config(_first=1)
    for shift in range(0, len(printed(tree)), 90):
        assert read("x" * (2**19 - shift) + "\n" + printed(tree)) == tree


def test_one_enormous_line_takes_no_memory(cli):
    first, rest = printed(config()).split("\n", 1)
    with Path("run.log").open("w") as file:
        file.seek(100 << 20)
        file.write(first + "\n")
        file.seek(200 << 20)
        file.write("\n" + rest)
    limit = lambda: resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))  # noqa: E731
    cli("config_check", "-vv", "run.log", status=0, preexec_fn=limit)
    assert json.loads(Path("verl_param_verify_result/tgt_config.json").read_bytes()) == config()


def test_compare_writes_msprobes_files(cli):
    odd = ["it's", 'a "b"\n', 1e16, 1.5e-05, 0.0001, {"k": None}]
    npu = config(arr__rollout__n=1.0, arr__rollout__profiler__enable=True, trainer__ray_wait=1, data__odd=odd)
    npu["=cmd()"] = "=1+1"
    cli("config_check", "-vc", log(npu, "npu"), log(config(data__seed=7), "bench"), status=1)
    folder = Path("verl_param_compare_result")
    assert json.loads((folder / "NPU_config.json").read_bytes()) == npu
    assert json.loads((folder / "bench_config.json").read_bytes()) == config(data__seed=7)
    assert all(path.stat().st_mode & 0o007 == 0 for path in folder.iterdir())
    table = folder / "hyper_params_compare.csv"
    assert table.read_bytes().startswith("\ufeff超参名称,NPU生效值,bench生效值,是否一致\n".encode())
    cells = {key: rest for key, *rest in rows(table)[1:]}
    assert list(cells) == sorted(cells)
    assert not [key for key in cells if "profiler" in key or "ray_" in key]
    assert cells["actor_rollout_ref/rollout/n"] == ["1.0", "1", "是"]
    assert cells["actor_rollout_ref/rollout/top_k"] == ["-1", "-1", "是"]
    assert cells["actor_rollout_ref/actor/optim/lr"] == ["1e-06", "1e-06", "是"]
    assert cells["actor_rollout_ref/model/override_config"] == ["{}", "{}", "是"]
    assert cells["data/seed"] == ["None", "7", "否"]
    assert cells["data/odd"] == [repr(odd), "NA", "否"]
    assert cells["'=cmd()"] == ["'=1+1'", "NA", "否"]


def test_numerics_come_first_and_paths_last(cli):
    npu = config(arr__model__path="/b", trainer__experiment_name="\x1b[2J", trainer__save_freq=5, data__seed=3)
    logs = log(npu, "npu"), log(config(), "bench")
    order = ["data/seed", "trainer/save_freq", "actor_rollout_ref/model/path", "trainer/experiment_name"]
    text = cli("config_check", "-vc", *logs, status=1).stdout
    assert re.findall(r"^  (\S+):", text, re.M) == order
    assert "\x1b" not in text
    differences = cli("config_check", "-vc", *logs, "--json").answer["differences"]
    assert differences[0] == {"key": "data/seed", "npu": 3, "bench": None, "bearing": "numerics"}
    assert cli("config_check", "-vc", "npu", "npu", "--json", status=0).answer["verdict"] == "same"


def outcomes(done):
    return {rule["key"].split("/")[-1]: (rule["outcome"], rule["reason"]) for rule in done.answer["rules"]}


def test_built_in_rules_that_do_not_apply(cli):
    found = outcomes(cli("config_check", "-vv", log(config()), "--json", status=0))
    assert found["load_weight"] == ("not_applicable", "it is for megatron, and this run uses fsdp")
    assert found["enable"][0] == found["VLLM_ASCEND_ENABLE_NZ"][0] == "not_applicable"
    table = rows("verl_param_verify_result/hyper_params_verify.csv")
    assert table[:2] == [
        ["关键参数名称", "bench生效值", "target生效值", "是否一致"],
        ["VLLM_ASCEND_ENABLE_NZ", "0", "NA", "不适用"],
    ]
    assert ["data/shuffle", "False", "False", "是"] in table


def test_built_in_rules_that_fail_say_why(cli):
    tree = config(
        arr__actor__strategy="megatron",
        arr__actor__load_weight=False,
        arr__actor__megatron__override_transformer_config__calculate_per_token_loss=True,
        ray_kwargs__ray_init__runtime_env__env_vars__VLLM_ASCEND_ENABLE_NZ="1",
    )
    text = cli("config_check", "-vv", log(tree), status=1).stdout
    assert "3 failed" in text
    assert "load_weight is False, should be True\n    Megatron otherwise starts from random weights" in text
    tree["ray_kwargs"]["ray_init"]["runtime_env"]["env_vars"]["VLLM_ASCEND_ENABLE_NZ"] = "0"
    assert "2 failed" in cli("config_check", "-vv", log(tree), status=1).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_as_people_save_them(cli, encoding):
    rules = """# 规则
actor_rollout_ref:
  actor:
    optim: {lr: 1e-6, betas: [0.9, 0.999]}
  rollout:
    n: 1   # 采样
data/seed: None
data.shuffle: False
trainer:
  balance_batch: no
"""
    log(rules.replace("\n", "\r\n"), "我的 rules.yml", encoding)
    done = cli("config_check", "-vv", "我的 rules.yml", log(config()), "--json", status=0)
    assert [rule["outcome"] for rule in done.answer["rules"]] == ["passed"] * 6


def test_a_misspelt_rule_fails_and_no_applicable_rule_is_undetermined(cli):
    done = cli("config_check", "-vv", log("data/shufle: false", "rules"), log(config()), "--json", status=1)
    assert outcomes(done) == {"shufle": ("failed", "the config has no such key; is it data/shuffle?")}
    cli("config_check", "-vv", log("actor_rollout_ref/actor/megatron/seed: 1", "rules"), "run.log", status=3)


@pytest.mark.parametrize("rules", ["", "# nothing\n", "- a\n", "a: [1\n", "a: 1\na: 2\n", printed(config())])
def test_bad_rules(cli, rules):
    assert "rules are YAML" in cli("config_check", "-vv", log(rules, "rules"), log(config()), status=2).stderr
