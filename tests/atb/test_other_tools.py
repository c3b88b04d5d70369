"""Dumps as msit and msprobe write them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensortap
from bins import NZ, compare, normal, operation, put, record, report_rows, tiled, workbook

TOKEN = "out/msit_dump_20250101_000000/tensors/1_77/2"
LAYER = f"{TOKEN}/3_Decoder_layer"
X, W, Y = normal(2, 8), normal(4, 8, seed=1), normal(2, 4, seed=2)
HEADER = "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,Max,Min,Mean,Norm,"


def values(path=TOKEN):
    return {f"{record.name} {value.name}": value for record in tensortap.load(path) for value in record.values}


def table(*rows, folder=TOKEN):
    lines = [f"{HEADER}Tensor Path", *(f"1_77,2,{row}" for row in rows)]
    put(f"{folder}/statistic.csv", "".join(f"{line}\n" for line in lines).encode())


@pytest.mark.parametrize("depth", range(1, 6))
def test_a_dump_is_found_from_any_folder_above_its_tokens(cli, depth):
    operation(LAYER, [X], [Y])
    (unit,) = cli("show", Path(*Path(TOKEN).parts[:depth]), "--json", status=0).answer["units"]
    assert (unit["step"], unit["rank"], unit["pid"], len(unit["records"])) == (2, 1, 77, 1)


def test_folders_that_name_no_one_dump_are_refused(cli):
    operation(LAYER, [X], [Y])
    assert "Give the token's folder" in cli("show", LAYER, status=2).stderr
    shutil.copytree("out/msit_dump_20250101_000000", "out/msit_dump_20250102_000000")
    assert "the newest: out/msit_dump_20250102_000000" in cli("show", "out", status=2).stderr


def test_operations_nest_and_run_in_the_order_of_their_ids():
    for name in ["10_Mlp", "9_Mlp/0_LinearOperation/0_MatMulKernel", "9_Mlp"]:
        operation(f"{TOKEN}/{name}", [X], [Y])
    found = [(record.name, record.kind) for record in tensortap.load(TOKEN)]
    assert found == [("9_Mlp", "module"), ("9_Mlp/0_LinearOperation/0_MatMulKernel", "operator"), ("10_Mlp", "module")]


def test_every_variant_of_a_file_is_read():
    put(f"{LAYER}/before/intensor0_x.bin", X)
    put(f"{LAYER}/before/intensor1.bin", record(W, stored=False))
    put(f"{LAYER}/before/intensor2.bin", record(W, stored=False, max="2.5", min="-1.0", mean="N/A", l2norm="3.0"))
    put(f"{LAYER}/before/intensor3.bin", record(np.zeros(4, "int8"), dtype=29, dims=8))
    put(f"{LAYER}/before/outtensor0.bin", np.full_like(Y, np.nan))
    put(f"{LAYER}/after/outtensor0.bin", record(Y) + record(2 * Y))
    found = values()
    assert np.array_equal(found["3_Decoder_layer input.0"].numpy(), X)
    assert "only its description" in found["3_Decoder_layer input.1"].unreadable
    assert (found["3_Decoder_layer input.2"].max, found["3_Decoder_layer input.2"].norm) == (2.5, 3)
    assert "int4 [8]" in found["3_Decoder_layer input.3"].unreadable
    assert found["3_Decoder_layer buffers.before.0"].role == "buffer"
    assert np.array_equal(found["3_Decoder_layer output.0"].numpy(), Y)
    assert np.array_equal(found["3_Decoder_layer#1 output.0"].numpy(), 2 * Y)


def test_an_alias_is_followed_and_keeps_its_own_shape():
    operation(f"{LAYER}/0_LinearOperation", [record(X.reshape(16), stored=False, data="3_intensor0.bin")], [Y])
    circular = record(X, stored=False, data="3_intensor1.bin")
    operation(LAYER, [X, circular], [record(Y, stored=False, data="3_0_outtensor0.bin")])
    found = values()
    assert np.array_equal(found["3_Decoder_layer/0_LinearOperation input.0"].numpy(), X.reshape(16))
    assert np.array_equal(found["3_Decoder_layer output.0"].numpy(), Y)
    assert "alias" in found["3_Decoder_layer input.1"].unreadable


def test_links_are_followed_within_a_dump_even_after_it_was_moved(cli):
    earlier = put(f"{TOKEN}/../1/3_Decoder_layer/before/intensor0.bin", W).resolve()
    operation(LAYER, [X], [Y])
    Path(LAYER, "before/intensor1.bin").symlink_to(earlier)
    Path(LAYER, "before/intensor2.bin").symlink_to("intensor0.bin")
    Path("out").rename("moved")
    token = TOKEN.replace("out", "moved", 1)
    assert np.array_equal(values(token)["3_Decoder_layer input.1"].numpy(), W)
    assert np.array_equal(values(token)["3_Decoder_layer input.2"].numpy(), X)
    Path(token, "3_Decoder_layer/before/intensor3.bin").symlink_to(put("elsewhere.bin", W).resolve())
    assert "links out of the dump" in cli("show", token, status=2).stdout


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "it is empty"),
        (record(Y)[:30], "header is cut short"),
        (record(Y)[:-1], "it has 15 of its 16 bytes"),
        (record(Y, dims="4000000,4000000"), "it is corrupt"),
        (record(Y, dims="2,-4"), "no valid dims"),
        (record(Y) + b"more", "not an ATB tensor"),
    ],
)
def test_a_damaged_file_is_named_and_rules_out_a_pass(cli, content, problem):
    operation("golden/0_Mlp", [X], [Y])
    operation("target/0_Mlp", [X], [content])
    missing = compare(cli, "target", "golden", status=3)["missing"]
    assert any("outtensor0.bin" in line and problem in line for line in missing), missing


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")])
def test_statistics_stand_in_for_files(saved):
    table(
        "Decoder_layer/LinearOperation,LinearOperation,3_0,output,0_y,float16,nd,2x4,2.000000,-1.000000,nan,-nan,N/A",
        "Decoder_layer,Decoder_layer,3,input,0,bf16,undefined(52),2x8,6.000000,-2.000000,2.500000,9.000000,N/A",
    )
    put(f"{TOKEN}/statistic.csv", saved(Path(TOKEN, "statistic.csv").read_bytes()))
    given, made = values().values()
    assert (given.dtype, given.shape, given.layout, given.mean) == ("bfloat16", (2, 8), "undefined(52)", 2.5)
    assert (made.name, made.max, made.nan) == ("output.0", 2, 1)


def test_a_table_that_lists_a_missing_file_or_is_cut_is_damage(cli):
    row = "Mlp,Mlp,3,output,0,float16,nd,2x4,2.0,-1.0,0.5,3.0,/x/atb_dump_data/data/1_77/2/3_Mlp/after/outtensor0.bin"
    table(row)
    assert "such as 3_Mlp/after/outtensor0.bin" in cli("show", TOKEN, status=2).stdout
    table(row[:20])
    assert "line 2 is cut short" in cli("show", TOKEN, status=2).stdout


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_fractal_nz_is_converted_and_its_padding_left_out(cli, dtype):
    matrix = (20 * normal(19, 70)).astype(dtype)
    operation("target/0_LinearOperation", [], [tiled(matrix)])
    operation("golden/0_LinearOperation", [], [matrix])
    (converted,) = values("target").values()
    assert np.array_equal(converted.numpy()[0, :19, :70], matrix)
    assert compare(cli, "target", "golden", status=0)["verdict"] == "identical"


def test_tiles_that_cannot_be_converted_are_not_compared(cli):
    operation("target/0_LinearOperation", [], [record(normal(16, 32), format=NZ)])
    operation("golden/0_LinearOperation", [], [normal(16, 32)])
    assert "format fractal_nz" in compare(cli, "target", "golden", status=3)["missing"][0]


def test_the_topology_gives_weights_and_storage_though_the_models_ids_have_drifted():
    operation(LAYER, [X, W], [Y])
    operation(f"{LAYER}/0_LinearOperation", [X, W], [Y])
    operation(f"{TOKEN}/4_LmHead", [Y], [Y])
    names = {"inTensors": ["L_input_0", "L_input_1"], "outTensors": ["L_output_0"]}
    layer = {"opName": "Decoder_layer_3", **names, "nodes": [{"opName": "LinearOperation_3_0", **names}]}
    nodes = [
        {"opName": f"Decoder_layer_{at}", "inTensors": [f"M_internal_{at}", f"M_weight_{at}"]} for at in range(2)
    ] + [{"opName": "LmHead_2", "inTensors": ["M_internal_2"]}]
    nodes[1]["outTensors"] = ["M_internal_2"]
    put(f"{TOKEN}/../../../layer/77/Decoder_layer_3.json", json.dumps(layer).encode())
    put(f"{TOKEN}/../../../model/77/M.json", json.dumps({"modelName": "M", "nodes": nodes}).encode())
    found = values()
    assert found["3_Decoder_layer attributes.position"].scalar == 1
    assert np.array_equal(found["3_Decoder_layer/0_LinearOperation parameters.1"].numpy(), W)
    made = found["3_Decoder_layer/0_LinearOperation output.0"].storage
    assert made == found["4_LmHead input.0"].storage != found["3_Decoder_layer input.0"].storage


def test_a_bias_that_only_one_side_adds_apart_is_no_difference(cli):
    bias = normal(4, seed=3)
    operation("golden/0_Mlp/0_LinearOperation", [X], [Y])
    operation("golden/0_Mlp/1_ElewiseOperation", [Y, bias], [Y + bias])
    operation("target/0_Mlp/0_LinearQuantOperation", [X], [Y + bias])
    for side in ["target", "golden"]:
        operation(f"{side}/0_Mlp", [X], [Y + bias])
    assert compare(cli, "target", "golden", status=0)["unpaired"] == {"target": [], "golden": []}


def test_passes_are_not_compared_once_the_runs_have_drawn_different_tokens(cli):
    for side, tokens in [("target", [5, 6, 7, 8]), ("golden", [5, 6, 9, 8])]:
        for number, token in enumerate(tokens, 1):
            operation(f"{side}/0_1/{number}/0_WordEmbedding", [np.array([token])], [X])
            operation(f"{side}/0_1/{number}/1_Decoder_layer", [X], [X * sum(tokens[:number])])
    answer = compare(cli, "target", "golden", status=3)
    assert answer["missing"] == [
        "the runs were fed different tokens, so these passes were not compared: step3/rank0, and 1 more"
    ]
    assert {row["token_id"] for row in report_rows(answer)} == {"1", "2"}


def test_a_fault_in_a_float_operation_ranks_above_quantisation_and_what_follows(cli):
    for side, linear, noise, fault in [("golden", "LinearNoQuant", 0, 1), ("target", "LinearQuant", 0.02, 1.4)]:
        hidden = normal(8, 64)
        for index in range(3):
            layer = f"{side}/{index}_Decoder_layer"
            made = hidden + noise * normal(8, 64, seed=index + 1)
            activated = made * fault if index == 1 else made**3 if index == 2 else made
            operation(f"{layer}/0_{linear}", [hidden], [made])
            operation(f"{layer}/1_ActivationOperation", [made], [activated])
            operation(layer, [hidden], [hidden := activated])
    answer = compare(cli, "target", "golden", status=1)
    assert answer["culprit"]["module"] == answer["ranking"][0]["operation"] == "1_Decoder_layer/1_ActivationOperation"


def test_msits_columns_follow_its_formulas(cli):
    golden = normal(3, 700, dtype="float32")
    golden[0, :5] = 0
    target = golden + normal(3, 700, seed=1, dtype="float32") / 8
    operation("target/0_Mlp", [], [target, np.full(2, np.inf, "float16"), np.ones(3, "int8"), normal(3)])
    operation("golden/0_Mlp", [], [golden, normal(2), np.ones(3, "float16"), normal(4)])
    row, *failed = report_rows(compare(cli, "target", "golden"))
    m, g = target.ravel().astype(float), golden.ravel().astype(float)
    absolute, relative = abs(m - g)[5:], abs(m[5:] / g[5:] - 1)
    p, q = np.exp(g) / np.exp(g).sum(), np.exp(m) / np.exp(m).sum()
    expected = {
        "cosine_similarity": m @ g / np.linalg.norm(m) / np.linalg.norm(g),
        "max_relative_error": relative.max(),
        "mean_relative_error": relative.sum() / g.size,
        "max_absolute_error": absolute.max(),
        "mean_absolute_error": absolute.sum() / g.size,
        "kl_divergence": p @ np.log(p / q),
        "relative_euclidean_distance": np.linalg.norm(m - g) / np.linalg.norm(g),
    }
    described = ["data_path", "op_type", "dtype", "shape", "max_value", "min_value", "mean_value"]
    both = [f"{side}_{what}" for side in ["golden", "my"] for what in described]
    assert list(row) == ["token_id", "data_id", *both, *expected, "cmp_fail_reason"]
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-9)
    assert [row[name] for name in both[:4]] == ["golden/0_Mlp/after/outtensor0.bin", "Mlp", "torch.float32", "[3, 700]"]
    assert [(row["cosine_similarity"], row["cmp_fail_reason"]) for row in failed] == [
        ("", "my_data includes NAN or inf."),
        ("", "golden_data (float16 [3]) and my_data (int8 [3]) have no common scale."),
        ("", "data shape doesn't match."),
    ]

    np.save("golden.npy", golden)
    files = compare(cli, "target/0_Mlp/after/outtensor0.bin", "golden.npy", status=1)
    assert {name: files[name] for name in expected} == pytest.approx(expected, rel=1e-9)

    answer = compare(cli, "target", "golden", "-st")
    assert Path(answer["reports"][0]).name.startswith("statstics_cmp_report_")
    assert float(report_rows(answer)[0]["min_stat_relative_error"]) == pytest.approx(abs(m.min() / g.min() - 1))


def test_msprobes_workbooks_have_its_columns(cli):
    operation("target/0_Mlp", [X], [2 * Y])
    operation("golden/1_Mlp", [X], [Y])
    cli("compare", "-m", "atb", "-tp", "target", "-gp", "golden", "-o", "tensors", status=1)
    name, header, rows = workbook("tensors")
    row = dict(zip(header, rows["0_Mlp/output.0"]))
    assert (name, len(header), list(rows)) == ("atb_tensor_compare_result_", 24, ["0_Mlp/input.0", "0_Mlp/output.0"])
    assert (row["Golden Data Name"], row["Target Data Shape"], row["Cosine"]) == ("1_Mlp/output.0", "2x4", 1)
    assert [row["Euc Distance"], row["Max Relative Err"]] == pytest.approx([np.linalg.norm(Y.astype(float)), 1])

    table("Mlp,Mlp,0,output,0,float,nd,2x4,3.0,-1.0,0.5,4.0,N/A", folder="t")
    table("Mlp,Mlp,0,output,0,float,nd,2x4,2.0,-1.0,0.0,4.0,N/A", folder="g")
    cli("compare", "--mode", "atb", "--target_path", "t", "--golden_path", "g", "--output_path", "stats", status=1)
    name, header, rows = workbook("stats")
    assert (name, header[10], header[14]) == ("atb_stats_compare_result_", "Max Diff", "Relative Err of Max(%)")
    assert rows["0_Mlp/output.0"][10:20] == (1, 0, 0.5, 0, 50, 0, "N/A", 0, 3, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-alg", "mine.py:f"], "tensortap.load"),
        (["-w"], "-w/--weight is not supported"),
        (["-r", "0"], "-r/--rank is not supported"),
        (["-mf", "."], "both dumps are ATB's"),
        (["-cl", "kernel"], "layer, module, api, logits"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(cli, flags, message):
    operation(LAYER, [X], [Y])
    assert message in cli("llm", "compare", "-gp", TOKEN, "-mp", TOKEN, *flags, status=2).stderr


def test_what_is_no_atb_dump_is_refused(cli):
    operation(LAYER, [X], [Y])
    Path("empty").mkdir()
    for command in [
        "llm compare -gp empty -mp out",
        "compare -m atb -gp empty -tp out",
        "export empty -o x --format atb",
    ]:
        assert "empty: it holds no ATB dump" in cli(*command.split(), status=2).stderr
