"""The advisor on real training runs. faults.py holds what they run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import faults
import pytest


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    done = subprocess.run([sys.executable, faults.__file__], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def advise(cli, dumps):
    return lambda path, status=1: cli("advisor", "-i", dumps / path, "--json", status=status).answer


def place(finding):
    return tuple(finding[key] for key in ("rank", "step", "module", "phase"))


def copied(dumps, path):
    return Path(shutil.copytree(dumps / path, "copy")).absolute()


@pytest.mark.parametrize("level", faults.LEVELS)
@pytest.mark.parametrize("name", faults.CASES)
def test_it_names_the_origin_and_nothing_else(advise, name, level):
    origin = faults.CASES[name].origin
    answer = advise(f"{name}/{level}", status=1 if origin else 0)
    assert [place(finding) for finding in answer["findings"]] == ([origin] if origin else [])


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("nan_in_the_batch", "data", "came in with the batch"),
        ("weight_turns_nan_between_steps", "weight", "blocks.1.up.weight holds 1 NaN when it is read. It was sound in"),
        ("nan_in_a_shard", "weight", "blocks.1.up.weight"),
        ("lasting_damage", "computation", "holds negative numbers"),
        ("where_hides_it_in_forward", "computation", "Aten.sqrt made"),
        ("residual_sum_overflows", "computation", "overflows float16"),
        ("gradient_spike", "computation", "times the most that it holds"),
        ("spike_in_the_first_step", "computation", "no recorded operator wrote to it since"),
        ("scaler_skips_every_step", "computation", "skipped each of the last 4 steps"),
        ("sum_overflows", "computation", "their sum overflows"),
        ("same_inputs_other_result", "hardware", "For the same inputs"),
        ("weight_leaves_its_replicas", "weight", "blocks.2.up.weight differs from its replicas"),
        ("replicas_disagree", "hardware", "holds other data than rank 3 and 2 more"),
        ("grows_in_all_to_all", "hardware", "more than all that was sent can give"),
        ("changed_in_transit", "hardware", "other data than rank 0 sent"),
    ],
)
def test_it_says_why(advise, name, cause, words):
    finding = advise(f"{name}/mix")["findings"][0]
    assert finding["cause"] == cause and words in finding["reason"]


def test_a_finding_has_its_operator_line_host_and_values(advise):
    (finding,) = advise("through_two_groups/mix")["findings"]
    assert finding["confidence"] == 1 and finding["missing"] == [] and finding["host"]
    assert finding["operator"] == "Aten.log" and "faults.py:" in finding["source"] and "model.first(" in finding["code"]
    assert "NaN" not in finding["inputs"][0] and "NaN" in finding["outputs"][0]


def test_the_story_goes_through_each_group(advise):
    story = advise("through_two_groups/L0")["findings"][0]["story"]
    hops = [(event["rank"], event["name"].split(".")[1], event["to"]) for event in story if event["to"]]
    assert hops == [(3, "all_reduce", [2]), (3, "all_gather", [1]), (2, "all_gather", [0])]
    assert any("reaches the gradients" in event["what"] for event in story)


def test_the_story_has_the_headroom_and_the_first_inf_and_nan(advise):
    story = advise("creeping_overflow/L0")["findings"][0]["story"]
    headroom = [float(event["what"].split()[1][:-2]) for event in story if event["turn"] == "headroom"]
    assert headroom == pytest.approx([65504 / 2e4, 65504 / 4e4, 65504 / 6e4], rel=0.01)
    assert "the first Inf" in story[3]["what"] and story[3]["step"] == 3
    assert [event["name"] for event in story if event["turn"] == "first_nan"] == ["Module.head.Linear.forward.0"]


def test_what_is_harmless_is_dismissed_with_its_reason(advise):
    reasons = " ".join(one["reason"] for one in advise("harmless_masks_and_buffers/mix", status=0)["dismissed"])
    assert "mask" in reasons and "reaching no loss" in reasons
    dismissed = advise("scaler_finds_its_scale/L0", status=0)["dismissed"]
    assert dismissed[0]["step"] == 0 and "the loss scaler skipped" in dismissed[0]["reason"]


def test_one_skipped_step_is_not_every_step(advise):
    assert advise("scaler_finds_its_scale/L0/step0", status=0)["dismissed"]


@pytest.mark.parametrize("level", faults.LEVELS)
def test_a_healthy_runs_first_skipped_steps_alone_are_undetermined(advise, dumps, level):
    dump = copied(dumps, f"scaler_needs_many_steps/{level}")
    for folder in dump.glob("step[3-9]"):
        shutil.rmtree(folder)
    assert "Record later steps too" in advise(dump, status=3)["missing"][0]


def test_damage_that_only_the_totals_show_is_not_put_down_to_one_rank(advise):
    (finding,) = advise("shrinks_in_all_to_all/L0")["findings"]
    assert finding["confidence"] == 0.5 and "any of its ranks" in finding["missing"][0]


def test_a_later_step_alone_blames_the_weights(advise):
    (finding,) = advise("lasting_damage/L0/step3")["findings"]
    assert finding["cause"] == "weight" and "before the dump" in finding["reason"] and finding["confidence"] < 1


@pytest.mark.parametrize("level", faults.LEVELS)
def test_a_missing_innocent_rank_lowers_the_confidence(advise, dumps, level):
    dump = copied(dumps, f"through_ddp/{level}")
    shutil.rmtree(dump / "step1/rank3")
    (finding,) = advise(dump)["findings"]
    assert place(finding) == (2, 1, "blocks.0.act", "backward")
    assert finding["confidence"] == 0.8 and finding["missing"] == ["the dump lacks rank 3"]


@pytest.mark.parametrize(("name", "rank"), [("through_ddp", 2), ("through_batched_messages", 2)])
def test_receivers_are_not_blamed_for_a_missing_guilty_rank(advise, dumps, name, rank):
    dump = copied(dumps, f"{name}/L0")
    for folder in dump.glob(f"step*/rank{rank}"):
        shutil.rmtree(folder)
    findings = advise(dump)["findings"]
    assert {(finding["rank"], finding["cause"]) for finding in findings} == {(rank, "missing_rank")}
    assert findings[0]["confidence"] <= 0.5


def test_a_cut_dump_is_named_and_never_passes(advise, dumps):
    for name, status in [("through_ddp", 1), ("healthy_replicas", 3)]:
        log = (dump := copied(dumps, f"{name}/mix")) / "step1/rank0/records.ttlog.zst"
        log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
        answer = advise(dump, status=status)
        assert "step 1: the dump of rank 0 is incomplete" in answer["missing"][0]
        assert [(one["rank"], one["confidence"] < 1) for one in answer["findings"]] == [(2, True)] * (status == 1)
        shutil.rmtree(dump)


def test_a_collectors_root_is_read_stage_by_stage(advise, dumps):
    shutil.copytree(dumps / "lasting_damage/L0", "root/actor_update")
    shutil.copytree(dumps / "lasting_damage/L0/step3", "root/actor_compute_log_prob/step3")
    findings = advise(Path("root").absolute())["findings"]
    assert [(one["stage"], one["step"]) for one in findings] == [("actor_update", 1), ("actor_compute_log_prob", 3)]
    assert findings[0]["confidence"] == 1 > findings[1]["confidence"]


def test_an_empty_folder_is_undetermined_and_a_missing_one_an_error(cli):
    Path("empty").mkdir()
    assert "holds no statistics" in cli("advisor", "-i", "empty", status=3).stdout
    assert "absent" in cli("advisor", "-i", "absent", status=2).stderr


def test_the_log_holds_what_is_printed(cli, dumps):
    printed = cli("-f", "pytorch", "advisor", "-i", dumps / "through_ddp/mix", "-o", "logs/a.log", status=1).stdout
    assert Path("logs/a.log").read_text() + "In a browser: logs/report.html\n" == printed
    assert Path("logs/a.log").stat().st_mode & 0o007 == 0
    assert printed.startswith("1. blocks.0.act, backward, step 1, rank 2 on ") and "sent to ranks 0, 1, 3" in printed


def test_overflow_check_writes_msprobes_file(cli, dumps):
    cli("overflow_check", "-i", dumps / "through_ddp/L0/step1", "-o", "out", status=1)
    (file,) = Path("out").glob("anomaly_analyze_*.json")
    assert json.loads(file.read_text())["rank_2"][0]["op_name"] == "Module.blocks.0.act.GELU.backward.0"
