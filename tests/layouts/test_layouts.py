import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tensortap

PROMPT_LENGTHS = [6, 4, 3]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("layouts"), Path(__file__).with_name("runs.py")
    done = subprocess.run([sys.executable, program], cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def compare(cli, dumps):
    def run(pair, *flags, task="tensor", status=None):
        paths = (dumps / task / name for name in pair.split())
        return cli("compare", *paths, "--json", "--no-rows", *flags, status=status).answer

    return run


def mapping(text):
    Path("layout.yaml").write_text(text)
    return "--layout_mapping", "layout.yaml"


def says(sentences, words):
    return any(words in sentence for sentence in sentences)


@pytest.mark.parametrize(
    ("pair", "inferred"),
    [
        ("by_hand one", "partial results were summed"),
        ("one by_hand", "shards were concatenated"),
        ("by_hand_bf16 one", "shards were concatenated"),
        ("dtensors one", "joined by their placements"),
        ("four_forward one_forward", "shards were concatenated"),
        ("four_forward two_forward", "shards were concatenated"),
        ("two_by_two one", "in 2 batches"),
        ("two_by_two by_hand", "of 2 losses"),
        ("fsdp one", "joined by their placements"),
        ("fsdp_split one", "in 2 batches"),
        ("dtensors fsdp", "joined by their placements"),
        ("pipeline one", "model.layers.0 of stage 1 is model.layers.1"),
        ("pipeline by_hand", "rank 0, then rank 1"),
        ("pipeline_tied one_tied", "that two stages share"),
        ("scheduled one", "of 2 losses"),
        ("fused one", "the target's qkv_proj was cut"),
        ("one fused", "the golden's gate_up_proj was cut"),
        ("phi llama", "qkv_proj was cut"),
        ("by_hand_fused one", "qkv_proj was cut"),
        ("by_hand_fused fused", "qkv_proj was cut"),
        ("blocks_by_hand blocks", "shards were concatenated"),
        ("megatron one", "Megatron's names"),
        ("megatron vllm", "a residual that is passed apart"),
        ("vllm padded", "(30 tokens in 4)"),
        ("packed padded", "(30 tokens in 4)"),
        ("micro_batches one", "(40 tokens in 4)"),
        ("shuffled one", "in another order"),
        ("left_padded padded", "(30 tokens in 4)"),
        ("rollout scored", "(34 tokens in 3)"),
        ("scored rollout", "only forward was compared"),
        ("rollout scored_from_the_padding", "from different starts"),
        ("rollout_sharded scored", "shards were concatenated"),
        ("rollout_bf16 scored_for_bf16", "(34 tokens in 3)"),
        ("rollout_gpt2 scored_gpt2", "(34 tokens in 3)"),
        ("rollout_mixture scored_mixture", "(34 tokens in 3)"),
    ],
)
def test_a_clean_pair_is_within_noise(compare, pair, inferred):
    answer = compare(pair, status=0)
    assert answer["verdict"] == "within_noise"
    assert says(answer["notes"], inferred)
    assert answer["coverage"]["tensors_compared"] > 70
    assert answer["coverage"]["incomparable"] == 0


@pytest.mark.parametrize("run", ["by_hand", "by_hand_bf16", "dtensors", "fsdp", "pipeline"])
def test_summaries_do_for_shards_and_stages(compare, run):
    answer = compare(f"{run} one", task="statistics", status=0)
    assert answer["coverage"]["golden_only"] == answer["coverage"]["incomparable"] == 0
    assert says(answer["notes"], 'task="tensor"') == (run != "pipeline")


@pytest.mark.parametrize("pair", ["fused one", "micro_batches one", "rollout scored"])
def test_it_says_when_tensors_are_needed(compare, pair):
    assert says(compare(pair, task="statistics", status=3)["missing"], 'task="tensor"')


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize(
    ("run", "module", "phase", "cause"),
    [
        ("unreduced_inside", "1.self_attn.o_proj", "forward", "reduction"),
        ("unreduced_outside", "0.mlp.down_proj", "forward", "reduction"),
        ("unreduced_backward", "1.mlp.up_proj", "backward", "reduction"),
        ("unsynced_norm", "1.self_attn.k_norm", "backward", "reduction"),
        ("stray_gradient", "1.input_layernorm", "backward", "computation"),
        ("pipeline_faulty", "1.mlp.act_fn", "forward", "computation"),
    ],
)
def test_a_fault_across_ranks_is_named(compare, task, run, module, phase, cause):
    culprit = compare(f"{run} one", task=task, status=1)["culprit"]
    assert (culprit["module"], culprit["phase"], culprit["cause"]) == (f"model.layers.{module}", phase, cause)
    assert cause == "reduction" or culprit["rank"] == 1


def test_swapped_queries_and_keys_are_named(compare):
    culprit = compare("fused_swapped one", status=1)["culprit"]
    assert (culprit["module"], culprit["cause"]) == ("model.layers.1.self_attn.qkv_proj", "weight")
    assert culprit["value"].endswith("weight[q_proj]")


def test_a_slipping_position_is_found_at_its_token(cli, dumps):
    pair = [dumps / "tensor" / name for name in ("rollout_slipping", "scored_slipping")]
    token = tensortap.compare(*pair).culprit.token
    assert token == {"sequence": 2, "position": PROMPT_LENGTHS[2] + 4, "decode_step": 5, "layer": 0}
    assert "position 7 of sequence 2 (decode step 5), from layer 0 on" in cli("compare", *pair, status=1).stdout


def test_sequences_with_no_partner_rule_out_a_pass(compare):
    assert says(compare("other_text one", status=3)["missing"], "sequences in the target only")


@pytest.mark.parametrize("run", ["by_hand", "pipeline"])
def test_a_rank_without_its_peers_is_not_taken_for_the_model(cli, dumps, run):
    shutil.copytree(dumps / "tensor" / run, "half", ignore=shutil.ignore_patterns("rank1"))
    answer = cli("compare", "half", dumps / "tensor/one", "--json", status=3).answer
    assert says(answer["missing"], "ranks cannot be joined")


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        ("interleaved chain", "ranks cannot be joined"),
        ("uneven chain", "ranks cannot be joined"),
        ("by_context one_forward", "sequences in the target only"),
        ("experts_shared_out experts", "different experts under one name"),
        ("padded_vocabulary one_forward", "shapes differ"),
        ("decoding_alone one_forward", "whose beginning was not recorded"),
    ],
)
def test_what_cannot_be_joined_neither_passes_nor_is_blamed(compare, pair, words):
    assert says(compare(pair, status=3)["missing"], words)
    compare(" ".join(reversed(pair.split())), status=3)


def test_stages_of_bare_layers_are_joined(compare):
    assert says(compare("chain_in_two chain", status=0)["notes"], "rank 0, then rank 1")


def test_twins_are_compared_rank_by_rank(compare):
    answer = compare("by_hand by_hand", status=0)
    assert answer["verdict"] == "identical"
    assert not says(answer["notes"], "shards")
    assert compare("stray_gradient by_hand", status=1)["culprit"]["rank"] == 1


def test_shares_of_a_joined_run_merge(cli, dumps):
    for rank in "01":
        pair = dumps / "tensor/by_hand", dumps / "tensor/one"
        cli("compare", *pair, "--no-rows", "--rank", rank, "--save-share", rank, status=0)
    cli("compare", "--merge", "0", "1", status=0)


def test_a_noise_run_may_be_laid_out_as_the_target(compare, dumps):
    answer = compare("by_hand_bf16 one", "--noise", dumps / "tensor/by_hand_bf16", status=0)
    assert answer["sensitivity"]["forward"] < compare("by_hand_bf16 one")["sensitivity"]["forward"]


@pytest.mark.parametrize(
    ("pair", "text", "module"),
    [
        ("by_hand one", "target: {joins: {down_proj.output: replica}}", "0.mlp.down_proj"),
        ("by_hand one", "target: {joins: {1.mlp.output: sum}}", "1.mlp"),
        ("fused one", "fused: {gate_up_proj: [up_proj, gate_proj]}", "0.mlp.gate_up_proj"),
        ("megatron one", "head_size: 24", "0.self_attention.linear_qkv"),
    ],
)
def test_a_mapping_overrides_what_is_inferred(compare, pair, text, module):
    assert compare(pair, *mapping(text), status=1)["culprit"]["module"].endswith(f"layers.{module}")


def test_a_mapping_numbers_the_stages(compare):
    stages = "target:\n  stages:\n    - {ranks: [0], first_layer: %d}\n    - {ranks: [1], first_layer: %d}\n"
    compare("pipeline one", *mapping(stages % (0, 1)), status=0)
    compare("pipeline one", *mapping(stages % (1, 0)), status=1)


def test_a_mapping_that_does_not_fit_says_so(cli, compare):
    answer = compare("by_hand one", *mapping("target: {joins: {o_proj.input: {axis: 7}, nothing: sum}}"), status=3)
    assert says(answer["missing"], "does not fit")
    assert says(answer["notes"], "`nothing` in the layout mapping matches nothing")
    assert "shards" in cli("compare", "a", "b", *mapping("shards: 2"), status=2).stderr


def test_the_flags_of_msprobe(cli, compare):
    assert says(compare("megatron vllm", "--consistent_check", "--backend", "megatron", status=0)["notes"], "Megatron")
    assert says(compare("one vllm", "--consistent_check", "--backend", "fsdp", status=0)["notes"], "30 tokens")
    assert "--consistent_check" in cli("compare", "a", "b", "--backend", "fsdp", status=2).stderr
