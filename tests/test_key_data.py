"""SingleSave, SingleComparator, and the commands on a collector's root."""

import json
import os
import stat
from pathlib import Path

import numpy
import openpyxl
import pytest
import tensortap
import torch
from tensortap.core import SingleComparator, SingleSave
from torch import nn

EQUAL, FIRST, ABSOLUTE, RELATIVE = "相同元素百分比(%)", "首个不匹配元素索引", "最大绝对误差", "最大相对误差"
THOUSANDTH, HUNDREDTH = "误差在千分之一内元素占比(%)", "误差在百分之一内元素占比(%)"


def save(root, *steps):
    SingleSave(root)
    for values in steps:
        SingleSave.save(values)
        SingleSave.step()


def save_as_msprobe(root, tag, name, array, place="step0/rank0/micro_step0"):
    (folder := Path(root, "data", tag, place)).mkdir(parents=True, exist_ok=True)
    numpy.save(folder / f"{name}.npy", numpy.asarray(array, numpy.float32))


def rows(tag):
    header, *body = openpyxl.load_workbook(f"out/{tag}.xlsx")["Sheet1"].values
    return [dict(zip(header, row)) for row in body]


def compared(target, golden):
    save("a", {"x": target})
    save("b", {"x": golden})
    return SingleComparator.compare("a", "b", "out"), rows("x")


def test_the_columns_are_msprobes():
    answer, [row] = compared(torch.tensor([[1.0, 1000.5], [-99.5, 2.0]]), torch.tensor([[1.0, 1000.0], [-100.0, 4.0]]))
    place = {"step": 0, "rank": 0, "micro_step": 0, "id": 0, "shape1": "[2, 2]", "shape2": "[2, 2]"}
    measures = {EQUAL: 25, FIRST: 1, ABSOLUTE: 2, RELATIVE: 0.5, THOUSANDTH: 50, HUNDREDTH: 75}
    assert list(row.items()) == [*place.items(), *measures.items()]
    assert answer["summary"] == "the first difference is at step 0, x, sample 0, token 1: 1000.5 against 1000"


@pytest.mark.parametrize(("dtype", "large"), [(torch.int32, 2**24), (torch.int64, 2**24), (torch.int64, 2**60)])
def test_large_integers_are_told_apart(dtype, large):
    _, [row] = compared(torch.tensor([5, large + 1], dtype=dtype), torch.tensor([5, large], dtype=dtype))
    assert (row[EQUAL], row[FIRST]) == (50, 1)


def test_each_member_of_a_container_has_a_row():
    one, two = torch.ones(2), torch.full([2], 2.0)
    answer, found = compared({"p": one, "=q": [one, two]}, {"=q": [one, one], "p": one})
    assert [(row["id"], row[EQUAL]) for row in found] == [("p", 100), ("=q.0", 100), ("=q.1", 0)]
    assert answer["first_difference"]["id"] == "=q.1"
    assert openpyxl.load_workbook("out/x.xlsx").active["D3"].data_type == "s"


@pytest.mark.parametrize(
    ("target", "golden", "share", "index"),
    [([1, 2, 3], [1, 2, 3, 4], 75, [3]), ([[1, 2], [4, 5]], [[1, 2, 3], [4, 6, 6]], 50, [1, 1]), ([], [1], 0, [0])],
)
def test_what_only_one_side_has_is_unequal(target, golden, share, index):
    answer, [row] = compared(torch.tensor(target), torch.tensor(golden))
    assert (row[EQUAL], answer["first_difference"]["index"]) == (share, index)


def test_a_difference_is_found_far_into_a_transposed_tensor():
    golden = torch.arange(30_000.0).reshape(300, 100).T
    target = golden.contiguous()
    target[77, 211] += 1
    answer, [row] = compared(target, golden)
    assert (answer["first_difference"]["sample"], answer["first_difference"]["token"]) == (77, 211)
    assert row[FIRST] == 77 * 300 + 211


def test_nan_equals_only_nan():
    _, [row] = compared(torch.tensor([torch.nan, torch.nan, 2, 1]), torch.tensor([torch.nan, 1, 3, 1]))
    assert [row[name] for name in (EQUAL, FIRST, ABSOLUTE, RELATIVE, HUNDREDTH)] == [50, 1, "nan", "nan", 50]


def test_data_on_one_side_is_listed_and_never_passes(cli):
    save("a", {"x": torch.ones(2)}, {"x": torch.ones(2), "note": "text"})
    save("b", {"x": torch.ones(2)})
    answer = SingleComparator.compare("a", "b", "out")
    assert [(row["step"], row["shape2"], row[EQUAL]) for row in rows("x")] == [(0, "[2]", 100), (1, "N/A", "N/A")]
    assert "note was not saved: it is a str" in answer["missing"][0]
    assert answer["missing"][1] == "key data in the target only: step 1, x"
    cli("compare", "a", "b", status=3)


def test_our_data_pairs_with_msprobes(python):
    python("""
        import numpy, torch
        from tensortap.core import SingleSave

        saver = SingleSave("ours")
        saver.save_config({"名字": (1, 2)})
        saver.save({"responses": torch.tensor([[1, 2]])})
        saver.save({"responses": numpy.array([[3, 4]])})
        saver.save_ex({"parts": [torch.ones(1), torch.zeros(1, dtype=torch.bfloat16)]})
        saver.step()
        saver.save_ex({"loss": 0.5}, micro_batch=7)
    """)
    save_as_msprobe("theirs", "response", "response", [[1, 2]])
    save_as_msprobe("theirs", "response", "response", [[3, 5]], "step0/rank0/micro_step1")
    for index in (0, 1):
        save_as_msprobe("theirs", "parts", f"parts.{index}", [1 - index], "step0/rank0")
    save_as_msprobe("theirs", "loss", "loss", 0.5, "step1/rank0/micro_step7")
    answer = SingleComparator.compare("ours", "theirs", "out")
    first = [answer["first_difference"][key] for key in ("step", "stage", "key", "micro_step", "sample", "token")]
    assert (first, answer["missing"]) == ([0, "actor_generate_sequences", "responses", 1, 0, 1], [])
    assert [(row["id"], row[EQUAL]) for row in rows("parts")] == [(0, 100), (1, 100)]
    assert [(row["step"], row["micro_step"], row[EQUAL]) for row in rows("loss")] == [(1, 7, 100)]
    assert json.loads(Path("ours/configurations.json").read_text()) == {"名字": [1, 2]}
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in [*Path("ours").rglob("*"), *Path("out").iterdir()])


def test_a_cut_array_is_reported(cli):
    for root in "ab":
        save_as_msprobe(root, "x", "x", [1, 2, 3])
    file = next(Path("a").rglob("*.npy"))
    file.write_bytes(file.read_bytes()[:-4])
    assert "cut short" in cli("compare", "a", "b", "--json", status=3).answer["missing"][0]


def test_a_tag_cannot_lead_out_of_the_output_folder():
    save("a", {"../x": 1, ".._x": 2})
    assert len(SingleComparator.compare("a", "a", "out")["reports"]) == len(list(Path("out").iterdir())) == 2


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="mindspore"):
        SingleSave("a", fmk="mindspore")
    with pytest.raises(TypeError, match="keys are tags"):
        SingleSave("a").save([torch.ones(1)])
    with pytest.raises(tensortap.Error, match="holds no key data"):
        SingleComparator.compare(".", ".", "out")


def rollout(**changed):
    scores = torch.linspace(-3, -1, 8).reshape(2, 4)
    values = {
        "actor_pg_loss": 1e-4,
        "ref_log_prob": scores,
        "old_log_prob": scores,
        "responses": torch.ones(2, 4).long(),
    }
    return {tag: value * changed.get(tag, 1) for tag, value in values.items()}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{"old_log_prob": 1.02, "ref_log_prob": 0.98, "actor_pg_loss": -1}, {}], None),
        ([{"old_log_prob": 1.02, "ref_log_prob": 1.5, "actor_pg_loss": 1e4}, {}], (0, "reference_compute_log_prob")),
        ([{}, {"old_log_prob": 1.001}], (1, "actor_compute_log_prob")),
        ([{"actor_pg_loss": torch.nan}, {"responses": 2}], (0, "actor_update")),
    ],
    ids=["bfloat16's noise", "a fault above the noise", "a small fault after equal bits", "a NaN"],
)
def test_key_data_is_judged_in_the_order_in_which_it_was_computed(steps, expected):
    save("a", *(rollout(**changed) for changed in steps))
    save("b", rollout(), rollout())
    answer = tensortap.compare("a", "b")
    assert answer.verdict == ("diverged" if expected else "within_noise")
    assert expected == (answer.culprit and (answer.culprit.step, answer.culprit.stage))


def test_equal_bits_leave_no_room_in_bfloat16_either():
    for root, factor in [("a", 1.02), ("b", 1)]:
        steps = [rollout(), rollout(ref_log_prob=factor)]
        save(root, *({**values, "ref_log_prob": values["ref_log_prob"].bfloat16()} for values in steps))
    assert tensortap.compare("a", "b").culprit.stage == "reference_compute_log_prob"


def test_a_noise_run_sets_the_limit_for_key_data():
    for root, factor in [("golden", 1), ("noise", 1.001), ("near", 0.9985), ("far", 1.02)]:
        save(root, rollout(old_log_prob=factor))
    verdicts = [tensortap.compare(root, "golden", noise="noise").verdict for root in ("near", "far")]
    assert verdicts == ["within_noise", "diverged"]


def test_a_noise_run_that_lacks_a_tag_says_nothing_of_its_noise():
    save("golden", rollout())
    save("target", {tag: value if tag == "responses" else value * 1.001 for tag, value in rollout().items()})
    save("noise", {"responses": rollout()["responses"]})
    assert tensortap.compare("target", "golden", noise="noise").verdict == tensortap.compare("target", "golden").verdict


def record(root, stage, fault=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    if fault:
        model[1].forward = torch.sigmoid
    with tensortap.capture(model, f"{root}/{stage}", task="tensor"):
        model(torch.ones(2, 8))


def test_equal_layers_leave_no_room_for_other_log_probabilities(cli):
    for root, factor in [("a", 1.01), ("b", 1)]:
        record(root, "actor_compute_log_prob")
        record(root, "actor_update", fault=root == "a")
        save(root, rollout(old_log_prob=factor))
    text = cli("compare", "a", "b", "-o", "out", status=1).stdout
    assert text.startswith("diverged: actor_compute_log_prob, old_log_prob, forward, step 0")
    written = sorted(path.name for path in Path("out").iterdir())
    assert written == ["actor_compute_log_prob", "actor_update", "data", "report.html"]


def test_a_stage_that_is_missing_never_passes(cli):
    for root in "ab":
        record(root, "actor_update")
    record("b", "actor_generate_sequences")
    assert "in the golden only" in cli("compare", "a", "b", "--json", status=3).answer["missing"][0]
    Path("a/collector.json").write_text('{"enable_mock_inference": true, "gaps": []}')
    cli("compare", "a", "b", status=0)
    Path("a/collector.json").write_text('{"enable_mock_inference": true, "gaps": ["no critic was found"]}')
    assert "no critic was found" in cli("compare", "a", "b", status=3).stdout
    assert "Give two roots" in cli("compare", "a", "b/actor_update", status=2).stderr


def test_show_export_and_load_take_a_root(cli):
    for stage in ("actor_update", "critic_update"):
        record("a", stage)
    save_as_msprobe("a", "x", "x", [1, 2])
    order = ["critic_update", "actor_update", "data"]
    assert [unit["stage"] for unit in cli("show", "a", "--json", status=0).answer["units"]] == order
    assert cli("show", "a").stdout.startswith("critic_update/step0/rank0: ")
    cli("export", "a", "-o", "out", status=0)
    assert sorted(path.parts[1] for path in Path("out").glob("*/step0/rank0/*.safetensors")) == sorted(order)
    saved = tensortap.load("a")["x.0.debug"]
    assert (saved.stage, saved["output.0"].numpy().tolist()) == ("data", [1, 2])


def test_what_the_collector_could_not_record_is_a_gap_everywhere(cli):
    record("a", "actor_update")
    Path("a/collector.json").write_text('{"enable_mock_inference": false, "gaps": ["no critic"]}')
    assert tensortap.load("a").gaps == cli("export", "a", "-o", "out", "--json").answer["gaps"] == ["no critic"]
    assert "no critic" in cli("show", "a").stdout


def test_key_data_that_is_only_statistics_is_not_called_equal(cli):
    for root, number in [("a", 1.0), ("b", 2.0)]:
        with tensortap.capture(None, f"{root}/data", level="debug") as run:
            run.save(torch.full([2], number), "x", False)
        record(root, "actor_update")
    assert "only statistics" in SingleComparator.compare("a", "b", "out")["missing"][0]
    cli("compare", "a", "b", status=3)


def test_an_output_folder_whose_name_is_not_utf_8(cli):
    save("a", {"x": 1})
    output = os.fsdecode("结果".encode("gbk"))
    cli("key_data", "a", "a", "--output", output, status=0)
    cli("compare", "a", "a", "-o", output, status=0)
    cli("compare", "a/data", "a/data", "-o", output, "--save-share", "share", status=0)
