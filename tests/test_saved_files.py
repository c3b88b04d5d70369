"""Config, mapping and rule files and logs as people save them: the clean file's result, or the cause."""

import json
import pprint
from pathlib import Path

import pytest
from tensortap._native import Session

SAMPLE = Path(__file__).parent / "data/format_1/step0"
NAME = "我的 文件"
CONFIG = '{\n  "dump_path": "转 储",\n  "level": "mix",\n  "step": [0, "2-3"]\n}\n'
TREE = {"actor_rollout_ref": {"model": {"path": "模型"}, "rollout": {"name": "v" * 60, "n": 1}}, "data": {"seed": 1}}

EACH_WAY = pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)


def saved(text, encoding="utf-8", newline="\n", name=NAME):
    Path(name).write_bytes(text.replace("\n", newline).encode(encoding))
    return name


@EACH_WAY
def test_config(encoding, newline):
    clean = Session.open(saved(CONFIG), {}).settings()
    assert Session.open(saved(CONFIG, encoding, newline), {}).settings() == clean and clean["level"] == "mix"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"mix",', '"mix", // all', ['line 3 column 19, in `"level": "mix", // all`', "no comments"]),
        ('"2-3"]', '"2-3"],', ["trailing comma at line 5"]),
        ('"mix"', "“mix”", ["line 3", "plain double quotes"]),
        ('"mix",', '"mix"\uff0c', ["line 3", "\uff0c"]),
        (' "mix"', '\xa0"mix"', ["line 3", "\\u{a0}"]),
        ("转 储", "D:\\dump", ["line 2", "for a backslash"]),
        ('"level"', '"step": [], "level"', ['"step" stands twice', "line 4"]),
        ('"level"', '"tensor": {"list": [], "list": []}, "level"', ['"list" stands twice', "line 3"]),
        (CONFIG, "\n", ["it is empty"]),
    ],
)
def test_config_that_is_not_json(old, new, said):
    with pytest.raises(ValueError, match=NAME) as refusal:
        Session.open(saved(CONFIG.replace(old, new)), {})
    assert all(part in str(refusal.value) for part in said), refusal.value


def test_a_wrong_value_with_a_nul_is_named():
    with pytest.raises(ValueError, match=r"level.*mix\\0"):
        Session.open(saved(CONFIG.replace("mix", "mix\\u0000")), {})


@pytest.mark.parametrize(("encoding", "line"), [("gbk", 2), ("utf-16-le", 1)])
def test_another_encoding_is_named_with_its_line(cli, encoding, line):
    saved(CONFIG, encoding)
    for command in [
        ["dump", "--config", NAME, "--", "true"],
        ["compare", SAMPLE, SAMPLE, "-cm", NAME],
        ["config_check", "-vv", NAME, "log"],
    ]:
        assert f"line {line} is not UTF-8 text. Save the file as UTF-8" in cli(*command, status=2).stderr


@EACH_WAY
def test_rules_and_a_log(cli, encoding, newline):
    rules = saved("# 规则\nactor_rollout_ref:\n  model: {path: 模型,}  # 注释\n\ndata/seed: 2\n", encoding, newline)
    log = saved(pprint.pformat(TREE), encoding, newline, "训练 日志")
    checks = cli("config_check", "-vv", rules, log, "--json", status=1).answer["rules"]
    assert [check["outcome"] for check in checks] == ["passed", "failed"]


def test_a_rule_that_stands_twice(cli):
    log = saved(pprint.pformat(TREE), name="log")
    assert "line 2" in cli("config_check", "-vv", saved("data/seed: 2\ndata/seed: 1\n"), log, status=2).stderr
    cli("config_check", "-vv", saved("data/seed: 2\ndata: {seed: 1}\n"), log, status=1)


@pytest.mark.parametrize("line", ["\tfails: linear", "  fails:\xa0linear", "  fails\uff1alinear"])
def test_a_mapping_quotes_the_line_that_is_wrong(cli, line):
    said = cli("compare", SAMPLE, SAMPLE, "-lm", saved(f"TopLayer:\n{line}\n"), status=2).stderr
    assert "line 2" in said and "in `fails" in said


def test_a_log_pasted_from_a_browser(cli):
    cli("config_check", "-vc", saved(pprint.pformat(TREE).replace(" ", "\xa0")), saved(repr(TREE), name="b"), status=0)
    steps = "".join(f" iteration  {step}/ 9 | lm loss: 1.{step}E+00 |\n" for step in range(1, 4))
    cli("curves", saved(steps.replace(" ", "\xa0")), saved(steps, name="b"), status=0)


def test_texts_in_gbk_still_differ(cli):
    text = json.dumps(TREE, ensure_ascii=False)
    logs = [saved(text.replace("模型", word), "gbk", name=word) for word in ("测试", "数据")]
    assert len(cli("config_check", "-vc", *logs, "--json", status=1).answer["differences"]) == 1
