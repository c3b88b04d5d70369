"""The collector in real verl. `make test-verl` installs each of `$VERL_RELEASES` in a folder of `$VERL_PACKAGES`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import job
import pytest
import tensortap
import torch
import yaml

# 0.7 runs RayPPOTrainer and its FSDP workers, and 0.8 the engine workers. 0.9 runs those and the TransferQueue trainer.
RELEASES = os.environ["VERL_RELEASES"].split()
PROFILER = [
    "global_profiler.tool=precision_debugger",
    "global_profiler.save_path=${plan}.profile",
    "global_profiler.global_tool_config.precision_debugger.config_path=${plan}.config",
    "global_profiler.global_tool_config.precision_debugger.strict=True",
    "actor_rollout_ref.actor.profiler.enable=True",
    "actor_rollout_ref.ref.profiler.enable=True",
]
OVERRIDES = {
    "0.7": [],
    "0.8": PROFILER,
    "0.9": [*PROFILER, "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"],
}
STAGES = [
    "actor_compute_log_prob",
    "reference_compute_log_prob",
    "critic_compute_values",
    "critic_update",
    "actor_update",
]
SAMPLES = job.PROMPTS_IN_A_STEP * job.RESPONSES_TO_A_PROMPT

KEY_DATA = {"msprobe": True, "key_data_dump": True, "step_end": job.STEPS - 1}
LAYERS = {**KEY_DATA, "actor_train_dump": True, "reference_dump": True, "critic_train_dump": True}
REPLAY = {"enable_mock_inference": True, "mock_data_path": "record", "mock_random_seed": "None"}
# The collector's settings, then verl's overrides and the fault, if any.
SCENARIOS = {
    "record": [
        {**LAYERS, "actor_infer_dump": True, "token_range_start": 1, "token_range_end": 2, "configurations_dump": True},
        {"trainer.val_before_train": True},
    ],
    "real": [{**LAYERS, **REPLAY}, {"trainer.val_before_train": True}],
    "bare": [{"msprobe": True, **REPLAY}, {"global_profiler.steps": [2, 3]}],
    "same": [{**LAYERS, **REPLAY, "dump_path": "record", "step_start": 1, "step_end": 1}],
    "operators": [{**LAYERS, **REPLAY, "level": "mix", "task": "tensor", "step_end": 0}],
    "loop": [
        {**KEY_DATA, **REPLAY, "mock_random_seed": -1, "mock_step_start": 1, "mock_step_end": 2},
        {"trainer.rollout_data_dir": "${plan}.looped"},
    ],
    "random": [{**KEY_DATA, **REPLAY, "mock_random_seed": 15, "mock_step_end": 2}],
    "activation": [{**LAYERS, **REPLAY}, {}, "reference activation"],
    "rates": [{**LAYERS, **REPLAY}, {}, "learning rates"],
    "short": [{**KEY_DATA, "step_end": 1}],
    "unreached": [{"msprobe": True, "actor_infer_dump": True}, {}, "an unknown engine process"],
    "missing": [{**KEY_DATA, **REPLAY, "mock_data_path": "short"}],
}


def run_scenarios(folder, inputs, release):
    plan = {}
    for name, (settings, *rest) in SCENARIOS.items():
        (folder / f"{name}.yaml").write_text(yaml.dump({"precision_collector": {"dump_path": name, **settings}}))
        plan[name] = {"overrides": {}, **dict(zip(["overrides", "fault"], rest))}
        # The first is named on the command line.
        plan[name]["overrides"] |= {} if name == "record" else {"ascend_precision_collector": f"{name}.yaml"}
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "plan.json.config").write_text('{"level": "L0", "step": [0]}')
    packages = Path(os.environ["VERL_PACKAGES"]).absolute()
    return job.run(folder, inputs, [packages / release, packages / "common"], OVERRIDES[release[:3]])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    job.write_inputs(inputs := tmp_path_factory.mktemp("inputs"))
    folders = {release: tmp_path_factory.mktemp(release) for release in RELEASES}
    with ThreadPoolExecutor() as pool:
        return {
            release: (folder, pool.submit(run_scenarios, folder, inputs, release))
            for release, folder in folders.items()
        }


@pytest.fixture(params=RELEASES)
def outcomes(request, jobs, monkeypatch):
    folder, running = jobs[request.param]
    monkeypatch.chdir(folder)
    return running.result()


def key_data(root, tag):
    return [record["output.0"].torch() for record in tensortap.load(f"{root}/data") if record.name == f"{tag}.0.debug"]


def said(outcome, text):
    return [line for line in outcome["log"] if text in line]


def test_every_stage_and_key_is_recorded_whole(outcomes):
    assert json.loads(Path("record/collector.json").read_text())["gaps"] == []
    assert len(said(outcomes["record"], "Save Key Data")) == job.STEPS
    for stage in ["actor_generate_sequences", *STAGES]:
        dump = tensortap.load(f"record/{stage}")
        assert (dump.steps, dump.ranks, dump.gaps) == ([0, 1, 2], [0], [])
        assert bool(dump.find("mlp.act_fn.SiLUActivation.backward")) == stage.endswith("update")
        assert bool(dump.find("score.Linear")) == stage.startswith("critic")
    tokens = ["prompts", "responses", "input_ids", "attention_mask", "position_ids"]
    for tag in [*tokens, "rollout_log_prob", "old_log_prob", "ref_log_prob", "values", "rewards", "advantages"]:
        kinds = [(len(tensor), tensor.is_floating_point()) for tensor in key_data("record", tag)]
        assert kinds == [(SAMPLES, tag not in tokens)] * job.STEPS, tag
    for tag in ["actor_pg_loss", "actor_kl_loss", "actor_grad_norm", "critic_vf_loss"]:
        assert len(key_data("record", tag)) == job.STEPS, tag
    assert json.loads(Path("record/configurations.json").read_text())["data"]["max_response_length"] == 6


def test_a_sample_has_one_number_in_all_keys(outcomes):
    # The rollout engine and the actor begin with the same weights.
    sampled, recomputed = (key_data("record", tag)[0] for tag in ("rollout_log_prob", "old_log_prob"))
    torch.testing.assert_close(sampled, recomputed.float(), atol=0.15, rtol=0)
    first_letters = [chr(ord("a") - 3 + row[row > 0][0]) for row in key_data("record", "prompts")[0]]
    assert first_letters == ["s", "s", "g", "g"]


def test_the_rollout_engine_records_the_chosen_tokens(outcomes):
    dump = tensortap.load("record/actor_generate_sequences")
    lengths = [record["input.0"].shape[1] for record in dump.find("embed_tokens", step=0)]
    # One and two tokens follow "sun:" or "gradient:", whichever came first.
    assert lengths in ([5, 6], [10, 11])


def test_real_steps_give_the_same_updates(outcomes, cli):
    record, real, bare = (outcomes[name] for name in ("record", "real", "bare"))
    assert real["weights"] == bare["weights"] == record["weights"] != outcomes["short"]["weights"]
    # Validation alone still generates.
    assert (record["generated"], real["generated"], bare["generated"]) == (1 + job.STEPS * SAMPLES, 1, 0)
    assert said(real, f"Mock inference enabled - loading from {Path('record').resolve()}, You can disable in")
    assert said(real, "Dump real step loading mode")
    answer = cli("compare", "real", "record", "--json", status=0).answer
    assert (answer["verdict"], answer["stages"]) == ("identical", dict.fromkeys(STAGES, "identical"))


@pytest.mark.parametrize(
    ("mode", "banner", "listed", "loaded"),
    [("loop", "Sequential Loop", "[1,2]", [1, 2, 1]), ("random", "Random", "[2,0,2]", [2, 0, 2])],
)
def test_loop_and_random_modes_train_on_the_steps_that_they_name(outcomes, mode, banner, listed, loaded):
    outcome = outcomes[mode]
    assert (outcome["error"], outcome["generated"]) == (None, 0)
    assert said(outcome, f"Dump {banner} Loading Mode") and said(outcome, f"Sequence to be loaded:{listed}")
    assert said(outcome, f"Current step: 1, Loading step: {loaded[1]} (Loop index: 1)")
    for tag in ("input_ids", "rollout_log_prob", "rewards", "ref_log_prob"):
        saved = key_data("record", tag)
        torch.testing.assert_close(key_data(mode, tag), [saved[step] for step in loaded], atol=0, rtol=0)


def test_replayed_responses_come_with_their_own_answers(outcomes):
    # verl's own record of its first step, which replayed the second.
    samples = map(json.loads, Path("plan.json.looped/1.jsonl").read_text().splitlines())
    assert {(sample["input"], sample["gts"]) for sample in samples} == {("tensor:", "rosnet"), ("tap:", "pat")}


def test_recording_every_operator_changes_no_update(outcomes):
    assert outcomes["operators"]["weights"] == outcomes["record"]["weights"]
    dump = tensortap.load("operators")
    assert (dump.steps, dump.gaps) == ([0], [])
    assert {record.stage for record in dump if record.kind == "operator"} == set(STAGES)


def test_a_wrong_activation_is_named_with_its_step_and_stage(outcomes, cli):
    answer = cli("compare", "activation", "record", "--json", status=1).answer
    culprit, first = answer["culprit"], answer["first_difference"]
    assert (culprit["step"], culprit["stage"]) == (first["step"], first["stage"]) == (1, "reference_compute_log_prob")
    assert (culprit["module"], first["key"]) == ("model.layers.1.mlp.act_fn", "ref_log_prob")


def test_the_critic_is_updated_before_the_actor(outcomes):
    answer = tensortap.compare("rates", "record")
    assert (answer.culprit.step, answer.culprit.stage, answer.culprit.phase) == (0, "critic_update", "optimizer")
    assert answer.stages["actor_update"] == "diverged"


def test_runs_that_sample_for_themselves_part_at_the_responses(outcomes):
    answer = tensortap.compare("short", "record")
    assert (answer.culprit.step, answer.culprit.stage, answer.culprit.name) == (
        0,
        "actor_generate_sequences",
        "responses",
    )


def test_a_missing_step_is_refused_before_any_update(outcomes):
    outcome = outcomes["missing"]
    assert "has no rollout of step 2" in outcome["error"]
    assert outcome["weights"]["actor"] == outcome["weights"]["ref"]


def test_training_goes_on_without_a_process_that_is_not_reached(outcomes):
    problem = "only 1 of the rollout engine's 2 processes"
    assert len(said(outcomes["unreached"], problem)) == 1
    assert outcomes["unreached"]["generated"] == job.STEPS * SAMPLES
    answer = tensortap.compare("unreached", "unreached")
    assert answer.verdict == "undetermined" and problem in answer.missing[0]


def test_the_run_that_is_replayed_stays_where_it_is(outcomes):
    assert said(outcomes["same"], "The dump_path and mock_data_path in the configuration are the same")
    assert not list(Path("record").rglob("earlier*"))
    assert tensortap.load("record/replay1").steps == [1]
    assert tensortap.compare("record/replay1", "record", step=1).verdict == "identical"


@pytest.mark.parametrize("outcomes", [release for release in RELEASES if OVERRIDES[release[:3]]], indirect=True)
def test_verls_own_profiler_records_through_us(outcomes):
    dump = tensortap.load("plan.json.profile")
    stages = ["actor_compute_log_prob", "reference_compute_log_prob", "actor_update"]
    places = list(dict.fromkeys(record.stage for record in dump.find("lm_head", step=2)))
    assert (dump.steps, places, dump.gaps) == ([2, 3], stages, [])
