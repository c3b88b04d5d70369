"""The stand-in's Llama in W8A8, against itself in fp16 and against transformers' Llama."""

import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensortap
from bins import NZ, read, report_rows, workbook
from conftest import ROOT
from dumps import MSPROBES_PROBE, needs_msprobe, with_msprobes_config, write_config

LAYERS = 4
PATHS = {
    "qkv": "0_Attention/0_QKVLinearSplitPack/0_NormLinear/1_LinearDequantOnly",
    "o": "0_Attention/3_LinearQuant",
    "gate_up": "2_MlpGateUpWeightPack/0_NormLinear/1_LinearDequantOnly",
    "down": "2_MlpGateUpWeightPack/4_LinearQuant",
}


@pytest.fixture(scope="module")
def dump(stand_in, tmp_path_factory):
    @functools.cache
    def make(arguments="", flags="-er 0,0"):
        out = tmp_path_factory.mktemp("dump")
        command = f"{stand_in()} --layers {LAYERS} --save-weights {out}/weights {arguments}"
        subprocess.run(["tensortap", "llm", "dump", "--exec", command, "-o", out, *flags.split()], check=True)
        return next(out.glob("msit_dump_*"))

    return make


@pytest.fixture
def compare(cli):
    def run(target, golden, *flags, status):
        return cli("llm", "compare", "-mp", target, "-gp", golden, "--json", *flags, status=status).answer

    return run


def wrong(layer, linear="down", factor=2):
    return f"--w8a8 --wrong-scale {layer} --wrong-linear {linear} --factor {factor}"


def token(root, number):
    return next(root.glob(f"tensors/*/{number}"))


def assert_found(answer, layer, linear):
    first = answer["ranking"][0]
    assert first["layer"] == layer and PATHS[linear] in first["operation"], answer["ranking"]
    assert answer["culprit"]["module"].startswith(f"{3 + layer}_Prefill_layer/{PATHS[linear]}"), answer["culprit"]


def test_the_example_ranks_the_wrong_layer_first():
    printed = subprocess.check_output(["sh", ROOT / "examples/find_the_wrong_scale.sh"], text=True)
    assert "golden_layer_type: Decoder_layer\nmy_layer_type: Decoder_layer" in printed
    assert "(layer 5)" in printed.split("Layers by the error that they introduce:\n")[1].splitlines()[0]
    assert "diverged: 24_Decoder_layer/2_MlpGateUpWeightPack/4_LinearQuant" in printed


@pytest.mark.parametrize(
    "flags", ["-er 0,1", "--type stats", "--type tensor", "-stp 1", "-time 2", "-ids 0,1,2,3,4,5,6,7,8 -child False"]
)
def test_a_correct_w8a8_model_passes(dump, compare, flags):
    # Without children, the quantised model's ids are one higher.
    golden = dump("", flags.replace(",8", "") if "-ids" in flags else flags)
    answer = compare(dump("--w8a8", flags), golden, status=0)
    assert answer["verdict"] == "within_noise" and answer["ranking"][0]["introduced"] < 0.05


@pytest.mark.parametrize(
    ("layer", "linear", "factor", "flags"),
    [
        (0, "qkv", 1.05, "-er 0,0"),
        (3, "o", 0.92, "-er 0,0"),
        (1, "gate_up", 30, "-er 0,0"),
        (2, "down", -1, "-er 0,0"),
        (2, "qkv", 0.9, "--type model stats"),
        (1, "o", 1.1, "--type model stats"),
    ],
)
def test_a_wrong_scale_is_named_and_ranks_first(dump, compare, layer, linear, factor, flags):
    assert_found(compare(dump(wrong(layer, linear, factor), flags), dump("", flags), status=1), layer, linear)


def test_against_a_correct_quantised_model_the_scale_itself_is_named(dump, compare):
    answer = compare(dump(wrong(0, "qkv", 1.05)), dump("--w8a8"), status=1)
    assert_found(answer, 0, "qkv")
    assert answer["culprit"]["cause"] == "weight"


def test_a_good_run_can_stand_for_the_noise(dump, compare):
    assert_found(compare(dump(wrong(3, "o", 0.92)), dump(), "--noise", dump("--w8a8"), status=1), 3, "o")


def test_the_report_pairs_by_topology_and_lists_what_it_could_not(dump, compare):
    answer = compare(dump("--w8a8"), dump(), status=0)
    assert [types["golden"] for types in answer["layer_types"]] == ["Decoder_layer", "Prefill_layer"]
    assert answer["unpaired"]["golden"] == [] and len(answer["unpaired"]["target"]) == 2 * 2 * LAYERS
    assert all(name.endswith("LinearQuant/0_ElewiseOperation") for name in answer["unpaired"]["target"])
    rows = report_rows(answer)
    kinds = {(row["golden_op_type"], row["my_op_type"]) for row in rows}
    renamed = {("LinearNoQuant", "LinearQuant"), ("LinearNoQuant", "LinearDequantOnly")}
    assert {pair for pair in kinds if pair[0] != pair[1]} == renamed
    assert all((row["my_dtype"] == "torch.int8") == (row["cosine_similarity"] == "") for row in rows)
    assert min(float(row["cosine_similarity"] or 1) for row in rows) > 0.99
    for level, count in [("layer", LAYERS + 5), ("module", 2 * LAYERS), ("logits", 1)]:
        assert len(report_rows(compare(dump("--w8a8"), dump(), "-cl", level, status=0))) == 2 * count


@pytest.mark.parametrize("warm_up", ["prefill", "prefill decode decode decode decode"])
def test_passes_pair_by_their_tokens_on_any_device(dump, compare, warm_up):
    target = dump(f"--w8a8 --device 3 {warm_up} prefill decode decode", "-er all --type model stats")
    golden = dump("prefill decode decode", "-er all --type model stats")
    answer = compare(target, golden, status=0 if warm_up == "prefill" else 3)
    assert any("warm-up passes in the target" in note for note in answer["notes"]) and not answer["culprit"]
    assert sum(row["my_op_type"] == "LmHead" for row in report_rows(answer)) == 3


def test_different_tokens_blame_no_layer(dump, compare):
    answer = compare(token(dump("--w8a8", "-er 0,1"), 1), token(dump("", "-er 2,2"), 2), status=1)
    assert (answer["culprit"]["cause"], answer["ranking"]) == ("input", [])


def test_a_fault_before_the_recorded_part_is_placed_there(dump, compare):
    golden = dump("", "-ids 6,7")
    compare(dump("--w8a8", "-ids 7,8"), golden, status=0)
    assert compare(dump(wrong(1, "gate_up"), "-ids 7,8"), golden, status=1)["culprit"]["cause"] == "upstream"


def test_layers_that_one_dump_lacks_rule_out_a_pass(dump, compare):
    answer = compare(dump("--w8a8", "-ids 5"), dump(), status=3)
    assert "4_Prefill_layer" not in answer["unpaired"]["golden"] and "3_Prefill_layer" in answer["unpaired"]["golden"]


@pytest.fixture(scope="module")
def torch_dumps(dump, tmp_path_factory):
    """One pass of prefill and one of decode, as tensortap records them and as msit does."""
    import torch
    from safetensors.torch import load_file
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 96}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, rms_norm_eps=1e-5, **sizes))
    model.load_state_dict(load_file(dump().parent / "weights"))
    folder, tokens = tmp_path_factory.mktemp("torch"), torch.arange(8)[None] * 7 + 3
    process, number = folder / "msit/msit_dump_1/torch_tensors/cpu_5", 0

    def save(name, _, inputs, output):
        (process / f"{number}/{name}").mkdir(parents=True)
        named = {f"input_{at}": own for at, own in enumerate(inputs)}
        named |= {"output_0": output[0]} if isinstance(output, tuple) else {"output": output}
        for stem in (stem for stem in named if torch.is_tensor(named[stem])):
            torch.save(named[stem], process / f"{number}/{name}/{stem}.pth")

    def tree(name, module):
        module.register_forward_hook(functools.partial(save, name))
        children = sorted(module.named_children(), key=lambda child: child[0] != "layers")
        return {"name": name, "type": type(module).__name__, "children": [tree(f"{name}.{n}", m) for n, m in children]}

    modules = tree("root", model)
    with torch.no_grad(), tensortap.capture(model, folder / "ours", task="tensor"):
        cache = model(tokens[:, :7]).past_key_values
        number = 1
        model(tokens[:, 7:], past_key_values=cache)
    (process / "model_tree.json").write_text(json.dumps(modules))
    return folder


@pytest.mark.parametrize("writer", ["ours", "msit"])
def test_pytorch_against_atb(dump, compare, torch_dumps, writer):
    golden = torch_dumps / writer
    answer = compare(dump(), golden, status=0)
    assert {"target": "Decoder_layer", "golden": "LlamaDecoderLayer"} in answer["layer_types"]
    rows = report_rows(answer)
    assert len(rows) == 2 * (3 + 10 * LAYERS) and max(float(row["relative_euclidean_distance"]) for row in rows) < 0.005
    assert sum("k_proj" in row["golden_data_path"] and "192]" in row["golden_shape"] for row in rows) == 2 * LAYERS
    compare(golden, dump(), status=0)
    compare(dump("--w8a8"), golden, status=0)
    assert_found(compare(dump(wrong(0, "qkv", 1.05)), golden, status=1), 0, "qkv")


def test_a_mapping_file_pairs_more_types(dump, compare, torch_dumps):
    Path("op_mapping_file.json").write_text('{"QKVLinearSplitPack_outtensor0": ["LlamaMLP"]}')
    answer = compare(dump(), torch_dumps / "ours", "-mf", ".", status=1)
    assert ("QKVLinearSplitPack", "LlamaMLP") in {(r["my_op_type"], r["golden_op_type"]) for r in report_rows(answer)}


def test_an_export_holds_atbs_own_bytes_and_reads_back(dump, compare, cli):
    root = dump("--w8a8", "-ids 3")
    cli("export", root, "-o", "x", "--format", "atb", status=0)
    linear = f"3_Prefill_layer/{PATHS['o']}/1_LinearOperation"
    tiles, layout = read(token(Path("x/msit_dump"), 0) / linear / "before/intensor1.bin")
    weight = tensortap.load(root)[linear]["parameters.1"].numpy()
    assert layout == NZ and np.array_equal(tiles.transpose(0, 2, 1, 3).reshape(weight.shape), weight)
    assert compare("x", root, status=0)["verdict"] == "identical"
    assert "exists already" in cli("export", root, "-o", "x", "--format", "atb", status=2).stderr


def msprobes_dump(stand_in, name, arguments, **keys):
    write_config(dump_enable=True, save_child=True, **keys)
    return with_msprobes_config(stand_in(), f"--layers {LAYERS} {arguments} prefill", MSPROBES_PROBE, name)


@needs_msprobe
@pytest.mark.parametrize("keys", [{"task": "tensor"}, {"task": "all", "filter_level": 2}, {"task": "statistics"}])
def test_the_dumps_of_msprobes_probe_compare(stand_in, compare, keys):
    golden = msprobes_dump(stand_in, "golden", "", **keys).root
    compare(msprobes_dump(stand_in, "right", "--w8a8", **keys).root, golden, status=0)
    assert_found(compare(msprobes_dump(stand_in, "wrong", wrong(2, "o", 1.2), **keys).root, golden, status=1), 2, "o")


@pytest.mark.skipif(not os.environ.get("MSPROBE"), reason="set MSPROBE to an installed msprobe command")
@pytest.mark.parametrize("kind", ["tensor", "stats"])
def test_msprobe_reads_an_export_and_gives_our_columns(dump, cli, kind):
    paths = []
    for side, arguments in [("-tp", wrong(0, "o")), ("-gp", "--w8a8")]:
        cli("export", dump(arguments, f"--type {kind} -ids 3_0_3,3_1,3_2"), "-o", side[1:], "--format", "atb", status=0)
        paths += [side, token(Path(side[1:], "msit_dump"), 0)]
    cli("compare", "-m", "atb", *paths, "-o", "ours", status=1)
    subprocess.run([os.environ["MSPROBE"], "compare", "-m", "atb", *paths, "-o", "theirs"], check=True)
    (name, header, ours), (their_name, their_header, theirs) = workbook("ours"), workbook("theirs")
    assert (name, header, ours.keys()) == (their_name, their_header, theirs.keys())
    floats = [key for key in ours if ours[key][6] == "float16" and "x" in ours[key][8]]
    assert len(floats) > 20
    for key in floats:
        assert ours[key][:10] == theirs[key][:10]
        # msprobe takes a tensor's mean and norm in the tensor's own dtype.
        assert list(ours[key][10:]) == pytest.approx([float(cell) for cell in theirs[key][10:]], rel=2e-3, abs=1e-6)
