import json
import os
import re
import shutil
import stat
from pathlib import Path

import numpy
import pytest
import tensortap
from dumps import LIBRARY, UNTIL_WHOLE, launch, listing, operations, path_of, preloaded, tensors
from safetensors.numpy import load_file

QKV = "2_Prefill_layer/0_Attention/0_QKVLinearSplitPack/0_NormLinear/1_LinearNoQuant/0_LinearOperation"


@pytest.fixture
def dump(cli, stand_in):
    return lambda *arguments, **options: launch(cli, stand_in(), *arguments, **options)


def test_a_dump_has_msits_folders_and_the_numbers_that_were_computed(dump, stand_in):
    run = dump("--device 3 --save-weights weights.safetensors", "--type", "model", "tensor", "-er", "0,0,2,2")
    assert run.passes == preloaded(stand_in(), "", library="").stdout.splitlines()
    assert re.fullmatch(r"msit_dump_\d{8}_\d{6}", run.root.name) and run.root.name in run.done.stdout
    assert listing(run.root) == ["layer", "model", "tensors"] and "tensortap:" not in run.done.stderr
    assert re.fullmatch(r"3_\d+", run.process.name) and run.tokens == [0, 2]
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in run.root.rglob("*"))

    token = run.token(2)
    assert token.complete and (token.steps, token.ranks) == ([2], [3])
    logits = operations(token)["11_LmHead"]["output.0"].numpy()
    assert run.passes[3].endswith(f"token {logits.argmax()}")
    found = run.operations(0)
    linear, kernel = found[QKV], found[f"{QKV}/0_PpMatMulF16Kernel"]
    assert (linear.kind, kernel.kind, kernel.parent) == ("module", "operator", linear.name)
    assert json.loads(linear["attributes.param"].scalar)["transposeB"]
    x, weight, y = (linear[name].numpy().astype("f4") for name in ["input.0", "parameters.1", "output.0"])
    assert (weight[:64] == load_file("weights.safetensors")["model.layers.0.self_attn.q_proj.weight"]).all()
    numpy.testing.assert_allclose(y, x @ weight.T, atol=4e-3)


def test_both_abis_and_all_versions_of_cann_give_the_same_dump(cli, stand_in):
    def contents(program, version):
        run = launch(cli, program, f"--w8a8 --cann {version} prefill")
        return [(record.name, value) for record in run.token(0) for value in record.values]

    expected = contents(stand_in(), 83)
    assert any(value.layout == "nd, from fractal_nz" and value.shape == (1, 192, 64) for _, value in expected)
    assert contents(stand_in(abi=0, sanitized=True), 80) == expected
    assert contents(stand_in(), 91) == expected


def test_a_token_is_added_to_when_prefill_comes_back_to_it(dump):
    run = dump("prefill decode decode decode prefill both", "-er", "all", "-ids", "2,8,14")
    tops = {token: sorted(path for path in run.operations(token) if "/" not in path) for token in run.tokens}
    prefill, decode = "2_Prefill_layer", "8_Decoder_layer"
    assert tops == {0: ["14_Prefill_layer", prefill, decode], 1: [prefill, decode], 2: [decode], 3: [decode]}
    assert all(run.token(token).complete for token in run.tokens)
    first, again = run.operations(0)[QKV], run.operations(1)[QKV]
    assert all((first[name].numpy() == again[name].numpy()).all() for name in tensors(first))


def test_weights_take_space_once_and_a_token_can_be_copied_alone(dump):
    # Between the two prefill passes come tokens that use none of the weights of its layer.
    run = dump("prefill decode decode decode prefill", "-er", "all", "-ids", "2,9")
    weight = run.operations(1)[QKV]["parameters.1"].numpy().tobytes()
    holders = [path for path in run.process.rglob("*.safetensors") if weight in path.read_bytes()]
    assert {path.parent.name for path in holders} >= {"0", "1"} and len({path.stat().st_ino for path in holders}) == 1
    shutil.copytree(run.process / "1", "alone")
    shutil.rmtree(run.root)
    alone = tensortap.load("alone")
    assert alone.complete and operations(alone)[QKV]["input.1"].numpy().tobytes() == weight
    assert all(load_file(path) for path in Path("alone").glob("*.safetensors"))


def test_removing_a_token_while_the_program_runs_harms_no_other(dump):
    run = dump(f"decode {UNTIL_WHOLE} 'run:rm -r out/*/tensors/*/0' decode decode", "-er", "all", "-ids", "2")
    assert run.tokens == [1, 2] and run.token(2).complete
    assert run.operations(2)["2_Decoder_layer"]["parameters.2"].numpy().shape == (192, 64)


def test_statistics_keep_the_summary_and_no_data(dump):
    whole, brief = dump("prefill"), dump("prefill", "--type", "tensor", "stats")
    assert listing(brief.root) == ["tensors"] and listing(brief.process / "0") == ["records.ttlog"]
    data, summary = whole.operations()[QKV]["output.0"].numpy().astype("f8"), brief.operations()[QKV]["output.0"]
    assert (summary.min, summary.max, summary.stored) == (data.min(), data.max(), False)
    assert summary.norm == pytest.approx(numpy.linalg.norm(data))


ADD, GATHER = "2_Prefill_layer/1_ElewiseOperation", "0_WordEmbedding/0_GatherOperation"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-ids 2_1", [ADD, f"{ADD}/0_AddF16Kernel"]),
        ("-ids 0,2_1 -child False", ["0_WordEmbedding", ADD]),
        ("-ids 0_0_0 -opname=WORD", ["0_WordEmbedding", f"{GATHER}/0_Gather16I64Kernel"]),
        ("-opname lmhead -device 1,0", ["5_LmHead"]),
    ],
)
def test_filters_choose_operations_and_nothing_else_is_copied(dump, flags, expected):
    run = dump("prefill", *flags.split())
    found = run.operations()
    assert list(found) == expected and run.token(0).complete
    # ATB copies inputs and outputs both before and after.
    assert run.copies == 2 * sum(len(tensors(record)) for record in found.values())


@pytest.mark.parametrize(
    ("flags", "expected", "copies"),
    [
        ("-time 0", ["parameters.0", "input.1", "buffers.before.0"], 3),
        ("-time 1", ["buffers.after.0", "buffers.after.1", "output.0"], 3),
        ("-time 2 -stp 1", ["buffers.before.0", "output.0"], 6),
        ("-stp 0", ["parameters.0", "input.1"], 3),
        ("-stp 1", ["output.0"], 3),
    ],
)
def test_time_and_part_choose_tensors(dump, flags, expected, copies):
    run = dump("prefill", "-ids", "0", *flags.split())
    found = run.operations()
    assert [list(tensors(record)) for record in found.values()] == [expected] * 3
    assert run.copies == 3 * copies and run.token(0).complete


def test_descriptions_tiling_and_the_seed(dump):
    show = "'run:echo $PYTHONHASHSEED $HCCL_DETERMINISTIC $TENSORTAP_LOG'"
    run = dump(f"prefill {show}", "-sd", "-tiling", "-ids", "2_1", "-seed", "-symlink", "-l", "WARNING")
    value = run.operations()[ADD]["output.0"]
    assert value.unreadable.endswith("float16 nd [7,64]") and value.max is None
    (tiling,) = run.root.rglob("*.bin")
    assert tiling == run.root / "tiling" / run.process.name / "0" / ADD / "0_AddF16Kernel/kernel_tilingdata.bin"
    assert numpy.fromfile(tiling, "i8").tolist() == [7, 64] and "2024 true warn\n" in run.done.stdout


def test_awkward_tensors_are_kept_or_named_and_a_second_execution_is_its_own_call(dump):
    first, second = (record for record in dump("odd", "-er", "0,1").token(0) if record.kind == "module")
    assert path_of(first) == "0_Odd_Operation" and (first["output.0"].max, second["output.0"].max) == (8, 9)
    packed, unknown, lost, scalar, empty, padded, hollow, _ = first.values
    assert (packed.layout, packed.numpy().tolist()) == ("raw int4 nd [2,3]", [0x21, 0x43, 0x65])
    assert (unknown.layout, unknown.shape) == ("raw undefined(77) undefined(52) [2]", (4,))
    assert (padded.layout, padded.shape) == ("raw float16 fractal_nz [1,1]", (4,))
    assert (scalar.shape, scalar.max, empty.shape) == ((), 7, (0, 4))
    assert "did not copy" in lost.unreadable and "no bytes" in hollow.unreadable


def test_the_model_has_the_real_ids_after_a_stand_alone_operation(dump):
    run = dump("--w8a8 prefill odd decode")
    (folder,) = run.root.glob("model/*")
    models = [json.loads((folder / f"Llama{name}Model.json").read_text()) for name in ["Prefill", "Decoder"]]
    nodes = [node for model in models for node in model["nodes"]]
    executed = [path for path in run.operations() if "/" not in path and not re.search("Transdata|Odd", path)]
    assert ["{1}_{0}".format(*node["opName"].rsplit("_", 1)) for node in nodes] == executed
    layer = nodes[8]
    assert layer["opName"] == "Decoder_layer_10" and layer["nodes"][3]["outTensors"] == nodes[9]["inTensors"][24:25]
    assert (run.root / "layer" / folder.name / "TransdataOperation_0.json").exists()


@pytest.mark.parametrize("flags", ["-er 9,9", "-ids 99", "-device 1"])
def test_an_empty_selection_copies_nothing_and_is_told(dump, flags):
    run = dump("prefill", *flags.split(), status=3)
    assert run.copies == 0 and not run.processes and "no tensor was recorded" in run.done.stderr


def test_a_command_without_atb_leaves_nothing_and_is_told_why(cli):
    command = "sh -c 'grep -q libtensortap /proc/$$/maps && ls /proc/$$/task | wc -l'"
    done = cli("llm", "dump", "--exec", command, "-o", "out", status=3)
    assert done.stdout == "1\n" and "never called" in done.stderr and listing("out") == []
    assert "never called" in cli("llm", "dump", "--exec", "sh -c 'exit 9'", status=9).stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--type", "tensor", "onnx"], "--type onnx is not supported"),
        (["--type", "cpu_profiling"], "--type cpu_profiling is not supported"),
        (["--type", "stats", "-sd"], "-sd"),
        (["-er", "2"], '"2" is not a range'),
        (["-er", "3,1"], '"3,1" is not a range'),
        (["-ids", "2_x"], "operation ids"),
        (["-device", "npu0"], "devices"),
        (["-config", "absent.json"], "absent.json"),
        (["--exec", "true | cat"], "no shell"),
        (["--exec", "echo 'a"], "quote"),
        (["--exec", "./absent"], "./absent"),
    ],
)
def test_what_cannot_work_is_refused_before_the_command_runs(cli, flags, named):
    command = [] if "--exec" in flags else ["--exec", "touch ran"]
    assert named in cli("llm", "dump", *command, *flags, status=2).stderr and listing() == []


@pytest.mark.parametrize("place", ["bin/libtensortap.so", "lib/python3.9/site-packages/tensortap/libtensortap.abi3.so"])
def test_the_library_is_found_from_the_binary_even_in_a_path_with_a_space(cli, stand_in, place):
    prefix = Path("my tools").resolve()
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("tensortap"), prefix / "bin")
    environment = {**os.environ, "PATH": str(prefix / "bin")}
    assert "libtensortap.so was not found" in cli("llm", "dump", "--exec", "true", status=2, env=environment).stderr
    (prefix / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(LIBRARY, prefix / place)
    assert launch(cli, stand_in(), "odd", env=environment).token(0).complete
